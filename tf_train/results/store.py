"""Outcomes on disk. `outcomes/` holds the current rows and `superseded/` all others. None is ever deleted."""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tf_train import atomic
from tf_train.errors import UserError, first_line
from tf_train.results.schema import SCHEMA, VERSION_KEY
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state_file import check_format
from tf_train.terminal import warn

Outcome = dict[str, Any]
_ROWS_AT_ONCE = 4096
_OUR_NAME = re.compile(r"step_\d+-[0-9a-f]{32}\.parquet")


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
        return self.each_once(keys.sort_by(order).drop_columns("width").to_pandas())

    def each_once(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """Without the rows that a copied file repeats. The original, which is read first, counts."""
        repeated = outcomes.duplicated(["task", "step", "problem_id", "sample"])
        if not repeated.any():
            return outcomes
        warn(f"{repeated.sum():,} outcomes stand twice in {self._run.outcomes}, as in a copied file, and count once.")
        return outcomes[~repeated].reset_index(drop=True)

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """All current rows, in tables that are neither tiny nor huge."""
        pending: list[pa.Table] = []
        rows = 0
        for path in (files := _files(self._run.outcomes)):
            pending.append(_read(path, columns))
            if (rows := rows + len(pending[-1])) >= 16 * _ROWS_AT_ONCE or path == files[-1]:
                yield pa.concat_tables(pending)
                pending, rows = [], 0

    def distinct(self, columns: Sequence[str], with_superseded: bool = False) -> set[tuple[Any, ...]]:
        files = _files(self._run.outcomes) + (_files(self._run.superseded) if with_superseded else [])
        tables = (_read(path, columns).group_by(columns).aggregate([]) for path in files)
        return {tuple(row[name] for name in columns) for table in tables for row in table.to_pylist()}

    def one_each(
        self, keys: Sequence[tuple[str, str, int, bool]], columns: Sequence[str]
    ) -> Iterator[tuple[Any, Outcome]]:
        """For each task, problem, step and grade, one row that has them. Files with none are not read further."""
        names, left = ["task", "problem_id", "step", "correct"], set(keys)
        ids = pa.array(list({key[1] for key in keys}), pa.string())
        for path in _files(self._run.outcomes):
            table = _read(path, names)
            table = table.append_column("place", pa.array(np.arange(len(table))))
            firsts = table.filter(pc.is_in(table["problem_id"], ids)).group_by(names).aggregate([("place", "min")])
            found = {tuple(row[name] for name in names): row["place_min"] for row in firsts.to_pylist()}
            if places := {key: place for key, place in found.items() if key in left}:
                left -= places.keys()
                yield from zip(places, _read(path, columns).take(list(places.values())).to_pylist(), strict=True)

    def count(self, columns: Sequence[str], is_counted: Callable[[Outcome], bool]) -> int:
        return sum(map(is_counted, (row for p in _files(self._run.outcomes) for row in _read(p, columns).to_pylist())))

    def generated_tasks(self, answers_suffice: bool = False) -> set[str]:
        """Those that have written responses, and are not multiple choice."""
        tasks: set[str] = set()
        for path in _files(self._run.outcomes):
            if set(_read(path, ["task"])["task"].unique().to_pylist()) - tasks:
                table = _read(path, ["task", "response", "answer", "choice_log_probs"])
                written = pc.or_(table["response"].is_valid(), pc.and_(table["answer"].is_valid(), answers_suffice))
                tasks.update(table.filter(pc.and_(written, table["choice_log_probs"].is_null()))["task"].to_pylist())
        return tasks

    def upgrade(self) -> None:
        """Before anything is written, since pandas needs the same columns in every file."""
        for path in (*_files(self._run.outcomes), *_files(self._run.superseded)):
            with _naming_damage(path):
                stat, names = path.stat(), pq.read_schema(path).names
            if names != SCHEMA.names:
                _write(path, _read(path))
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the newest copy of a row is the best

    def revise(
        self,
        columns: Sequence[str],
        is_due: Callable[[Outcome], bool],
        change: Callable[[list[Outcome]], list[Outcome]],
        valuable: str | None = None,
    ) -> int:
        """Replace the rows that are due, a few thousand at a time, and count them. `is_due` sees only `columns`.

        A row whose `valuable` column was filled leaves a copy in `superseded/`.
        """
        count, batch = 0, []
        for path in (files := _files(self._run.outcomes)):
            if due := [n for n, outcome in enumerate(_read(path, columns).to_pylist()) if is_due(outcome)]:
                batch.append((path, _read(path).to_pylist(), due))
            if batch and (path == files[-1] or sum(len(rows) for _, rows, _ in batch) >= _ROWS_AT_ONCE):
                changed = iter(change([rows[n] for _, rows, due in batch for n in due]))
                for each, rows, due in batch:
                    if old := [rows[n] for n in due if valuable and rows[n][valuable] is not None]:
                        _write(_new_file(self._run.superseded, old[0]["step"]), pa.Table.from_pylist(old, SCHEMA))
                    for number in due:
                        rows[number] = next(changed)
                    _write(each, pa.Table.from_pylist(rows, SCHEMA))
                count, batch = count + sum(len(due) for *_, due in batch), []
        return count

    def append(self, outcomes: Sequence[Outcome]) -> None:
        self.append_table(pa.Table.from_pylist(outcomes, SCHEMA))

    def append_table(self, table: pa.Table) -> None:
        _write(_new_file(self._run.outcomes, table["step"][0].as_py()), table)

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
    """Those under the names that we gave them come first."""
    return sorted(folder.glob("[!._]*.parquet"), key=lambda path: (not _OUR_NAME.fullmatch(path.name), path))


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
        if "written_answer" in file.schema_arrow.names:
            return file.read(columns)
        # Version 1 kept the answer only as it was written.
        wanted = list(columns or SCHEMA.names)
        stored = ["answer" if name == "written_answer" else name for name in wanted]
        table = file.read(list(dict.fromkeys(stored)))
        return pa.table([table[name] for name in stored], pa.schema(map(SCHEMA.field, wanted), SCHEMA.metadata))


@contextmanager
def _naming_damage(path: Path, way_out: str = "and `eval` will fill the gap") -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error).rstrip('.')}. Move it away, {way_out}.") from None


def load_scores(run: RunFolder) -> pd.DataFrame:
    """Imported scores of whole tasks."""
    with _naming_damage(run.scores, "and import its source again"):
        return pd.read_parquet(run.scores) if run.scores.exists() else pd.DataFrame()
