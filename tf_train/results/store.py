"""Outcomes on disk. `outcomes/` holds the current rows and `superseded/` all others. None is ever deleted.

Likelihoods and drift are stored in the same way, each in a folder of its own.
"""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tf_train import atomic
from tf_train.errors import UserError, did_you_mean, first_line
from tf_train.results.schema import IDENTITY, OUTCOMES, SCHEMA, SCORES, STORES, VERSION_KEY, StoreLayout
from tf_train.results.staging import (
    between_imports,
    current_outcome_files,
    current_scores_file,
    import_progress,
    move_into_place,
    parquet_files,
)
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.migration import check_format, stored_column
from tf_train.terminal import warn

Outcome = dict[str, Any]
_ROWS_AT_ONCE = 4096
_OUR_NAME = re.compile(r"step_\d+-[0-9a-f]{32}\.parquet")


class OutcomeStore:
    """Any number of readers, and one writer, who holds the run's "eval" lock."""

    def __init__(self, run: RunFolder, layout: StoreLayout = OUTCOMES) -> None:
        self._run, self.layout, self._schema = run, layout, layout.schema
        self.folder, self.superseded_folder = run.path / layout.folder, run.path / layout.superseded

    def load(
        self,
        columns: Sequence[str] | None = None,
        tasks: Sequence[str] | None = None,
        steps: Sequence[int] | None = None,
        problems: Sequence[str] | None = None,
        samples: Sequence[int] | None = None,
    ) -> pd.DataFrame:
        """Ordered by task, step, problem and sample. `columns` must include those four."""
        given = zip(IDENTITY, (tasks, steps, problems, samples), strict=True)
        wanted = {name: own for name, own in given if own is not None}
        tables = between_imports(self._run, lambda: [self._read_some(path, columns, wanted) for path in self._files()])
        table = pa.concat_tables(tables or [self._empty(columns)])
        # Shorter ids first puts row numbers in their own order.
        keys = table.append_column("width", pc.utf8_length(table["problem_id"]))
        order = [(name, "ascending") for name in ("task", "step", "width", "problem_id", "sample")]
        return self.each_once(keys.sort_by(order).drop_columns("width").to_pandas())

    def each_once(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """Without the rows that a copied file repeats. The original, which is read first, counts."""
        repeated = outcomes.duplicated(IDENTITY)
        if not repeated.any():
            return outcomes
        warn(f"{repeated.sum():,} outcomes stand twice in {self.folder}, as in a copied file, and count once.")
        return outcomes[~repeated].reset_index(drop=True)

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """All current rows, in tables that are neither tiny nor huge."""
        pending: list[pa.Table] = []
        rows = 0
        for path in (files := self._files()):
            pending.append(self._read(path, columns))
            if (rows := rows + len(pending[-1])) >= 16 * _ROWS_AT_ONCE or path == files[-1]:
                yield pa.concat_tables(pending)
                pending, rows = [], 0

    def distinct(self, columns: Sequence[str], with_superseded: bool = False) -> set[tuple[Any, ...]]:
        def read() -> set[tuple[Any, ...]]:
            files = self._files() + (_files_in(self.superseded_folder) if with_superseded else [])
            tables = (self._read(path, columns).group_by(columns).aggregate([]) for path in files)
            return {tuple(row[name] for name in columns) for table in tables for row in table.to_pylist()}

        return between_imports(self._run, read)

    def one_each(
        self, keys: Sequence[tuple[str, str, int, bool]], columns: Sequence[str]
    ) -> Iterator[tuple[Any, Outcome]]:
        """For each task, problem, step and grade, one row that has them. Files with none are not read further."""
        names, left = ["task", "problem_id", "step", "correct"], set(keys)
        ids = pa.array(list({key[1] for key in keys}), pa.string())
        before = import_progress(self._run)
        try:
            for path in self._files():
                table = self._read(path, names)
                table = table.append_column("place", pa.array(np.arange(len(table))))
                firsts = table.filter(pc.is_in(table["problem_id"], ids)).group_by(names).aggregate([("place", "min")])
                found = {tuple(row[name] for name in names): row["place_min"] for row in firsts.to_pylist()}
                if places := {key: place for key, place in found.items() if key in left}:
                    rows = self._read(path, columns).take(list(places.values()))
                    yield from zip(places, rows.to_pylist(), strict=True)
                    left -= places.keys()
        except UserError:
            if import_progress(self._run) == before:
                raise
            yield from self.one_each(list(left), columns)

    def by_file(self, columns: Sequence[str]) -> dict[str, pa.Table]:
        return {path.name: self._read(path, columns) for path in self._files()}

    def missing(self, names: Sequence[str]) -> list[str]:
        """Which of these files are not among the current ones."""
        return sorted(set(names) - {path.name for path in self._files()})

    def count(self, columns: Sequence[str], is_counted: Callable[[Outcome], bool]) -> int:
        return sum(int(self._matching(path, columns, is_counted).sum()) for path in self._files())

    def generated_tasks(self, answers_suffice: bool = False) -> set[str]:
        """Those that have written responses, and are not multiple choice."""
        tasks: set[str] = set()
        for path in self._files():
            if set(self._read(path, ["task"])["task"].unique().to_pylist()) - tasks:
                table = self._read(path, ["task", "response", "answer", "choice_log_probs"])
                written = pc.or_(table["response"].is_valid(), pc.and_(table["answer"].is_valid(), answers_suffice))
                tasks.update(table.filter(pc.and_(written, table["choice_log_probs"].is_null()))["task"].to_pylist())
        return tasks

    def prepare_to_write(self) -> None:
        """Finish any import, and give every file the same columns, which pandas needs."""
        move_into_place(self._run)
        for path in (*self._files(), *_files_in(self.superseded_folder)):
            with _naming_damage(path):
                stat, names = path.stat(), pq.read_schema(path).names
            if names != self._schema.names:
                _write(path, self._read(path))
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
        for path in (files := self._files()):
            if due := np.flatnonzero(self._matching(path, columns, is_due)).tolist():
                batch.append((path, self._read(path).to_pylist(), due))
            if batch and (path == files[-1] or sum(len(rows) for _, rows, _ in batch) >= _ROWS_AT_ONCE):
                changed = iter(change([rows[n] for _, rows, due in batch for n in due]))
                for each, rows, due in batch:
                    if old := [rows[n] for n in due if valuable and rows[n][valuable] is not None]:
                        _add_file(self.superseded_folder, pa.Table.from_pylist(old, self._schema))
                    for number in due:
                        rows[number] = next(changed)
                    _write(each, pa.Table.from_pylist(rows, self._schema))
                count, batch = count + sum(len(due) for *_, due in batch), []
        return count

    def append(self, outcomes: Sequence[Outcome]) -> None:
        self.append_table(pa.Table.from_pylist(outcomes, self._schema))

    def append_table(self, table: pa.Table) -> str:
        """Returns the new file's name."""
        return _add_file(self.folder, table)

    def split_into(self, other: "OutcomeStore", name: str, stale: np.ndarray) -> str | None:
        """Copy a file's `stale` rows to the other's `superseded/`, and any rest to a current file, which is named."""
        table = self._read(self.folder / name)
        _add_file(other.superseded_folder, table.filter(stale))
        return None if stale.all() else other.append_table(table.filter(~stale))

    def keep_only(self, columns: Sequence[str], is_current: Callable[[Outcome], bool]) -> int:
        """Move the other rows to `superseded/`, and count them. `is_current` sees only `columns`."""
        moved = 0
        for path in self._files():
            stale = ~self._matching(path, columns, is_current)
            moved += int(stale.sum())
            if stale.all():
                self.superseded_folder.mkdir(exist_ok=True)
                atomic.move(path, self.superseded_folder / path.name)
            elif stale.any():
                # In this order, a crash leaves a spare copy rather than a gap.
                table = self._read(path)
                _add_file(self.superseded_folder, table.filter(stale))
                _write(path, table.filter(~stale))
        return moved

    def current(self, columns: Sequence[str], is_wanted: Callable[[Outcome], bool]) -> Iterator[list[Outcome]]:
        return self._wanted(self._files(), columns, is_wanted)

    def superseded(self, columns: Sequence[str], is_wanted: Callable[[Outcome], bool]) -> Iterator[list[Outcome]]:
        return self._wanted(_files_in(self.superseded_folder), columns, is_wanted)

    def _files(self) -> list[Path]:
        return _ours_first(current_outcome_files(self._run)) if self.layout is OUTCOMES else _files_in(self.folder)

    def _wanted(
        self, files: list[Path], columns: Sequence[str], is_wanted: Callable[[Outcome], bool]
    ) -> Iterator[list[Outcome]]:
        """The wanted rows in full, a file at a time, newest first. `is_wanted` sees only `columns`."""
        for path in sorted(files, key=lambda path: -path.stat().st_mtime_ns):
            if (wanted := self._matching(path, columns, is_wanted)).any():
                yield self._read(path).filter(wanted).to_pylist()

    def _matching(self, path: Path, columns: Sequence[str], matches: Callable[[Outcome], bool]) -> np.ndarray:
        return np.fromiter(map(matches, self._read(path, columns).to_pylist()), bool)

    def _empty(self, columns: Sequence[str] | None) -> pa.Table:
        return self._schema.empty_table().select(columns or self._schema.names)

    def _read_some(self, path: Path, columns: Sequence[str] | None, wanted: Mapping[str, Sequence[Any]]) -> pa.Table:
        """The rows that have a `wanted` value in each of those columns. A file with none is not read further."""
        if not wanted:
            return self._read(path, columns)
        keys = self._read(path, list(wanted))
        chosen = np.all([pc.is_in(keys[name], pa.array(own, keys[name].type)) for name, own in wanted.items()], axis=0)
        return self._read(path, columns).filter(chosen) if chosen.any() else self._empty(columns)

    def _read(self, path: Path, columns: Sequence[str] | None = None) -> pa.Table:
        with _naming_damage(path), pq.ParquetFile(path) as file:
            version = (file.schema_arrow.metadata or {}).get(VERSION_KEY)
            if version is None:
                raise UserError(f"{path} was not written by tf-train. Move it out of {path.parent}.")
            check_format(int(version), path)
            if file.schema_arrow.names == self._schema.names:
                return file.read(columns)
            if self.layout is not OUTCOMES or "correct" not in file.schema_arrow.names:
                raise UserError(f"{path} belongs in another of the run's folders. Move it out of {path.parent}.")
            return _with_columns(file, list(columns or SCHEMA.names))


def stored_weights(run: RunFolder) -> set[tuple[int, str]]:
    """The step and the weights behind every current result, of any kind."""
    pairs = (pair for layout in STORES for pair in OutcomeStore(run, layout).distinct(["step", "weights"]))
    return {(step, weights and without_format(weights)) for step, weights in pairs}


def without_format(weights: str) -> str:
    """Where a checkpoint's own template or tokenizer changed what it was asked, a `+` and a fingerprint follow."""
    return weights.partition("+")[0]


def _with_columns(file: pq.ParquetFile, wanted: list[str]) -> pa.Table:
    """Of a file of outcomes that lacks some."""
    stored = [stored_column(name, file.schema_arrow.names) for name in wanted]
    table, nulls = file.read(list(set(filter(None, stored)))), pa.nulls(file.metadata.num_rows)
    columns = [table[name] if name else nulls for name in stored]
    return pa.table(columns, pa.schema(map(SCHEMA.field, wanted), SCHEMA.metadata))


def _files_in(folder: Path) -> list[Path]:
    return _ours_first(parquet_files(folder))


def _ours_first(files: list[Path]) -> list[Path]:
    """Those under the names that we gave them, before any copies."""
    return sorted(files, key=lambda path: (not _OUR_NAME.fullmatch(path.name), path.name))


def _add_file(folder: Path, table: pa.Table) -> str:
    name = f"step_{table['step'][0].as_py()}-{uuid.uuid4().hex}.parquet"
    _write(folder / name, table)
    return name


def _write(path: Path, table: pa.Table) -> None:
    with atomic.replacing(path) as scratch:
        pq.write_table(table, scratch, compression="zstd")


@contextmanager
def _naming_damage(
    path: Path, way_out: str = "and `eval`, or the import repeated, will fill the gap"
) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error).rstrip('.')}. Move it away, {way_out}.") from None


def load_scores(run: RunFolder) -> pd.DataFrame:
    """Imported scores of whole tasks."""
    path = current_scores_file(run)
    with _naming_damage(path, "and import its source again"):
        return (pq.read_table(path, schema=SCORES) if path.exists() else SCORES.empty_table()).to_pandas()


_MOST_LISTED = 40


def load_selected(store: OutcomeStore, columns: Any, tasks: Any, steps: Any) -> pd.DataFrame:
    """What a user asks for by name. Each is one value, several, or None for all."""
    columns = _checked("column", columns, SCHEMA.names)
    if tasks is not None or steps is not None:
        present = store.distinct(["task", "step"])
        tasks = _checked("task", tasks, sorted({task for task, _ in present}))
        steps = _checked("step", steps, sorted({step for _, step in present}))
    if columns is None:
        return store.load(None, tasks, steps)
    return store.load(list(dict.fromkeys([*IDENTITY, *columns])), tasks, steps)[columns]


def _checked(kind: str, given: Any, known: Collection[Any]) -> list[Any] | None:
    if given is None:
        return None
    wanted = list(dict.fromkeys(given)) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in wanted:
        if each not in known:
            names = [str(name) for name in known]
            listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
            hint = "" if kind == "step" else did_you_mean(str(each), names)
            raise UserError(f"the outcomes have no {kind} {each!r}.{hint} They have: {listed or 'none'}.")
    return wanted
