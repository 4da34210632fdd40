"""What the cells of a results table mean. Each reader raises ValueError with what it expected."""

import math
import re
from contextlib import suppress
from typing import Any

_TRUE = {"true", "t", "yes", "y", "1", "correct", "right", "wahr", "vrai", "verdadero"}
_FALSE = {"false", "f", "no", "n", "0", "incorrect", "wrong", "falsch", "faux", "falso"}
_ABSENT = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
NO_ANSWER = ("None", "none", "null", "NULL", "NA", "N/A", "nan", "NaN", "[invalid]")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[,\s]\d{3})+")
_WHOLE = re.compile(r"(?:(?:global_)?step|checkpoint)?[-_ ]?(?<!^-)(\d{1,15})(?:[.,]0{1,2})?")


def text(cell: Any) -> str | None:
    return (str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()) or None


def identifier(cell: Any) -> str | None:
    """pandas writes 1 as 1.0 in a column that has a gap."""
    return re.sub(r"^(\d+)\.0$", r"\1", text(cell) or "") or None


def truth(cell: Any) -> float | None:
    if (word := re.sub(r"(?<=^[01])[.,]0+$", "", str(cell).strip().lower())) not in _TRUE | _FALSE | _ABSENT:
        raise ValueError("true or false, or 1 or 0, with a row for each sample")
    return None if word in _ABSENT else float(word in _TRUE)


def share(cell: Any) -> float | None:
    """Of a problem's samples that are right. For one sample, true or false."""
    with suppress(ValueError):
        return truth(cell)
    with suppress(ValueError):
        if (value := score(cell)) is None or value <= 1:
            return value
    raise ValueError("true or false, 1 or 0, or the share of right samples from 0 to 1")


def score(cell: Any) -> float | None:
    """From 0 to 100. With its sign, a percentage is read as a share."""
    word = str(cell).strip()
    with suppress(ValueError):
        if (value := number(word.removesuffix("%"))) is None:
            return None
        if 0 <= value <= 100:
            return value / 100 if word.endswith("%") else value
    raise ValueError("a share from 0 to 1, or a percentage")


def whole_number(cell: Any) -> int | None:
    if not (word := str(cell).strip().lower()):
        return None
    if word in ("base", "baseline"):
        return 0
    word = re.sub(r"\D", "", word) if _THOUSANDS.fullmatch(word) else word
    if not (match := _WHOLE.fullmatch(word)):
        raise ValueError("a whole number, 0 or more, with no point for thousands")
    return int(match[1])


def number(cell: Any) -> float | None:
    if (word := str(cell).strip().lower()) in _ABSENT:
        return None
    try:
        value = float(word.replace(",", ".") if word.count(",") == 1 else word)
    except ValueError:
        raise ValueError("a number") from None
    return None if math.isnan(value) else value
