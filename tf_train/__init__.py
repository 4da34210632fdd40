"""Fine-tune an LLM, keep its checkpoints, score them all, and see what it forgot.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tf_train.errors import RunError, UserError

if TYPE_CHECKING:
    from collections.abc import Iterable

    import pandas as pd

    from tf_train.analysis.api import (
        accuracy,
        checkpoints_to_keep,
        forgetting,
        phases,
        problems,
        recovery,
        selective_degradation,
        temporal_sampling,
        transitions,
        turning_points,
        verdict_agreement,
    )
    from tf_train.callback.forgetting_callback import ForgettingCallback
    from tf_train.pipeline.api import check, evaluate, export, import_results, repair, run, train
    from tf_train.pipeline.run_results import Run, checkpoint_to_ship
    from tf_train.pipeline.temporal_sampler import TemporalSampler

__all__ = [
    "ForgettingCallback",
    "Run",
    "RunError",
    "TemporalSampler",
    "UserError",
    "accuracy",
    "check",
    "checkpoint_to_ship",
    "checkpoints_to_keep",
    "evaluate",
    "export",
    "forgetting",
    "import_results",
    "is_correct",
    "load_outcomes",
    "phases",
    "problems",
    "recovery",
    "repair",
    "run",
    "selective_degradation",
    "temporal_sampling",
    "train",
    "transitions",
    "turning_points",
    "verdict_agreement",
]
_MODULES = {
    **dict.fromkeys(["Run", "checkpoint_to_ship"], "pipeline.run_results"),
    "ForgettingCallback": "callback.forgetting_callback",
    "TemporalSampler": "pipeline.temporal_sampler",
    **dict.fromkeys(["check", "evaluate", "export", "import_results", "repair", "run", "train"], "pipeline.api"),
}


def __getattr__(name: str) -> Any:
    """Heavy libraries load when they are first used."""
    if name not in __all__:
        raise AttributeError(f"module 'tf_train' has no attribute {name!r}")
    return getattr(import_module(f"tf_train.{_MODULES.get(name, 'analysis.api')}"), name)


def __dir__() -> list[str]:
    return __all__


def load_outcomes(
    out: str | os.PathLike[str],
    columns: Iterable[str] | str | None = None,
    tasks: Iterable[str] | str | None = None,
    steps: Iterable[int] | int | None = None,
) -> pd.DataFrame:
    """The current outcomes of the run folder `out`: a row for each sample of each problem at each checkpoint.

    With `columns`, `tasks` or `steps`, only those are read, which matters where the responses fill gigabytes.
    """
    from tf_train.results.store import OutcomeStore, load_selected
    from tf_train.run_folder.folder import DamagedState, RunFolder

    with suppress(DamagedState):  # outcomes open whatever has become of config.yaml
        RunFolder.existing(out)
    return load_selected(OutcomeStore(RunFolder(out)), columns, tasks, steps)


def is_correct(response: str, reference: str | float, question: str = "") -> bool:
    """Whether the final answer of `response` equals `reference`. Time-limited, and safe from any thread.

    With the `question`, "3 million" equals 3 where it asks for millions.
    """
    from tf_train.grading.grader import grade

    return grade(response, str(reference), question).correct
