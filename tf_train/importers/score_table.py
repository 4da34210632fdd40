"""A plain table of the scores of whole tasks: a row for each step and task, or a column for each task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.errors import UserError
from tf_train.importers import cells
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.table_columns import (
    Where,
    column_names,
    missing_column,
    one_case,
    phase_of_each_row,
    read_cells,
    read_columns,
)
from tf_train.results.schema import IMPORTED

NAMES = {
    "step": ("step", "global_step", "train/global_step", "_step"),
    "task": ("task",),
    "accuracy": ("accuracy", "acc"),
    "problems": ("problems",),
    "stderr": ("stderr",),
    "metric": ("metric",),
    "protocol": ("protocol",),
    "phase": ("phase",),
}
_READERS = {"step": cells.whole_number, "problems": cells.whole_number, "stderr": cells.score}
_OF_A_STEP = ("step", "phase")
_LARGEST_STDERR = 0.5  # of a share


def read_scores(path: Path, columns: Mapping[str, Any], step: int | None) -> ImportedResults:
    tasks = columns.get("accuracy") if isinstance(columns.get("accuracy"), list) else None
    usual = {ours: NAMES[ours] for ours in _OF_A_STEP} if tasks else NAMES
    named = {f"accuracy {task}": task for task in tasks or ()} | {
        ours: columns[ours] for ours in usual if ours in columns
    }
    names = column_names(usual, named)
    # Beside the trainer's own step, W&B's only counts the calls that logged something.
    steps = tuple(sorted(names["step"], key=lambda name: not name.endswith("global_step")))
    raw, present, where = read_columns(path, {**names, "step": steps})
    for ours in (*named, *(["step"] if step is None else []), *([] if tasks else ["accuracy"])):
        if ours not in raw:
            raise missing_column(path, ours.partition(" ")[0], names[ours], present)
    table = pd.DataFrame({name: read_cells(name, _reader(name), column, where) for name, column in raw.items()})
    table = table.assign(step=step) if step is not None else table
    if tasks:
        table = pd.concat(
            table.filter(_OF_A_STEP).assign(task=str(task), accuracy=table[f"accuracy {task}"]) for task in tasks
        )
    table["task"] = one_case(table["task"].astype("category")).astype(object) if "task" in table else path.stem
    notes = []
    if empty := int(table["accuracy"].isna().sum()):
        notes.append(f"{empty:,} scores in {path.name} are empty. They are missing, and not counted as 0.")
    table = table.dropna(subset="accuracy").reindex(columns=list(NAMES))
    for name in ("step", "task"):
        if (absent := table[name].isna()).any():
            raise UserError(f"{where(absent.idxmax())}: '{name}' is empty.")
    if table["phase"].notna().any():
        rows = table[~table.index.duplicated()].astype({"step": int, "phase": "category"})
        table["phase"] = phase_of_each_row(rows, where).reindex(table.index)
    scored = (values for name, (_, values) in raw.items() if _reader(name) is cells.score)
    if any("%" in str(cell) for values in scored for cell in values) and (bare := table["accuracy"] > 1).any():
        raise UserError(
            f"{where(bare.idxmax())}: this score has no % sign, and other cells do. Give it to all or none."
        )
    table = _each_once(_as_shares(table, path, where, notes), where)
    if (wide := table["stderr"] > _LARGEST_STDERR).any():
        raise UserError(
            f"{where(wide.idxmax())}: 'stderr' is too large for a share. Write it as 'accuracy' is written."
        )
    table = table.astype({"step": int, "metric": object, "protocol": object, "phase": object})
    return ImportedResults(scores=table.fillna({"protocol": IMPORTED}).reset_index(drop=True), notes=notes)


def _reader(name: str) -> Any:
    return cells.score if name.startswith("accuracy") else _READERS.get(name, cells.text)


def _as_shares(table: pd.DataFrame, path: Path, where: Where, notes: list[str]) -> pd.DataFrame:
    best = table.groupby("task")["accuracy"].max()
    if not (best > 1).any():
        return table
    if (best <= 1).any():
        raise UserError(
            f"{where((table['accuracy'] > 1).idxmax())}: {best.idxmax()} has scores above 1, as if in percent, and "
            f"{best.idxmin()} has none. Write them all as shares from 0 to 1, or each with its % sign."
        )
    notes.append(f"the scores in {path.name} go above 1, so they are read as percentages.")
    return table.assign(accuracy=table["accuracy"] / 100, stderr=table["stderr"] / 100)


def _each_once(table: pd.DataFrame, where: Where) -> pd.DataFrame:
    table = table.drop_duplicates()
    for place, row in table[table.duplicated(["task", "step"])].iterrows():
        first = ((table["task"] == row["task"]) & (table["step"] == row["step"])).idxmax()
        raise UserError(
            f"{where(place)}: {row['task']} at step {row['step']:.0f} disagrees with "
            f"{where(first).rpartition(', ')[2]}. If they are of two runs, import each into its own out=."
        )
    return table
