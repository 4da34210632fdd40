"""Train a model, keep its checkpoints, score them all, and see what it forgot.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["is_correct", "load_outcomes"]


def load_outcomes(out: str | os.PathLike[str]) -> pd.DataFrame:
    """The current outcomes of the run folder `out`: a row for each sample of each problem at each checkpoint."""
    from tf_train.results.store import OutcomeStore
    from tf_train.run_folder import RunFolder

    return OutcomeStore(RunFolder.existing(out)).load()


def is_correct(response: str, reference: str | float) -> bool:
    """Whether the final answer of `response` equals `reference`. Time-limited, and safe from any thread."""
    from tf_train.grading.grader import grade

    return grade(response, str(reference)).correct
