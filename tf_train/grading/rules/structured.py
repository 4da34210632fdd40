"""Answers that are JSON or SQL.

In JSON, all counts but spacing, the order of keys and a number's spelling. SQL is compared token by token and never
run, so two ways to ask for the same rows differ.
"""

import json
import re
from collections.abc import Iterator
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from tf_train.grading.rules.extraction import fenced, marked_answer, unwrapped

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)
_JSON_OPENING = re.compile(r'\{\s*["}]|\[\s*[-\d"\[\]{tfn]')
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_MOST_ATTEMPTS = 2000  # each that fails costs a pass over the text

_SQL_OPENING = (
    r"(?:SELECT\s(?=[^;]{0,2000}?\bFROM\b|[\d(*']|\w+\()|INSERT\s+INTO\s|UPDATE\s+\S+\s+SET\s|DELETE\s+FROM\s"
    r"|WITH\s+(?:RECURSIVE\s+)?\w+\s+AS\s*\(|(?:CREATE|ALTER|DROP)\s+(?:TABLE|VIEW|INDEX)\s)"
)
_QUERY = re.compile(rf"\s*(?:--[^\n]*\n\s*)*{_SQL_OPENING}", re.IGNORECASE)
_CLAUSES = (
    "FROM|WHERE|AND|OR|ON|JOIN|LEFT|RIGHT|INNER|FULL|CROSS|GROUP|HAVING|ORDER|LIMIT|OFFSET|UNION|EXCEPT|INTERSECT"
)
# A query ends before a sentence, and at an empty line unless more of it follows.
_INNER_BREAK = (
    r"\n(?!\s*\n|(?:This|That|These|The|It|Here) [a-z]|(?:Note|Explanation):)"
    rf"|\n\s*\n(?=[ \t]*(?:(?:{_CLAUSES}|SET|VALUES|{_CLAUSES.lower()})\b|\)))|(?<=[,()])\n\s*\n(?=[ \t]+\S|SELECT\b)"
)
# In a sentence, "select" is a word. It opens a query in capitals, or after a line break, a colon or "is".
_IN_PROSE = re.compile(
    rf"`(?P<quoted>(?i:{_SQL_OPENING})[^`]+)`"
    rf"|(?:\b{_SQL_OPENING}|(?:^|(?<=: )|(?<= is ))(?=[a-z])(?i:{_SQL_OPENING}))"
    rf"(?:'[^'\n]*'|[^;\n]|{_INNER_BREAK})*",
    re.MULTILINE,
)
_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|$)"
_SQL_TOKEN = re.compile(rf"""{_COMMENT}|('(?:[^']|'')*'|"[^"]*"|\w+|[<>!]=|<>|\S)""", re.DOTALL)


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
    values = [] if boxed else list(_json_values(response))
    return next((each for each in reversed(values) if each[0] in opening), None)


def _json_values(text: str) -> Iterator[str]:
    start = 0
    for _ in range(_MOST_ATTEMPTS):
        if not (opening := _JSON_OPENING.search(text, start)):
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


def is_sql(text: str) -> bool:
    return bool(_QUERY.match(fenced(text) or text))


def sql_form(text: str) -> str:
    """Letter case counts only between quotes."""
    tokens = [each if each[0] in "'\"" else each.lower() for each in _SQL_TOKEN.findall(fenced(text) or text) if each]
    return " ".join("!=" if each == "<>" else each for each in tokens).rstrip(" ;.")


def stated_sql(response: str) -> str | None:
    if boxed := marked_answer(response):
        return unwrapped(boxed, quotes=False)
    if (block := fenced(response)) and is_sql(block):
        return block
    found = [each["quoted"] or each[0] for each in _IN_PROSE.finditer(response)]
    if len(found) != 1 and _QUERY.match(response):  # several statements
        return response.strip()
    return found[-1].strip() if found else None
