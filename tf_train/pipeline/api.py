"""The commands as Python functions.

Each runs in a process of its own. Training and sweeps start Ray, set environment variables and take signals, and the
caller may have its own of each. The GPUs are also free again when the call returns.
"""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_train.errors import UserError
from tf_train.pipeline.command_process import run_in_process

if TYPE_CHECKING:
    from tf_train.pipeline.run_results import Run


def train(**keys: Any) -> "Run":
    """Train and save checkpoints, as `tf-train train` does: `train(study="sft", train={"data": "gsm8k"}, ...)`."""
    return _call("train", keys)


def evaluate(**keys: Any) -> "Run":
    """Score every checkpoint and write the report, as `tf-train eval` does: `evaluate(eval={"limit": 40}, ...)`."""
    return _call("eval", keys)


def check(**keys: Any) -> "Run":
    """Judge one checkpoint, as `tf-train check` does. No verdict raises: read `check(...).verdict["status"]`."""
    return _call("check", keys)


def repair(**keys: Any) -> "Run":
    """Cure one checkpoint, as `tf-train repair` does. The result is in `repair(...).verdict["advice"]`."""
    return _call("repair", keys)


def run(**keys: Any) -> "Run":
    """Train, score and report, as `tf-train run` does."""
    return _call("run", keys)


def import_results(**keys: Any) -> "Run":
    """Read another tool's results and write the report, as `tf-train import` does."""
    return _call("import", keys)


def export(**keys: Any) -> Path:
    """Write one plain model, as `tf-train export` does, and return its folder: `export(out="runs/first")`."""
    from tf_train.exporting.destination import export_folder

    asked = run_in_process("export", plain_values(keys))
    return export_folder(str(asked.out), asked.export.to).resolve()


def _call(command: str, keys: Mapping[str, Any]) -> "Run":
    asked = run_in_process(command, plain_values(keys))
    from tf_train.pipeline.run_results import Run

    if asked.dry_run:
        return Run._planned(asked.out or "OUT")
    return Run(str(asked.out), check={"step": asked.check.step} if asked.check.step else None)


def plain_values(value: Any, key: str = "") -> Any:
    """Paths, tuples, NumPy's numbers and functions, as the config spells them."""
    if isinstance(value, Mapping):
        return {plain_values(name): plain_values(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain_values(each, key) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if inspect.isfunction(value):
        return _function_name(value, key)
    if hasattr(value, "tolist"):
        return plain_values(value.tolist(), key)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"{key} cannot be a {type(value).__name__}. Give a text, a number, a path, a list or a dict.")


def _function_name(function: Any, key: str) -> str:
    if function.__module__ == "__main__" or not function.__qualname__.isidentifier():
        raise UserError(
            f"{key}: other processes must be able to import {function.__name__}. Define it at the top level of a "
            "module, and not in the script or notebook that makes this call."
        )
    return f"{function.__module__}:{function.__name__}"
