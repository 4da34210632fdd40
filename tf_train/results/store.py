"""Outcomes on disk. `outcomes/` holds the current rows and `superseded/` all others. None is ever deleted."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tf_train import atomic
from tf_train.errors import UserError, first_line
from tf_train.results.schema import SCHEMA, VERSION_KEY
from tf_train.run_folder import RunFolder, check_format

Outcome = dict[str, Any]


class OutcomeStore:
    """Any number of readers, and one writer, who holds the run's "eval" lock."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def load(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Ordered by task, step, problem and sample. `columns` must include those four."""
        tables = [_read(path, columns) for path in _files(self._run.outcomes)]
        table = pa.concat_tables(tables or [SCHEMA.empty_table().select(columns or SCHEMA.names)])
        # Shorter ids first puts row numbers in their own order.
        keys = table.append_column("width", pc.utf8_length(table["problem_id"]))
        order = [(name, "ascending") for name in ("task", "step", "width", "problem_id", "sample")]
        return keys.sort_by(order).drop_columns("width").to_pandas()

    def distinct(self, columns: Sequence[str]) -> set[tuple[Any, ...]]:
        tables = (_read(path, columns).group_by(columns).aggregate([]) for path in _files(self._run.outcomes))
        return {tuple(row[name] for name in columns) for table in tables for row in table.to_pylist()}

    def append(self, outcomes: Sequence[Outcome]) -> None:
        _write(_new_file(self._run.outcomes, outcomes[0]["step"]), pa.Table.from_pylist(outcomes, SCHEMA))

    def keep_only(self, columns: Sequence[str], is_current: Callable[[Outcome], bool]) -> int:
        """Move the other rows to `superseded/`, and count them. `is_current` sees only `columns`."""
        moved = 0
        for path in _files(self._run.outcomes):
            stale = [not is_current(outcome) for outcome in _read(path, columns).to_pylist()]
            moved += sum(stale)
            if all(stale):
                self._run.superseded.mkdir(exist_ok=True)
                atomic.move(path, self._run.superseded / path.name)
            elif any(stale):
                # In this order, a crash leaves a spare copy rather than a gap.
                table = _read(path)
                _write(_new_file(self._run.superseded, table["step"][0].as_py()), table.filter(stale))
                _write(path, table.filter([not each for each in stale]))
        return moved

    def current(self, columns: Sequence[str], is_wanted: Callable[[Outcome], bool]) -> Iterator[list[Outcome]]:
        return _wanted(self._run.outcomes, columns, is_wanted)

    def superseded(self, columns: Sequence[str], is_wanted: Callable[[Outcome], bool]) -> Iterator[list[Outcome]]:
        return _wanted(self._run.superseded, columns, is_wanted)


def _wanted(folder: Path, columns: Sequence[str], is_wanted: Callable[[Outcome], bool]) -> Iterator[list[Outcome]]:
    """The wanted rows in full, a file at a time, newest first. `is_wanted` sees only `columns`."""
    for path in sorted(_files(folder), key=lambda path: -path.stat().st_mtime_ns):
        wanted = [is_wanted(outcome) for outcome in _read(path, columns).to_pylist()]
        if any(wanted):
            yield _read(path).filter(wanted).to_pylist()


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!._]*.parquet"))


def _new_file(folder: Path, step: int) -> Path:
    return folder / f"step_{step}-{uuid.uuid4().hex}.parquet"


def _write(path: Path, table: pa.Table) -> None:
    with atomic.replacing(path) as scratch:
        pq.write_table(table, scratch, compression="zstd")


def _read(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with _naming_damage(path), pq.ParquetFile(path) as file:
        version = (file.schema_arrow.metadata or {}).get(VERSION_KEY)
        if version is None:
            raise UserError(f"{path} was not written by tf-train. Move it out of {path.parent}.")
        check_format(int(version), path)
        return file.read(columns)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(
            f"{path} cannot be read: {first_line(error).rstrip('.')}. Move it away, and `eval` will fill the gap."
        ) from None
