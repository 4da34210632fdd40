"""The rows of VERL's dumps: which problem each is of, and whether it is right."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.data.table import Row, stream_rows
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.importers import cells

_FIELDS = ("input", "output", "score", "step")
_OUR_COLUMNS = {"problem_id", "correct"}
# VERL fills a batch up with rows that are no rollouts, and an agent's session may have several outputs.
_PADDING = re.compile(r"pad[0-9a-f]{32}_\d+_\d+")
_OUTPUT_OF_SESSION = re.compile(r"([0-9a-f]{8}-[0-9a-f-]{27}_\d+)_\d+")


def is_dump(path: Path) -> bool:
    try:
        first = next(stream_rows(path, _FIELDS)).cells
    except UserError:
        return False
    return first.keys() >= set(_FIELDS) and not first.keys() >= _OUR_COLUMNS


def read_dumps(paths: Sequence[Path], metric: str | None) -> pd.DataFrame:
    """`value` is what the column `field` holds: `metric`, or else `acc` where all rows have it, as in VERL's logs."""
    rows = pd.DataFrame(row for path in paths for row in _rows(path, metric and metric.lower()))
    files = rows[["step", "file"]].drop_duplicates()
    for step in files.loc[files["step"].duplicated(), "step"]:
        one, other, *_ = files.loc[files["step"] == step, "file"]
        if one.parent == other.parent:
            raise UserError(f"{one} and {other} both hold step {step}. Move one away.")
    if metric:
        return rows.assign(field=metric, value=rows["asked"])
    field = "acc" if rows["acc"].notna().all() else "score"
    return rows.assign(field=field, value=rows[field])


def verdicts(rows: pd.DataFrame, threshold: float | None) -> tuple[pd.Series, str]:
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
