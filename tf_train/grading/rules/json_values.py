"""Answers that are JSON. Spacing, the order of keys and a number's spelling do not count, and all else does."""

import json
import re
from collections.abc import Iterator
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from tf_train.grading.rules.extraction import fenced, marked_answer, unwrapped

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)
_OPENING = re.compile(r'\{\s*["}]|\[\s*[-\d"\[\]{tfn]')
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_MOST_ATTEMPTS = 2000  # each that fails costs a pass over the text


def json_form(text: str) -> str | None:
    """One spelling for each value. None if the text is not JSON."""
    try:
        return _spelt(_DECODER.decode(fenced(text) or text))
    except (ValueError, RecursionError, ArithmeticError):
        return None


def stated_json(response: str, opening: str = "{[") -> str | None:
    """The whole response, its last code block, its box, or else its last value that starts with one of `opening`."""
    boxed = marked_answer(response) or ""
    # LaTeX escapes braces, and a box's own may serve as the object's.
    in_box = [boxed, unwrapped(boxed, quotes=False), f"{{{boxed}}}"] if boxed else []
    for text in (fenced(response), response, *in_box):
        if text and json_form(text) is not None:
            return (fenced(text) or text).strip()
    values = [] if boxed else list(_values(response))
    return next((each for each in reversed(values) if each[0] in opening), None)


def _values(text: str) -> Iterator[str]:
    start = 0
    for _ in range(_MOST_ATTEMPTS):
        if not (opening := _OPENING.search(text, start)):
            return
        try:
            start = _DECODER.raw_decode(text, opening.start())[1]
        except json.JSONDecodeError as error:  # what lies inside a broken value is no answer
            start = max(error.pos, opening.start() + 1)
        except (RecursionError, ArithmeticError):
            return
        else:
            yield text[opening.start() : start]


def _spelt(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelt(key)}: {_spelt(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelt, value)) + "]"
    if isinstance(value, Decimal):
        number = value.normalize(_UNROUNDED) if value else Decimal(0)
        return format(number, "f" if abs(number.adjusted()) < 50 else "e")
    spelt = json.dumps(value, ensure_ascii=False)
    return spelt.encode(errors="backslashreplace").decode()  # half a surrogate pair cannot be stored
