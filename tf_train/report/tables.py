"""A run's tables, and their CSV files."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tf_train import atomic
from tf_train.analysis.accuracy import accuracy_table
from tf_train.analysis.forgetting import forgetting_table
from tf_train.analysis.grid import grids
from tf_train.errors import UserError
from tf_train.results.store import OutcomeStore
from tf_train.run_folder import RunFolder

_COLUMNS = [
    *("task", "step", "phase", "problem_id", "sample", "protocol"),
    *("correct", "answer", "failure", "cut_off", "prompt_truncated"),
]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Tables:
    accuracy: pd.DataFrame
    forgetting: pd.DataFrame
    left_out: dict[str, int]  # for each task, the problems that some step lacks

    @classmethod
    def of(cls, run: RunFolder) -> "Tables":
        by_task = list(grids(OutcomeStore(run).load(_COLUMNS)))
        if not by_task:
            raise UserError(f"{run.path} has no outcomes yet. Run `tf-train eval` on it first.")
        return cls(
            pd.concat(map(accuracy_table, by_task), ignore_index=True),
            pd.concat(map(forgetting_table, by_task), ignore_index=True),
            {grid.task: grid.left_out for grid in by_task},
        )

    def write(self, folder: Path) -> None:
        for name, table in {"accuracy": self.accuracy, "forgetting": self.forgetting}.items():
            atomic.write_text(folder / f"{name}.csv", table.map(_as_text).to_csv(index=False))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
