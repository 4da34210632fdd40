"""The STEP.jsonl files that VERL writes to trainer.validation_data_dir and trainer.rollout_data_dir.

VERL validates after a step's update, and draws the step's rollouts before it. So N.jsonl is of the weights of step N
in the one folder, and of step N - 1 in the other.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.json_files import files_in
from tf_train.importers.verl_rows import is_dump, read_dumps, verdicts

LAYOUT = "VERL's STEP.jsonl files of validation and rollouts"

_VALIDATION, _ROLLOUTS = "validation", "rollouts"


def _dump_files(source: Path) -> list[Path]:
    return [path for path in files_in(source, "*.jsonl") if path == source or path.stem.isdecimal()]


def recognises(path: Path) -> bool:
    return any(map(is_dump, _dump_files(path)))


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    folders: dict[Path, dict[Path, int | None]] = {}
    for source, step in sources.items():
        files = _dump_files(source)
        if step is not None and len(files) > 1:
            raise UserError(f"source={source} has VERL's files of {len(files)} steps. Name it without a step.")
        for path in files:  # files that are given a step each are one series, wherever they lie
            folders.setdefault(path.parent if step is None else Path(), {})[path] = step
    kinds: dict[str, Path] = {}
    parts = []
    for folder, steps in folders.items():
        rows = read_dumps(list(steps), config.eval.metric)
        kind = _kind(rows)
        if kinds.setdefault(kind, folder) != folder:
            raise UserError(
                f"{kinds[kind]} and {folder} both hold VERL's {kind}, as of two runs. Import each into its own out=."
            )
        parts.append(_imported(rows, kind, folder, steps, config))
    return ImportedResults(
        pd.concat([part.outcomes for part in parts], ignore_index=True),
        pd.concat([part.scores for part in parts], ignore_index=True),
        [note for part in parts for note in part.notes],
    )


def _kind(rows: pd.DataFrame) -> str:
    """Validation adds a `reward` to each row. So may a reward function, but validation repeats its prompts."""
    if (rows["step"] == 0).any():
        return _VALIDATION
    repeats_prompts = all(len(steps) == 1 for steps in _epochs(rows))
    return _VALIDATION if rows["marked_as_validation"].all() and repeats_prompts else _ROLLOUTS


def _imported(
    rows: pd.DataFrame, kind: str, folder: Path, given: Mapping[Path, int | None], config: ImportConfig
) -> ImportedResults:
    correct, rule = verdicts(rows, config.source_threshold)
    own_steps = rows["step"] - 1 if kind == _ROLLOUTS else rows["step"]
    step = rows["file"].map(given).astype(float).fillna(own_steps).astype(int)
    prefix = f"{_ROLLOUTS}/" if kind == _ROLLOUTS else ""
    task = (prefix + rows["data_source"].astype("str")).fillna(kind)
    table = rows[["problem_id", "question", "reference", "response"]].assign(
        task=task, step=step, correct=correct, protocol=f"verl:{rule}"
    )
    if rows["answer"].notna().any():
        table["answer"] = rows["answer"]
    notes = [f"{folder} is read as VERL's {kind}, with a response right where {rule}."]
    if None not in given.values() and rows["step"].nunique() > len(given):
        raise UserError(f"{min(given)} holds several steps. Name it without a step.")
    if kind == _ROLLOUTS and None in given.values():
        notes.append("rollouts are drawn before a step's update, so N.jsonl counts for step N - 1.")
    if kind == _VALIDATION and (task == kind).any():
        notes.append("these files do not name each prompt's data set, so all of data.val_files are one task here.")
    epochs = list(_epochs(table)) if kind == _ROLLOUTS else []
    if all(len(steps) == 1 for steps in epochs):
        return ImportedResults(_numbered(table), notes=notes)
    notes.append(
        "each step's rollouts are on other prompts, so their curve also moves with the batch. Problems are compared "
        f"between passes over the data, in the task that ends in _by_epoch. These files hold {len(epochs)}, and each "
        "stands at its last step."
    )
    last_step = {step: steps[-1] for steps in epochs for step in steps}
    by_epoch = table.assign(task=table["task"] + "_by_epoch", step=table["step"].map(last_step))
    return ImportedResults(_with_samples(by_epoch), _batch_scores(_numbered(table), rule), notes)


def _epochs(table: pd.DataFrame) -> Iterator[list[int]]:
    """Runs of steps. A new pass over the data begins where most of a step's prompts were seen in the last."""
    steps: list[int] = []
    seen: set[str] = set()
    for step, prompts in table.groupby("step")["problem_id"].agg(set).items():
        if 2 * len(prompts & seen) > len(prompts):
            yield steps
            steps, seen = [], set()
        steps.append(step)
        seen |= prompts
    yield steps


def _with_samples(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(sample=table.groupby(["task", "step", "problem_id"]).cumcount())


def _numbered(table: pd.DataFrame) -> pd.DataFrame:
    """A prompt that the data holds twice, as with two images, is two problems, since VERL counts it twice."""
    table = _with_samples(table)
    drawn = table.groupby(["task", "step", "problem_id"])["sample"].transform("size")
    usual = drawn.where(table["sample"] == 0).groupby([table["task"], table["step"]]).transform(_most_common)
    usual = usual.where(drawn % usual == 0, drawn).astype(int)
    twin = table["sample"] // usual
    names = table["problem_id"].where(twin == 0, table["problem_id"] + "#" + (twin + 1).astype(str))
    return table.assign(problem_id=names, sample=table["sample"] % usual)


def _most_common(counts: pd.Series) -> float:
    return counts.mode().iloc[0]


def _batch_scores(table: pd.DataFrame, rule: str) -> pd.DataFrame:
    solved = table.groupby(["task", "step", "problem_id"])["correct"].mean().dropna()
    scores = solved.groupby(["task", "step"]).agg(accuracy="mean", problems="size").reset_index()
    return scores.assign(stderr=None, metric=rule, protocol=f"verl:{rule}")
