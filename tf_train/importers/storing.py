"""Put what was found into a run, whole or not at all, and say what it replaced."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from tf_train import atomic
from tf_train.errors import UserError
from tf_train.grading.grader import canonical
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.merging import OutcomeChange, ScoreChange, plan_import
from tf_train.results.compact import failure_causes
from tf_train.results.schema import IMPORTED, SCHEMA, SCORES
from tf_train.results.staging import move_into_place, staged
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import ImportState
from tf_train.terminal import number_of

_ROWS_A_FILE = 200_000
_CHARACTERS_A_FILE = 128 << 20  # readers take a file at once, and an Arrow string array ends at 2 GiB


@dataclass(frozen=True)
class ImportSummary:
    already_there: int  # outcomes
    losses: list[str]  # what gave way, in sentences


def check_importable(run: RunFolder) -> None:
    state = run.state
    if state.training.trained or state.evaluation.evaluated or state.base:
        raise UserError(f"{run.path} holds a run of tf-train's own, and a run is one lineage. Choose another out=.")


def preview_import(imported: ImportedResults, source: str, run: RunFolder) -> ImportSummary:
    return _summary(*plan_import(imported, source, run))


def store_imported(imported: ImportedResults, source: str, run: RunFolder) -> ImportSummary:
    with run.working("eval"):
        if run.state.imported is None:
            run.save_import(ImportState())  # so that the folder is a run before it has outcomes
        earlier = _finish(run)
        outcomes, scores = plan_import(imported, source, run)
        state = replace(
            earlier,
            contents=earlier.contents | {source: outcomes.digests},
            notes=earlier.notes | {source: imported.notes},
            groups=earlier.groups | imported.groups,
        )
        if state != earlier or outcomes.new.any() or outcomes.leaving.any() or not scores.is_empty:
            OutcomeStore(run).prepare_to_write()
            try:
                files, retiring = _stage(imported.outcomes, source, outcomes, scores, run)
                run.save_import(replace(state, files=files, retiring=retiring))
            finally:
                _finish(run)
    return _summary(outcomes, scores)


def _finish(run: RunFolder) -> ImportState:
    move_into_place(run)
    state = run.state.imported or ImportState()
    if state.retiring is not None:
        run.save_import(state := replace(state, retiring=None))
    return state


def _stage(
    table: pd.DataFrame, source: str, outcomes: OutcomeChange, scores: ScoreChange, run: RunFolder
) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the files that each source will have, and those that are to go."""
    stage, store, stored = OutcomeStore(staged(run)), OutcomeStore(run), outcomes.stored
    files: dict[str, list[str]] = {}
    retiring, leaving = [], outcomes.leaving.to_numpy()
    for name, rows in stored.groupby("file", observed=True).indices.items():
        remains: str | None = str(name)
        if leaving[rows].any():
            retiring.append(str(name))
            remains = store.split_into(stage, str(name), leaving[rows])
        if remains and pd.notna(owner := stored["source"].iloc[rows[0]]):
            files.setdefault(owner, []).append(remains)
    if outcomes.new.any():
        if "answer" in table:
            known = stored.loc[~leaving & stored["task"].isin(set(table["task"])), "answer"]
            answers = _voting_answers(table["answer"], known)
            table = table.assign(written_answer=table["answer"], answer=answers, failure=failure_causes(table))
        for rows in _in_files(table, outcomes.new):
            files.setdefault(source, []).append(stage.append_table(_in_full(table.iloc[rows])))
    if not scores.is_empty:
        with atomic.replacing(staged(run).scores) as scratch:
            scores.scores.to_parquet(scratch, index=False, schema=SCORES)
    return files, retiring


def _summary(outcomes: OutcomeChange, scores: ScoreChange) -> ImportSummary:
    stored, losses = outcomes.stored, []
    for source, rows in stored[stored["replaced"]].groupby(stored["source"].fillna("an earlier import")):
        first = rows.iloc[0]
        losses.append(
            f"{number_of(len(rows), 'outcome')} from {source} replaced, {rows['with_another_grade'].sum():,} with "
            f"another grade (first: problem {first['problem_id']} of {first['task']}, step {first['step']}, sample "
            f"{first['sample']}). The old ones go to superseded/."
        )
    if dropped := int(stored["dropped"].sum()):
        losses.append(f"{number_of(dropped, 'outcome')} removed, which this source no longer has, to superseded/.")
    for source, rows in scores.replaced.groupby("source"):
        first = rows.iloc[0]
        losses.append(
            f"{number_of(len(rows), 'score')} of whole tasks from {source} replaced (first: {first['task']} at step "
            f"{first['step']}, which was {first['accuracy']:.1%})."
        )
    if scores.dropped:
        losses.append(f"{number_of(scores.dropped, 'score')} of whole tasks removed, which this source no longer has.")
    return ImportSummary(int((~outcomes.new).sum()), losses)


def _in_files(table: pd.DataFrame, new: np.ndarray) -> Iterator[np.ndarray]:
    """The places of the new rows, a file's worth at a time. A file holds one step."""
    sizes = np.full(len(table), _CHARACTERS_A_FILE // _ROWS_A_FILE)
    for name in {"response", "question", "answer", "reference"}.intersection(table):
        sizes += _lengths(table[name])
    for places in table.groupby("step").indices.values():
        if len(rows := places[new[places]]):
            numbers = np.cumsum(sizes[rows]) // _CHARACTERS_A_FILE
            yield from np.split(rows, np.flatnonzero(np.diff(numbers)) + 1)


def _lengths(texts: pd.Series) -> np.ndarray:
    if isinstance(texts.dtype, pd.CategoricalDtype):
        return np.append(_lengths(texts.cat.categories.to_series()), 0)[texts.cat.codes]
    return np.fromiter((len(each) if isinstance(each, str) else 0 for each in texts), np.int64, len(texts))


def _voting_answers(written: pd.Series, stored: pd.Series) -> pd.Series:
    """Each answer as the first equivalent one was spelt, in this import or before, so that they vote together."""
    answers = written.astype("category")
    first = {canonical(each): each for each in stored.dropna().unique()}
    spelling = {
        each: first.setdefault(canonical(each), each)
        for each in sorted(answers.cat.categories, key=lambda a: (len(a), a))
    }
    codes, spellings = pd.factorize(pd.Series([spelling[each] for each in answers.cat.categories], dtype=object))
    return pd.Series(pd.Categorical.from_codes(np.append(codes, -1)[answers.cat.codes], spellings), written.index)


def _in_full(rows: pd.DataFrame) -> pa.Table:
    base = rows["step"].iloc[0] == 0
    defaults = {"protocol": IMPORTED, "grader": IMPORTED, "phase": "base" if base else "train"}
    columns = {
        name: rows[name].astype(object).fillna(value) if name in rows else value for name, value in defaults.items()
    }
    columns["kind"] = "base" if base else "trained"
    if "reward" in rows and "reward_source" not in rows:
        columns["reward_source"] = rows["reward"].notna().map({True: IMPORTED, False: None})
    rows = rows.assign(**columns)
    return pa.table([_column(rows, field) for field in SCHEMA], SCHEMA)


def _column(rows: pd.DataFrame, field: pa.Field) -> pa.Array:
    if field.name not in rows or rows[field.name].isna().all():
        return pa.nulls(len(rows), field.type)
    values = rows[field.name]
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.cat.remove_unused_categories()
    return pa.array(values, from_pandas=True).cast(field.type)
