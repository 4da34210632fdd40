"""A user's table of results: its named columns, and errors that name a row's line."""

import json
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from tf_train.data.size_limit import check_files
from tf_train.data.table import open_parquet, stream_rows
from tf_train.errors import UserError
from tf_train.importers import cells
from tf_train.importers.imported_results import UnknownLayout

Names = Mapping[str, tuple[str, ...]]  # for each of our columns, the names that it may have
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def column_names(usual: Names, named: Mapping[str, Any]) -> Names:
    """With those that the user has `named`, which then mean nothing else."""
    taken = {str(name).strip().lower(): ours for ours, name in named.items()}
    names = {ours: tuple(name for name in own if name not in taken) for ours, own in usual.items()}
    return names | {ours: (name,) for name, ours in taken.items()}


class TableFile:
    """Holds each column as codes and the distinct values that they stand for, so that each value is read once."""

    def __init__(self, path: Path, names: Names, other_names: Collection[str] = ()) -> None:
        """`other_names` too can mark the header."""
        self.path, self._names = path, names
        self.columns: dict[str, tuple[np.ndarray | None, Any]] = {}  # by our names
        self.present: dict[str, Any] = {}  # all of its own names
        self._unit, self._lines = "row", array("q")
        if path.suffix.lower() == ".parquet":
            self._read_parquet()
            return
        check_files([path])
        try:
            self._read_text(other_names)
        except UserError:
            if path.suffix.lower() in _JSON_SUFFIXES and (found := _other_json(path)):
                raise UnknownLayout(f"{path} is JSON in an unknown layout: {found}.") from None
            raise

    def place(self, row: int) -> str:
        return f"{self._unit} {self._lines[row] if self._lines else row + 1}"

    def error(self, row: int, cause: str) -> UserError:
        return UserError(f"{self.path}, {self.place(row)}: {cause}")

    def refuse(self, rows: pd.Series, cause: str) -> None:
        """Names the first of the rows that are true, if any is."""
        if rows.any():
            raise self.error(rows.idxmax(), cause)

    def require(self, columns: Iterable[str]) -> None:
        for ours in (ours for ours in columns if ours not in self.columns):
            key, names = ours.partition(" ")[0], self._names[ours]  # ours may be "accuracy TASK"
            raise UnknownLayout(
                f"{self.path} has no column '{names[0] if len(names) == 1 else key}', so its layout is unknown. Its "
                f"columns are: {', '.join(self.present)}. Name the right one with source_columns.{key}=NAME."
            )

    def read(self, name: str, reader: Callable[[Any], Any]) -> Any:
        """Texts as a Categorical, and all else as floats."""
        codes, values = self.columns[name]
        if codes is None:
            return values.astype(float)
        read = []
        for code, value in enumerate(values):
            try:
                read.append(None if value != value else reader(value))
            except ValueError as expected:
                row = int((codes == code).argmax())
                raise self.error(row, f"'{name}' is {value!r:.40}, and must be {expected}.") from None
        if reader not in (cells.text, cells.identifier, str):
            return np.array([*read, None], float)[codes]
        numbers, distinct = pd.factorize(pd.Series([each or None for each in read], dtype=object))
        return pd.Categorical.from_codes(np.append(numbers, -1)[codes], distinct)

    def repeated_rows(self, table: pd.DataFrame, key: list[str], subject: str, way_out: str) -> pd.Series:
        """Whether each equals an earlier one. Refuses two that share a `key` and differ, as the format `subject`."""
        twins = table[table.duplicated(key, keep=False)]
        distinct = twins.drop_duplicates()
        for place, row in distinct[distinct.duplicated(key)].head(1).iterrows():
            first = (distinct[key] == row[key]).all(axis=1).idxmax()
            raise self.error(place, f"{subject.format_map(row)} disagrees with {self.place(first)}.{way_out}")
        return table.duplicated(key) if len(twins) else pd.Series(False, table.index)

    def phases(self, table: pd.DataFrame) -> pd.Series:
        """Of each row. A step has one phase, which only some of its rows need to name."""
        named = table[["step"]].assign(phase=one_case(table["phase"])).dropna().drop_duplicates()
        for row, step, phase in named[named.duplicated("step")].itertuples():
            raise self.error(row, f"step {step} is in phase {phase} here, and in another one above.")
        phases = named.set_index("step")["phase"].astype(object).reindex(np.unique(table["step"]))
        phases = phases.fillna(phases.ffill().where(phases.ffill() == phases.bfill()))
        for step in phases.index[phases.isna() & (phases.index > 0)]:
            self.refuse(table["step"] == step, f"step {step} has no phase, and other steps do.")
        return table["step"].map(phases).astype("category")

    def _chosen(self) -> dict[str, str]:
        """For each of our columns, the first of its names that the file has."""
        return {ours: name for ours, own in self._names.items() for name in reversed(own) if name in self.present}

    def _read_parquet(self) -> None:
        with open_parquet(self.path) as file:
            self.present = {name.strip().lower(): name for name in file.schema_arrow.names}
            chosen = {ours: self.present[name] for ours, name in self._chosen().items()}
            check_files([self.path], set(chosen.values()))
            for ours, theirs in chosen.items():
                if ours in ("response", "question"):  # in batches, since Arrow cannot factorise more than 2 GiB of text
                    values: dict[Any, int] = {}
                    batches = (batch[theirs].to_pylist() for batch in file.iter_batches(1024, columns=[theirs]))
                    codes = np.array([_code(cell, values) for batch in batches for cell in batch], np.int64)
                    self.columns[ours] = codes, list(values)
                    continue
                column = file.read([theirs])[theirs]
                if ours == "reward" and pa.types.is_floating(column.type):  # all distinct, and in no need of reading
                    self.columns[ours] = None, column.to_numpy()
                else:
                    codes, distinct = pd.factorize(column.to_pandas(types_mapper=pd.ArrowDtype))
                    self.columns[ours] = codes, distinct.tolist()

    def _read_text(self, other_names: Collection[str]) -> None:
        wanted = {name for own in self._names.values() for name in own}
        seen: dict[str, tuple[array[int], dict[Any, int]]] = {}
        for row in stream_rows(self.path, sorted({*wanted, *other_names}), any_size=True):
            if not row.cells.keys() <= self.present.keys():
                self.present |= dict.fromkeys(row.cells)
                for name in wanted & self.present.keys() - seen.keys():
                    seen[name] = array("i", [-1]) * len(self._lines), {}
            for name, (codes, values) in seen.items():
                codes.append(_code(row.cells.get(name), values))
            _, self._unit, line = row.where.rsplit(" ", 2)
            self._lines.append(int(line))
        self.columns = {ours: (np.asarray(seen[name][0]), list(seen[name][1])) for ours, name in self._chosen().items()}


def _code(cell: Any, codes: dict[Any, int]) -> int:
    """-1 for an empty cell."""
    if cell is None or cell != cell:
        return -1
    return codes.setdefault(str(cell) if isinstance(cell, list | dict | bool) else cell, len(codes))


def _other_json(path: Path) -> str | None:
    """What the file holds, if that is one JSON value and no list of rows."""
    with suppress(ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return f"one object, with the keys {', '.join(list(content)[:12])}"
        if not isinstance(content, list) or not any(isinstance(each, dict) for each in content):
            return "it has no objects with named fields"
    return None


def one_case(labels: pd.Series) -> pd.Series:
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(normalize("NFKC", name).casefold(), name) for name in labels.cat.categories}
    return labels.map(spellings).astype("category")
