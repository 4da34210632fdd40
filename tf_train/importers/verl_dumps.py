"""The STEP.jsonl files that VERL writes to trainer.validation_data_dir and trainer.rollout_data_dir.

VERL validates after a step's update, and draws the step's rollouts before it. So N.jsonl is of the weights of step N
in the one folder, and of step N - 1 in the other.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.config.stages import ImportConfig
from tf_train.data.table import Row, stream_rows
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.importers import cells
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.tool_files import files_in

LAYOUT = "VERL's STEP.jsonl files of validation and rollouts"

_VALIDATION, _ROLLOUTS = "validation", "rollouts"
_FIELDS = ("input", "output", "score", "step")
_OUR_COLUMNS = {"problem_id", "correct"}
# VERL fills a batch up with rows that are no rollouts, and an agent's session may have several outputs.
_PADDING = re.compile(r"pad[0-9a-f]{32}_\d+_\d+")
_OUTPUT_OF_SESSION = re.compile(r"([0-9a-f]{8}-[0-9a-f-]{27}_\d+)_\d+")


def _dump_files(source: Path) -> list[Path]:
    return [path for path in files_in(source, "*.jsonl") if path == source or path.stem.isdecimal()]


def recognises(path: Path) -> bool:
    return any(map(_is_dump, _dump_files(path)))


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
        rows = _read_dumps(list(steps), config.eval.metric)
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
    correct, rule = _verdicts(rows, config.source_threshold)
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
    per_problem = drawn.where(table["sample"] == 0).groupby([table["task"], table["step"]])
    usual = per_problem.transform(lambda counts: counts.mode().iloc[0])
    usual = usual.where(drawn % usual == 0, drawn).astype(int)
    twin = table["sample"] // usual
    names = table["problem_id"].where(twin == 0, table["problem_id"] + "#" + (twin + 1).astype(str))
    return table.assign(problem_id=names, sample=table["sample"] % usual)


def _batch_scores(table: pd.DataFrame, rule: str) -> pd.DataFrame:
    solved = table.groupby(["task", "step", "problem_id"])["correct"].mean().dropna()
    scores = solved.groupby(["task", "step"]).agg(accuracy="mean", problems="size").reset_index()
    return scores.assign(stderr=None, metric=rule, protocol=f"verl:{rule}")


def _is_dump(path: Path) -> bool:
    try:
        first = next(stream_rows(path, _FIELDS)).cells
    except UserError:
        return False
    return first.keys() >= set(_FIELDS) and not first.keys() >= _OUR_COLUMNS


def _read_dumps(paths: Sequence[Path], metric: str | None) -> pd.DataFrame:
    """`value` is what the column `field` holds: `metric`, or else `acc` where all rows have it, as in VERL's logs."""
    rows = pd.DataFrame(row for path in paths for row in _rows(path, metric and metric.lower()))
    files = rows[["step", "file"]].drop_duplicates()
    for step in files.loc[files["step"].duplicated(), "step"]:
        one, other, *_ = files.loc[files["step"] == step, "file"]
        if one.parent == other.parent:
            raise UserError(f"{one} and {other} both hold step {step}. Move one away.")
    field = metric or ("acc" if rows["acc"].notna().all() else "score")
    return rows.assign(field=field, value=rows["asked" if metric else field])


def _verdicts(rows: pd.DataFrame, threshold: float | None) -> tuple[pd.Series, str]:
    """Whether each row is right, and the rule in words."""
    values, field = rows["value"].astype(float), rows["field"].iloc[0]
    if threshold is None:
        distinct = sorted(values.dropna().unique())
        if not (set(distinct) <= {0, 1} or set(distinct) <= {-1, 1}):
            some = distinct if len(distinct) <= 6 else [*distinct[:3], *distinct[-3:]]
            where = rows.loc[(~values.isin([0, 1]) & values.notna()).idxmax(), "where"]
            raise UserError(
                f"{where}: '{field}' takes values such as {', '.join(f'{each:.4g}' for each in some)}, which do not "
                "say right or wrong. Give the lowest that is right, as source_threshold=1, or name a field of the "
                "reward function's that is 0 or 1, as eval.metric=FIELD."
            )
        threshold = 1
    # VERL sums rewards in float32, where 0.9 is a little less.
    right = values.astype("float32") >= pd.Series([threshold], dtype="float32").iloc[0]
    return right.astype(float).where(values.notna()), f"{field} >= {threshold:g}"


def _rows(path: Path, metric: str | None) -> Iterator[dict[str, Any]]:
    sessions: dict[object, dict[str, Any]] = {}
    for number, row in enumerate(stream_rows(path, _FIELDS)):
        for name in (*_FIELDS, *filter(None, [metric])):
            if name not in row.cells:
                raise UserError(f"{row.where} has no field '{name}'. Its fields are: {', '.join(row.cells)}.")
        uid = str(row.cells.get("uid"))
        if _PADDING.fullmatch(uid):
            continue
        new = _outcome(row, metric) | {"file": path}
        session = _OUTPUT_OF_SESSION.fullmatch(uid)
        first = sessions.setdefault(key := session[1] if session else number, new)
        # They are in order. The first has the problem, and the last is the one that was scored.
        sessions[key] = new | {name: first[name] for name in ("problem_id", "question")}
    yield from sessions.values()


def _outcome(row: Row, metric: str | None) -> dict[str, Any]:
    """A uid is drawn anew at each step, so the prompt and its answer identify the problem."""
    own = row.cells
    truth, answer = own.get("gts"), own.get("pred")
    try:
        step = cells.whole_number(own["step"])
        numbers = {"score": _number(own["score"]), "asked": _number(own[metric]) if metric else None}
        numbers["acc"] = _number(own.get("acc"))
    except ValueError as expected:
        raise UserError(f"{row.where}: its step and its scores must each be {expected}.") from None
    if step is None or not isinstance(own["input"], str):
        raise UserError(f"{row.where}: 'step' or 'input' is empty.")
    reference = cells.text(truth) if isinstance(truth, str | int | float) else None
    return numbers | {
        "where": row.where,
        "step": step,
        "problem_id": fingerprint(own["input"], reference or json.dumps(truth, sort_keys=True, default=str)),
        "question": own["input"],
        "reference": reference,
        "response": None if own["output"] is None else str(own["output"]),
        "answer": None if answer in (None, "[INVALID]") else cells.text(answer),
        "data_source": own.get("data_source"),
        "marked_as_validation": "reward" in own and "request_id" not in own,
    }


def _number(value: Any) -> float | None:
    """One of VERL's writers turns NumPy's truth values into text."""
    return cells.truth(value) if str(value).lower() in ("true", "false") else cells.number(value)
