"""A plain table, with a row for each outcome or for each problem with its share of right samples.

Or one of the scores of whole tasks, with a row for each step and task, or a column for each task.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers import cells, shares
from tf_train.importers.answers import with_references_apart
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.table_file import TableFile, column_names, one_case
from tf_train.results.schema import IDENTITY, IMPORTED

LAYOUT = "a table with step, problem_id and correct, or with step, task and accuracy"

_OUTCOME_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("step", "sample"), cells.whole_number),
    **dict.fromkeys(("task", "phase", "answer", "reference", "protocol"), cells.text),
    "problem_id": cells.identifier,
    **dict.fromkeys(("response", "question"), str),
    "correct": cells.share,
    "cut_off": cells.truth,
    "reward": cells.number,
}
_OUTCOME_NAMES = {ours: (ours,) for ours in _OUTCOME_READERS} | {
    "problem_id": ("problem_id", "problem id", "doc_id", "unique_id", "id"),
    "question": ("question", "problem"),
    "samples": ("samples", "n_samples", "num_samples"),
}
_SCORE_READERS = {"step": cells.whole_number, "problems": cells.whole_number, "stderr": cells.score}
_SCORE_NAMES = {
    # Beside the trainer's own step, W&B's only counts the calls that logged something.
    "step": ("global_step", "train/global_step", "step", "_step"),
    "accuracy": ("accuracy", "acc"),
} | {ours: (ours,) for ours in ("task", "problems", "stderr", "metric", "protocol", "phase")}
COLUMNS = list(_OUTCOME_NAMES | _SCORE_NAMES)
_OF_ONE_RESPONSE = ("sample", "response", "reward", "cut_off")
_OF_A_STEP = ("step", "phase")
_MOST_SAMPLES = 4096
_LARGEST_STDERR = 0.5  # of a share


def recognises(path: Path) -> bool:
    return path.is_file() and not path.name.startswith("samples_")  # lm-eval's, which mean nothing on their own


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    files = [_read_file(path, config.source_columns, step) for path, step in sources.items()]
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


def _read_file(path: Path, columns: Mapping[str, Any], step: int | None) -> ImportedResults:
    """`columns` gives the file's names for ours. With a `step`, the file needs no such column."""
    if "accuracy" in columns:
        return _scores(path, columns, step)
    named = {ours: name for ours, name in columns.items() if ours in _OUTCOME_NAMES}
    file = TableFile(path, column_names(_OUTCOME_NAMES, named), _SCORE_NAMES["accuracy"] + _SCORE_NAMES["step"])
    if not file.columns.keys() & {"problem_id", "correct"} and file.present.keys() & _SCORE_NAMES["accuracy"]:
        return _scores(path, columns, step)
    file.require([*named, *(["step"] if step is None else []), "problem_id", "correct"])
    return _outcomes(file, step)


def _outcomes(file: TableFile, step: int | None) -> ImportedResults:
    path, notes = file.path, list[str]()
    read = {name: file.read(name, reader) for name, reader in _OUTCOME_READERS.items() if name in file.columns}
    table = pd.DataFrame(read, copy=False)
    table = table[table.notna().any(axis=1)] if table["correct"].isna().any() else table
    for name in ("step", "problem_id", "task", "sample"):
        if name in table and (name in ("step", "problem_id") or table[name].notna().any()):
            file.refuse(table[name].isna(), f"'{name}' is empty.")
    table = table.dropna(axis=1, how="all")
    if "correct" not in table:
        raise UserError(f"{path} has no outcomes: 'correct' is empty in every row.")
    numbered, is_share = "sample" in table, table["correct"].between(0, 1, inclusive="neither")
    for name in (name for name in _OF_ONE_RESPONSE if name in table and is_share.any()):
        file.refuse(
            is_share,
            f"'correct' is '{table['correct'][is_share].iloc[0]:g}', but a row with a '{name}' is one response, which "
            "is right or wrong. If it is a share of samples, remove that column.",
        )
    table["task"] = one_case(table["task"]) if "task" in table else pd.Series(path.stem, table.index, "category")
    table["step"] = table["step"].astype(np.int64) if step is None else step
    table["sample"] = table["sample"].astype(np.int64) if numbered else 0
    if "phase" in table:
        table["phase"] = file.phases(table)
    if "answer" in table:  # as other tools write that there is none
        table["answer"] = table["answer"].mask(table["answer"].isin(cells.NO_ANSWER) & (table["correct"] == 0))
    if missing := int(table["correct"].isna().sum()):
        notes.append(f"{missing:,} rows of {path.name} have no 'correct'. They are missing, and not counted as wrong.")
    way_out = "" if numbered else " If they are samples, add a 'sample' column."
    if (repeats := file.repeated_rows(table, IDENTITY, "problem {problem_id} at step {step}", way_out)).any():
        first = file.place(repeats.idxmax())
        notes.append(f"{repeats.sum():,} rows repeat others, and count once (first: {path}, {first}).")
        table = table[~repeats]
    if is_share.any():
        if "answer" in table:
            notes.append("a row with a share of samples has no one answer, so 'answer' is not used.")
            table = table.drop(columns="answer")
        samples = _stated_samples(table, file) if "samples" in file.columns else _inferred_samples(table, file, notes)
        table = shares.one_row_a_sample(table, samples)
    return ImportedResults(table, notes=notes)


def _stated_samples(table: pd.DataFrame, file: TableFile) -> pd.Series:
    correct = table["correct"]
    samples = pd.Series(file.read("samples", cells.whole_number))[table.index].mask(correct.isna(), 1)
    usable = samples.between(1, _MOST_SAMPLES) & shares.fits(correct, samples, shares.rounding(correct))
    for row in table.index[~usable]:
        raise file.error(
            row,
            f"'correct' is {correct[row]:g}, which is no share of {samples[row]:g} samples. "
            f"'samples' must be the number drawn, from 1 to {_MOST_SAMPLES:,}.",
        )
    return samples.astype(int)


def _inferred_samples(table: pd.DataFrame, file: TableFile, notes: list[str]) -> pd.Series:
    counts = {}
    for task, own in table.groupby("task", observed=True)["correct"]:
        if (count := shares.fewest_samples(own)) is None:
            raise file.error(
                own.between(0, 1, inclusive="neither").idxmax(),
                f"'correct' is no share of one number of samples up to {shares.MOST_INFERRED}. Add a column 'samples' "
                "with the number drawn. Partial credit is not read.",
            )
        counts[task] = count
    task, most = max(counts.items(), key=lambda each: each[1])
    notes.append(
        f"'correct' is read as the share of right samples, and their number as the fewest that fits: {most} for "
        f"{task}. Pass@k and the noise floor depend on it, so if more were drawn, add a column 'samples'."
    )
    return table["task"].astype(object).map(counts)


def _scores(path: Path, columns: Mapping[str, Any], step: int | None) -> ImportedResults:
    tasks = columns["accuracy"] if isinstance(columns.get("accuracy"), list) else []
    usual = {ours: _SCORE_NAMES[ours] for ours in _OF_A_STEP} if tasks else _SCORE_NAMES
    named = {f"accuracy {task}": task for task in tasks} | {ours: columns[ours] for ours in usual if ours in columns}
    file = TableFile(path, column_names(usual, named))
    file.require([*named, *(["step"] if step is None else []), *([] if tasks else ["accuracy"])])
    table = pd.DataFrame({name: file.read(name, _score_reader(name)) for name in file.columns})
    table = table.assign(step=step) if step is not None else table
    if tasks:
        table = pd.concat(
            table.filter(_OF_A_STEP).assign(task=str(task), accuracy=table[f"accuracy {task}"]) for task in tasks
        )
    table["task"] = one_case(table["task"].astype("category")).astype(object) if "task" in table else path.stem
    notes = []
    if empty := int(table["accuracy"].isna().sum()):
        notes.append(f"{empty:,} scores in {path.name} are empty. They are missing, and not counted as 0.")
    table = table.dropna(subset="accuracy").reindex(columns=list(_SCORE_NAMES))
    for name in ("step", "task"):
        file.refuse(table[name].isna(), f"'{name}' is empty.")
    table = table.astype({"step": int})
    if table["phase"].notna().any():
        rows = table[~table.index.duplicated()].astype({"phase": "category"})
        table["phase"] = file.phases(rows).reindex(table.index)
    table = _as_shares(table, file, notes)
    way_out = " If they are of two runs, import each into its own out=."
    table = table[~file.repeated_rows(table, ["task", "step"], "{task} at step {step}", way_out).to_numpy()]
    too_large = table["stderr"] > _LARGEST_STDERR
    file.refuse(too_large, "'stderr' is too large for a share. Write it as 'accuracy' is written.")
    table = table.astype({"metric": object, "protocol": object, "phase": object})
    return ImportedResults(scores=table.fillna({"protocol": IMPORTED}).reset_index(drop=True), notes=notes)


def _score_reader(name: str) -> Any:
    return cells.score if name.startswith("accuracy") else _SCORE_READERS.get(name, cells.text)


def _as_shares(table: pd.DataFrame, file: TableFile, notes: list[str]) -> pd.DataFrame:
    """Scores above 1 are percentages without their sign."""
    if not (above_one := table["accuracy"] > 1).any():
        return table
    written = (values for name, (_, values) in file.columns.items() if _score_reader(name) is cells.score)
    if any("%" in str(cell) for values in written for cell in values):
        file.refuse(above_one, "this score has no % sign, and other cells do. Give it to all or none.")
    if ((best := table.groupby("task")["accuracy"].max()) <= 1).any():
        file.refuse(
            above_one,
            f"{best.idxmax()} has scores above 1, as if in percent, and {best.idxmin()} has none. "
            "Write them all as shares from 0 to 1, or each with its % sign.",
        )
    notes.append(f"the scores in {file.path.name} go above 1, so they are read as percentages.")
    return table.assign(accuracy=table["accuracy"] / 100, stderr=table["stderr"] / 100)
