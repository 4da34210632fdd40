"""A plain table with a row for each outcome."""

from array import array
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tf_train.config.stages import ImportConfig
from tf_train.data.table import stream_rows
from tf_train.errors import UserError, first_line
from tf_train.importers import cells
from tf_train.importers.imported_results import ImportedResults

READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("step", "sample"), cells.whole_number),
    **dict.fromkeys(("task", "phase", "answer", "reference", "protocol"), cells.text),
    "problem_id": cells.identifier,
    **dict.fromkeys(("response", "question"), cells.verbatim),
    **dict.fromkeys(("correct", "cut_off"), cells.truth),
    "reward": cells.number,
}
_OTHER_NAMES = {"problem_id": ("problem id", "doc_id", "unique_id", "id"), "question": ("problem",)}
_KEY = ["task", "step", "problem_id", "sample"]
Where = Callable[[int], str]


def recognises(path: Path) -> bool:
    return path.is_file() and not path.name.startswith("samples_")  # lm-eval's, which mean nothing on their own


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    files = [read_results(path, config.source_columns, step) for path, step in sources.items()]
    if len(files) == 1:
        return files[0]
    outcomes = pd.concat([each.outcomes for each in files], ignore_index=True)
    # A file for each step holds one task, though each would be named after its own file.
    if None not in sources.values() and set(outcomes["task"]) <= {path.stem for path in sources}:
        outcomes = outcomes.assign(task=next(iter(sources)).stem)
    if (twice := outcomes.duplicated(_KEY)).any():
        row = outcomes.loc[twice.idxmax()]
        raise UserError(f"two of the files have problem {row['problem_id']} of {row['task']} at step {row['step']}.")
    return ImportedResults(outcomes, notes=[note for each in files for note in each.notes])


def read_results(path: Path, columns: Mapping[str, Any], step: int | None) -> ImportedResults:
    """`columns` gives the file's names for ours. With a `step`, the file needs no such column."""
    names = {ours: (ours, *_OTHER_NAMES.get(ours, ())) for ours in READERS}
    taken = {str(name).strip().lower(): ours for ours, name in columns.items()}
    names = {ours: tuple(n for n in own if n not in taken) for ours, own in names.items()}
    names |= {ours: (name,) for name, ours in taken.items()}
    raw, present, where = (_parquet if path.suffix.lower() == ".parquet" else _text_file)(path, names)
    for ours in (*taken.values(), *["step"] * (step is None), "problem_id", "correct"):
        if ours not in raw:
            raise UserError(
                f"{path} has no column '{(names[ours] or [ours])[0]}'. Its columns are: {', '.join(present)}. "
                f"Name the right one with source_columns.{ours}=NAME."
            )
    table = pd.DataFrame({name: _read(name, codes, values, where) for name, (codes, values) in raw.items()}, copy=False)
    table = table[table.notna().any(axis=1)] if table["correct"].isna().any() else table
    notes: list[str] = []
    for name in {"step", "problem_id", "task", "sample"}.intersection(table):
        if (empty := table[name].isna()).any() and (name in ("step", "problem_id") or not empty.all()):
            raise UserError(f"{where(empty.idxmax())}: '{name}' is empty.")
    table = table.dropna(axis=1, how="all")
    if "correct" not in table:
        raise UserError(f"{path} has no outcomes: 'correct' is empty in every row.")
    numbered = "sample" in table
    table["task"] = _one_case(table["task"]) if "task" in table else pd.Series(path.stem, table.index, "category")
    table["step"] = table["step"].astype(np.int64) if step is None else step
    table["sample"] = table["sample"].astype(np.int64) if numbered else 0
    if "phase" in table:
        table["phase"] = _phases(table, where)
    if "answer" in table:  # as other tools write that there is none
        table["answer"] = table["answer"].mask(table["answer"].isin(cells.NO_ANSWER) & (table["correct"] == 0))
    if "answer" in table and "reference" not in table and _holds_references(table):
        notes.append(
            f"'answer' in {path.name} is the same for right and wrong responses, so it is read as the reference."
        )
        table = table.rename(columns={"answer": "reference"})
    if missing := int(table["correct"].isna().sum()):
        notes.append(f"{missing:,} rows of {path.name} have no 'correct'. They are missing, and not counted as wrong.")
    return ImportedResults(_without_duplicates(table, where, numbered, notes), notes=notes)


def _parquet(path: Path, names: Mapping[str, tuple[str, ...]]) -> tuple[dict[str, Any], list[str], Where]:
    """Each column as codes and the distinct values that they stand for."""
    try:
        file, raw = pq.ParquetFile(path), {}
        present = {name.strip().lower(): name for name in file.schema_arrow.names}
        for ours, own in names.items():
            if theirs := next((present[name] for name in own if name in present), None):
                column = file.read([theirs])[theirs]
                if ours == "reward" and pa.types.is_floating(column.type):  # all distinct, and in no need of reading
                    raw[ours] = None, column.to_numpy()
                else:
                    codes, values = pd.factorize(column.to_pandas(types_mapper=pd.ArrowDtype))
                    raw[ours] = codes, values.tolist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None
    return raw, list(present), lambda row: f"{path}, row {row + 1}"


def _text_file(path: Path, names: Mapping[str, tuple[str, ...]]) -> tuple[dict[str, Any], list[str], Where]:
    wanted, lines, prefix = {name for own in names.values() for name in own}, array("q"), ""
    seen: dict[str, tuple[array[int], dict[Any, int]]] = {}
    present: dict[str, Any] = {}
    for row in stream_rows(path, sorted(wanted)):
        prefix, _, line = row.where.rpartition(" ")
        if not row.cells.keys() <= present.keys():
            present |= dict.fromkeys(row.cells)
            seen |= {name: (array("i", [-1]) * len(lines), {}) for name in wanted & present.keys() - seen.keys()}
        for name, (codes, values) in seen.items():
            cell = row.cells.get(name)
            codes.append(-1 if cell is None or cell != cell else values.setdefault(_hashable(cell), len(values)))
        lines.append(int(line))
    chosen = {ours: next((seen[name] for name in own if name in seen), None) for ours, own in names.items()}
    raw = {ours: (np.asarray(column[0]), list(column[1])) for ours, column in chosen.items() if column}
    return raw, list(present), lambda row: f"{prefix} {lines[row]}"


def _hashable(cell: Any) -> Any:
    return str(cell) if isinstance(cell, list | dict | bool) else cell


def _read(name: str, codes: np.ndarray | None, values: Any, where: Where) -> Any:
    if codes is None:
        return values.astype(float)
    cells_read = []
    for code, value in enumerate(values):
        try:
            cells_read.append(None if value != value else READERS[name](value))
        except ValueError as expected:
            raise UserError(
                f"{where(int((codes == code).argmax()))}: '{name}' is {value!r:.40}, and must be {expected}."
            ) from None
    if READERS[name] not in (cells.text, cells.identifier, cells.verbatim):
        return np.array([*cells_read, None], float)[codes]
    numbers, distinct = pd.factorize(pd.Series([each or None for each in cells_read], dtype=object))
    return pd.Categorical.from_codes(np.append(numbers, -1)[codes], distinct)


def _one_case(labels: pd.Series) -> pd.Series:
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(name.casefold(), name) for name in labels.cat.categories}
    return labels.map(spellings).astype("category")


def _phases(table: pd.DataFrame, where: Where) -> pd.Series:
    """A step has one phase, which only some of its rows need to name."""
    named = table[["step"]].assign(phase=_one_case(table["phase"])).dropna().drop_duplicates()
    if (twice := named.duplicated("step")).any():
        step, phase = named.loc[twice.idxmax()]
        raise UserError(f"{where(twice.idxmax())}: step {step} is in phase {phase} here, and in another one above.")
    phases = named.set_index("step")["phase"].astype(object).reindex(np.unique(table["step"]))
    phases = phases.fillna(phases.ffill().where(phases.ffill() == phases.bfill()))
    for step in phases.index[phases.isna() & (phases.index > 0)]:
        raise UserError(f"{where((table['step'] == step).idxmax())}: step {step} has no phase, and other steps do.")
    return table["step"].map(phases).astype("category")


def _holds_references(table: pd.DataFrame) -> bool:
    problems = table.groupby(["task", "problem_id"], observed=True)
    answered = table.dropna(subset="answer").groupby(["task", "problem_id"], observed=True)
    return bool((problems["answer"].nunique() <= 1).all() and (answered["correct"].nunique() > 1).any())


def _without_duplicates(table: pd.DataFrame, where: Where, numbered: bool, notes: list[str]) -> pd.DataFrame:
    twins = table[table.duplicated(_KEY, keep=False)]
    if (clash := (distinct := twins.drop_duplicates()).duplicated(_KEY)).any():
        row = distinct.loc[clash.idxmax()]
        first = (distinct[_KEY] == row[_KEY]).all(axis=1).idxmax()
        raise UserError(
            f"{where(clash.idxmax())}: problem {row['problem_id']} at step {row['step']} disagrees with "
            f"{where(first).rpartition(', ')[2]}." + " If they are samples, add a 'sample' column." * (not numbered)
        )
    if len(repeats := twins.index.difference(distinct.index)):
        notes.append(f"{len(repeats):,} rows repeat others, and count once (first: {where(repeats[0])}).")
    return table.drop(repeats) if len(repeats) else table
