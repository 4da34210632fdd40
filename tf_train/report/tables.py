"""A run's tables, and their CSV files."""

from collections.abc import Mapping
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
    *("task", "step", "phase", "kind", "problem_id", "sample", "protocol"),
    *("correct", "answer", "failure", "cut_off", "prompt_truncated"),
]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Tables:
    accuracy: pd.DataFrame
    forgetting: pd.DataFrame
    left_out: dict[str, int]  # for each task, the problems that some step lacks
    protocols: dict[str, str]
    model: str | None

    @classmethod
    def of(cls, run: RunFolder) -> "Tables":
        record = run.record()
        by_task = list(grids(OutcomeStore(run).load(_COLUMNS), record.get("sweep", {}).get("steps", ())))
        if not by_task:
            raise UserError(f"{run.path} has no outcomes yet. Run `tf-train eval` on it first.")
        return cls(
            pd.concat(map(accuracy_table, by_task), ignore_index=True),
            pd.concat(map(forgetting_table, by_task), ignore_index=True),
            {grid.task: grid.left_out for grid in by_task},
            {grid.task: grid.outcomes["protocol"].iloc[0] for grid in by_task},
            record.get("model"),
        )

    def write(self, folder: Path) -> None:
        write_csv(self.accuracy, folder / "accuracy.csv")
        write_csv(self.forgetting, folder / "forgetting.csv")


def comparison(runs: Mapping[str, Tables]) -> pd.DataFrame:
    """Each run's forgetting scores, by task."""
    tables = [
        each.forgetting.assign(run=name, model=each.model, protocol=each.forgetting["task"].map(each.protocols))
        for name, each in runs.items()
    ]
    table = pd.concat(tables).sort_values("task", kind="stable")
    first = ["task", "run", "model"]
    return table[[*first, *table.columns.drop(first)]]


def write_csv(table: pd.DataFrame, path: Path) -> None:
    atomic.write_text(path, table.map(_as_text).to_csv(index=False))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
