"""The named columns of a user's table, each as codes and the distinct values that they stand for."""

import json
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tf_train.data.size_limit import check_files
from tf_train.data.table import stream_rows
from tf_train.errors import UserError, first_line
from tf_train.importers import cells
from tf_train.importers.imported_results import UnknownLayout

Where = Callable[[int], str]
Names = Mapping[str, tuple[str, ...]]  # for each of our columns, the names that it may have
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def column_names(usual: Names, named: Mapping[str, Any]) -> Names:
    """With those that the user has `named`, which then mean nothing else."""
    taken = {str(name).strip().lower(): ours for ours, name in named.items()}
    names = {ours: tuple(name for name in own if name not in taken) for ours, own in usual.items()}
    return names | {ours: (name,) for name, ours in taken.items()}


def read_columns(
    path: Path, names: Names, other_names: Collection[str] = ()
) -> tuple[dict[str, Any], list[str], Where]:
    """The columns found, all that the file has, and each row's place. `other_names` too can mark the header."""
    if path.suffix.lower() == ".parquet":
        return _parquet(path, names)
    check_files([path])
    try:
        return _text_file(path, names, other_names)
    except UserError:
        if path.suffix.lower() in _JSON_SUFFIXES and (found := _other_json(path)):
            raise UnknownLayout(f"{path} is JSON in an unknown layout: {found}.") from None
        raise


def missing_column(path: Path, ours: str, names: Sequence[str], present: Sequence[str]) -> UserError:
    return UnknownLayout(
        f"{path} has no column '{(names or [ours])[0]}', so its layout is unknown. Its columns are: "
        f"{', '.join(present)}. Name the right one with source_columns.{ours}=NAME."
    )


def _other_json(path: Path) -> str | None:
    """What the file holds, if that is one JSON value and no list of rows."""
    with suppress(ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return f"one object, with the keys {', '.join(list(content)[:12])}"
        if not isinstance(content, list) or not any(isinstance(each, dict) for each in content):
            return "it has no objects with named fields"
    return None


def _parquet(path: Path, names: Names) -> tuple[dict[str, Any], list[str], Where]:
    try:
        file, raw = pq.ParquetFile(path), dict[str, tuple[np.ndarray | None, Any]]()
        present = {name.strip().lower(): name for name in file.schema_arrow.names}
        check_files([path], {present[name] for own in names.values() for name in own if name in present})
        for ours, own in names.items():
            if theirs := next((present[name] for name in own if name in present), None):
                if ours in ("response", "question"):
                    raw[ours] = _long_texts(file, theirs)
                    continue
                column = file.read([theirs])[theirs]
                if ours == "reward" and pa.types.is_floating(column.type):  # all distinct, and in no need of reading
                    raw[ours] = None, column.to_numpy()
                else:
                    codes, values = pd.factorize(column.to_pandas(types_mapper=pd.ArrowDtype))
                    raw[ours] = codes, values.tolist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None
    return raw, list(present), lambda row: f"{path}, row {row + 1}"


def _long_texts(file: pq.ParquetFile, name: str) -> tuple[np.ndarray, list[Any]]:
    """A few rows at a time, since Arrow cannot factorise more than 2 GiB of text."""
    values: dict[Any, int] = {}
    texts = (cell for batch in file.iter_batches(1024, columns=[name]) for cell in batch[name].to_pylist())
    codes = [-1 if cell is None else values.setdefault(_hashable(cell), len(values)) for cell in texts]
    return np.array(codes, np.int64), list(values)


def _text_file(path: Path, names: Names, other_names: Collection[str]) -> tuple[dict[str, Any], list[str], Where]:
    wanted, lines, prefix = {name for own in names.values() for name in own}, array("q"), ""
    seen: dict[str, tuple[array[int], dict[Any, int]]] = {}
    present: dict[str, Any] = {}
    for row in stream_rows(path, sorted({*wanted, *other_names}), any_size=True):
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


def read_cells(name: str, reader: Callable[[Any], Any], column: tuple[np.ndarray | None, Any], where: Where) -> Any:
    codes, values = column
    if codes is None:
        return values.astype(float)
    cells_read = []
    for code, value in enumerate(values):
        try:
            cells_read.append(None if value != value else reader(value))
        except ValueError as expected:
            raise UserError(
                f"{where(int((codes == code).argmax()))}: '{name}' is {value!r:.40}, and must be {expected}."
            ) from None
    if reader not in (cells.text, cells.identifier, cells.verbatim):
        return np.array([*cells_read, None], float)[codes]
    numbers, distinct = pd.factorize(pd.Series([each or None for each in cells_read], dtype=object))
    return pd.Categorical.from_codes(np.append(numbers, -1)[codes], distinct)


def one_case(labels: pd.Series) -> pd.Series:
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(normalize("NFKC", name).casefold(), name) for name in labels.cat.categories}
    return labels.map(spellings).astype("category")


def phase_of_each_row(table: pd.DataFrame, where: Where) -> pd.Series:
    """A step has one phase, which only some of its rows need to name."""
    named = table[["step"]].assign(phase=one_case(table["phase"])).dropna().drop_duplicates()
    if (twice := named.duplicated("step")).any():
        step, phase = named.loc[twice.idxmax()]
        raise UserError(f"{where(twice.idxmax())}: step {step} is in phase {phase} here, and in another one above.")
    phases = named.set_index("step")["phase"].astype(object).reindex(np.unique(table["step"]))
    phases = phases.fillna(phases.ffill().where(phases.ffill() == phases.bfill()))
    for step in phases.index[phases.isna() & (phases.index > 0)]:
        raise UserError(f"{where((table['step'] == step).idxmax())}: step {step} has no phase, and other steps do.")
    return table["step"].map(phases).astype("category")
