"""Answers that are SQL, compared token by token. No query is run, so two ways to ask for the same rows differ."""

import re

from tf_train.grading.rules.extraction import fenced, marked_answer, unwrapped

_OPENING = (
    r"(?:SELECT\s(?=[^;]{0,2000}?\bFROM\b|[\d(*']|\w+\()|INSERT\s+INTO\s|UPDATE\s+\S+\s+SET\s|DELETE\s+FROM\s"
    r"|WITH\s+(?:RECURSIVE\s+)?\w+\s+AS\s*\(|(?:CREATE|ALTER|DROP)\s+(?:TABLE|VIEW|INDEX)\s)"
)
_QUERY = re.compile(rf"\s*(?:--[^\n]*\n\s*)*{_OPENING}", re.IGNORECASE)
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
    rf"`(?P<quoted>(?i:{_OPENING})[^`]+)`"
    rf"|(?:\b{_OPENING}|(?:^|(?<=: )|(?<= is ))(?=[a-z])(?i:{_OPENING}))(?:'[^'\n]*'|[^;\n]|{_INNER_BREAK})*",
    re.MULTILINE,
)
_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|$)"
_TOKEN = re.compile(rf"""{_COMMENT}|('(?:[^']|'')*'|"[^"]*"|\w+|[<>!]=|<>|\S)""", re.DOTALL)


def is_sql(text: str) -> bool:
    return bool(_QUERY.match(fenced(text) or text))


def sql_form(text: str) -> str:
    """Letter case counts only between quotes."""
    tokens = [each if each[0] in "'\"" else each.lower() for each in _TOKEN.findall(fenced(text) or text) if each]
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
