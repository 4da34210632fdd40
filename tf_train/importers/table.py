"""A plain table with a row for each outcome, or for each problem with its share of right samples."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers import cells, score_table, shares
from tf_train.importers.answers import with_references_apart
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
from tf_train.results.schema import IDENTITY

LAYOUT = "a table with step, problem_id and correct, or with step, task and accuracy"

READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("step", "sample"), cells.whole_number),
    **dict.fromkeys(("task", "phase", "answer", "reference", "protocol"), cells.text),
    "problem_id": cells.identifier,
    **dict.fromkeys(("response", "question"), cells.verbatim),
    "correct": cells.share,
    "cut_off": cells.truth,
    "reward": cells.number,
}
_NAMES = {ours: (ours,) for ours in READERS} | {
    "problem_id": ("problem_id", "problem id", "doc_id", "unique_id", "id"),
    "question": ("question", "problem"),
    "samples": ("samples", "n_samples", "num_samples"),
}
COLUMNS = list(_NAMES | score_table.NAMES)
_OF_ONE_RESPONSE = ("sample", "response", "reward", "cut_off")
_MOST_SAMPLES = 4096


def recognises(path: Path) -> bool:
    return path.is_file() and not path.name.startswith("samples_")  # lm-eval's, which mean nothing on their own


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    files = [read_results(path, config.source_columns, step) for path, step in sources.items()]
    whole = files[0] if len(files) == 1 else _together(files, sources)
    whole.outcomes = with_references_apart(whole.outcomes, whole.notes)
    return whole


def _together(files: list[ImportedResults], sources: Mapping[Path, int | None]) -> ImportedResults:
    outcomes = _joined([each.outcomes for each in files], sources)
    if len(outcomes) and (twice := outcomes.duplicated(IDENTITY)).any():
        row = outcomes.loc[twice.idxmax()]
        raise UserError(f"two of the files have problem {row['problem_id']} of {row['task']} at step {row['step']}.")
    scores = _joined([each.scores for each in files], sources).drop_duplicates()
    if len(scores) and (twice := scores.duplicated(["task", "step"])).any():
        row = scores.loc[twice.idxmax()]
        raise UserError(f"two of the files have a score of {row['task']} at step {row['step']}, and they disagree.")
    return ImportedResults(outcomes, scores, [note for each in files for note in each.notes])


def _joined(tables: list[pd.DataFrame], sources: Mapping[Path, int | None]) -> pd.DataFrame:
    table = pd.concat([each for each in tables if len(each)] or [pd.DataFrame()], ignore_index=True)
    # A file for each step holds one task, though each would be named after its own file.
    if len(table) and None not in sources.values() and set(table["task"]) <= {path.stem for path in sources}:
        return table.assign(task=next(iter(sources)).stem)
    return table


def read_results(path: Path, columns: Mapping[str, Any], step: int | None) -> ImportedResults:
    """`columns` gives the file's names for ours. With a `step`, the file needs no such column."""
    if "accuracy" in columns:
        return score_table.read_scores(path, columns, step)
    named = {ours: name for ours, name in columns.items() if ours in _NAMES}
    names, score_names = column_names(_NAMES, named), score_table.NAMES["accuracy"]
    raw, present, where = read_columns(path, names, (*score_names, *score_table.NAMES["step"]))
    if not raw.keys() & {"problem_id", "correct"} and set(score_names) & set(present):
        return score_table.read_scores(path, columns, step)
    for ours in (*named, *(["step"] if step is None else []), "problem_id", "correct"):
        if ours not in raw:
            raise missing_column(path, ours, names[ours], present)
    samples = raw.pop("samples", None)
    table = pd.DataFrame({name: read_cells(name, READERS[name], own, where) for name, own in raw.items()}, copy=False)
    table = table[table.notna().any(axis=1)] if table["correct"].isna().any() else table
    notes: list[str] = []
    for name in {"step", "problem_id", "task", "sample"}.intersection(table):
        if (empty := table[name].isna()).any() and (name in ("step", "problem_id") or not empty.all()):
            raise UserError(f"{where(empty.idxmax())}: '{name}' is empty.")
    table = table.dropna(axis=1, how="all")
    if "correct" not in table:
        raise UserError(f"{path} has no outcomes: 'correct' is empty in every row.")
    numbered, is_share = "sample" in table, table["correct"].between(0, 1, inclusive="neither")
    for name in (name for name in _OF_ONE_RESPONSE if name in table and is_share.any()):
        raise UserError(
            f"{where(first := is_share.idxmax())}: 'correct' is '{table['correct'][first]:g}', but a row with a "
            f"'{name}' is one response, which is right or wrong. If it is a share of samples, remove that column."
        )
    table["task"] = one_case(table["task"]) if "task" in table else pd.Series(path.stem, table.index, "category")
    table["step"] = table["step"].astype(np.int64) if step is None else step
    table["sample"] = table["sample"].astype(np.int64) if numbered else 0
    if "phase" in table:
        table["phase"] = phase_of_each_row(table, where)
    if "answer" in table:  # as other tools write that there is none
        table["answer"] = table["answer"].mask(table["answer"].isin(cells.NO_ANSWER) & (table["correct"] == 0))
    if missing := int(table["correct"].isna().sum()):
        notes.append(f"{missing:,} rows of {path.name} have no 'correct'. They are missing, and not counted as wrong.")
    table = _without_duplicates(table, where, numbered, notes)
    if is_share.any():
        stated = pd.Series(read_cells("samples", cells.whole_number, samples, where)) if samples else None
        table = _from_shares(table, stated, where, notes)
    return ImportedResults(table, notes=notes)


def _from_shares(table: pd.DataFrame, stated: pd.Series | None, where: Where, notes: list[str]) -> pd.DataFrame:
    if "answer" in table:
        notes.append("a row with a share of samples has no one answer, so 'answer' is not used.")
        table = table.drop(columns="answer")
    if stated is None:
        return shares.one_row_a_sample(table, _inferred_samples(table, where, notes))
    samples = stated[table.index].mask(table["correct"].isna(), 1)
    usable = samples.between(1, _MOST_SAMPLES) & shares.fits(
        table["correct"], samples, shares.rounding(table["correct"])
    )
    for row in table.index[~usable]:
        raise UserError(
            f"{where(row)}: 'correct' is {table['correct'][row]:g}, which is no share of {samples[row]:g} samples. "
            f"'samples' must be the number drawn, from 1 to {_MOST_SAMPLES:,}."
        )
    return shares.one_row_a_sample(table, samples.astype(int))


def _inferred_samples(table: pd.DataFrame, where: Where, notes: list[str]) -> pd.Series:
    counts = {}
    for task, own in table.groupby("task", observed=True)["correct"]:
        if (count := shares.fewest_samples(own)) is None:
            raise UserError(
                f"{where(own.between(0, 1, inclusive='neither').idxmax())}: 'correct' is no share of one number of "
                f"samples up to {shares.MOST_INFERRED}. Add a column 'samples' with the number drawn. Partial credit "
                "is not read."
            )
        counts[task] = count
    task, most = max(counts.items(), key=lambda each: each[1])
    notes.append(
        f"'correct' is read as the share of right samples, and their number as the fewest that fits: {most} for "
        f"{task}. Pass@k and the noise floor depend on it, so if more were drawn, add a column 'samples'."
    )
    return table["task"].astype(object).map(counts)


def _without_duplicates(table: pd.DataFrame, where: Where, numbered: bool, notes: list[str]) -> pd.DataFrame:
    twins = table[table.duplicated(IDENTITY, keep=False)]
    if (clash := (distinct := twins.drop_duplicates()).duplicated(IDENTITY)).any():
        row = distinct.loc[clash.idxmax()]
        first = (distinct[IDENTITY] == row[IDENTITY]).all(axis=1).idxmax()
        raise UserError(
            f"{where(clash.idxmax())}: problem {row['problem_id']} at step {row['step']} disagrees with "
            f"{where(first).rpartition(', ')[2]}." + " If they are samples, add a 'sample' column." * (not numbered)
        )
    if len(repeats := twins.index.difference(distinct.index)):
        notes.append(f"{len(repeats):,} rows repeat others, and count once (first: {where(repeats[0])}).")
    return table.drop(repeats) if len(repeats) else table
