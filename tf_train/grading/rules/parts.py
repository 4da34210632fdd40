"""An answer as its parts: the items of a list, each with its label and its unit set apart from its value."""

import re
from dataclasses import dataclass, replace
from itertools import product

from tf_train.grading.rules.scripts import UNSPACED
from tf_train.grading.rules.units import unit_named

_TOKEN = re.compile(r"\\begin|\\end|\\[{}]|[(\[{)\]}]|[,;]|\band\b|\bor\b|\\[A-Za-z]+|\\.")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_NAME = r"(?:[A-Za-z]|\\(?!pi|frac|sqrt)[a-z]+)(?:_\s*(?:\w|\{[^{}]*\}))?(?:\s*\([\w, ]*\))?"
_LABEL = re.compile(
    rf"({_NAME}|\(\s*{_NAME}(?:\s*,\s*{_NAME})+\s*\)|\\text\s*\{{[^{{}}]*\}}|[A-Za-z]{{4,}}(?: \w+)?)\s*(?:=|\\in\b)"
    r"|(?:\\text\s*\{\s*)?([A-Za-z][A-Za-z ]*(?: \d+)?)\s*(?::\s*\}|\}\s*:|:(?= ))"
)
# "for all x in Z" and "k in Z" say what a letter ranges over, which a reference often leaves out.
_DOMAIN = r"[a-z](?:\s*,\s*[a-z])*\s*\\in\s*(?:\\math[a-z]+\s*\{[ZRNQ]\}|[ZRNQ])(?:[\^_]\{?[+*]\}?)?"
_RANGE = re.compile(
    rf"(?<=[\w)}}])\s*(?:,?\s*(?:\\text\s*\{{[\s,]*(?:for (?:all|any|every|some)|where|for)[a-z ]*\}}|\\forall|for all)"
    rf"\s*(?:{_DOMAIN}|[a-z]\b(?!\s*[<>=\\]))|,\s*{_DOMAIN}|\(\s*{_DOMAIN}\s*\))"
)
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox)\s*\{([^{}\d]*)\}"
# Those that are no product of letters, and so need no \text{}.
BARE_UNIT = (
    r"(?:milli|centi|kilo)?met(?:er|re)s?|(?:kilo)?grams?|f(?:ee|oo)t|inch(?:es)?|miles per hour|sec(?:ond)?s?"
    r"|min(?:ute)?s?|h(?:ou)?rs?|[ap]\.m\.?|(?:mile|day|week|year|cent|dollar|unit)s?|mph|cm|km|kg|ft"
)
_UNIT = re.compile(rf"(?<=[\w)}}\]%])\s*(?:{_TEXT}(?:\s*/\s*{_TEXT})?|(?<=[\d }}])({BARE_UNIT}))(\^\{{[23]\}})?$")
# These change what the number means, so they are no unit.
_QUALIFIER = re.compile(
    r"\b(?:or|and|not|no|than|least|most|hundred|thousand|[mb]illion|pi|squared|cubed)\b|[万萬亿億或多]|以[上下]"
)
_MOST_SIGNS = 4


@dataclass(frozen=True)
class Part:
    text: str  # with its label
    value: str
    label: str = ""
    unit: str = ""


def readings(formula: str) -> list[list[Part]]:
    """Usually one. "100,200" is a number or a list, and several plus-minus signs may be linked or free."""
    formula = _RANGE.sub("", formula)
    is_tuple = re.search(r"[(\[][\d,]+[)\]]", formula)
    texts = [formula if is_tuple else _THOUSANDS.sub(lambda match: match[0].replace(",", ""), formula)]
    texts += [formula] if texts[0] != formula and not re.search(r",0\d\d", formula) else []
    found = []
    for text, linked in product(texts, (True, False)):
        parts = [each for item in _items(text) for each in _signed(_part(item), linked)]
        found += [parts] if parts not in found else []
    return found


def split(text: str) -> list[str]:
    """At the commas, semicolons, "and"s and "or"s that lie outside all brackets."""
    items, depth, start = [], 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("(", "[", "{", "\\{", "\\begin")) - (token[0] in (")", "]", "}", "\\}", "\\end"))
        if depth == 0 and token[0] in (",", ";", "and", "or"):
            items.append(text[start : token.start()])
            start = token.end()
    return [item.strip() for item in [*items, text[start:]] if item.strip()]


def inside(text: str, opening: str, closing: str) -> str | None:
    """What one pair of brackets holds, if it goes round the whole text."""
    if not (text.startswith(opening) and text.endswith(closing)):
        return None
    inner, depth = text[len(opening) : -len(closing)], 0
    for token in _TOKEN.findall(inner):
        if (depth := depth + (token in ("(", "[", "{", "\\{")) - (token in (")", "]", "}", "\\}"))) < 0:
            return None
    return inner


def _items(text: str) -> list[str]:
    items = split(text)
    if len(items) == 1 and (members := inside(_part(items[0]).value, "\\{", "\\}")):
        return items if re.search(r"\||\\mid|:", members) else split(members)
    return items


def _part(text: str) -> Part:
    unit = ""
    if (found := _UNIT.search(text)) and not _QUALIFIER.search(words := "/".join(filter(None, found.groups()[:3]))):
        text, words = text[: found.start()], " ".join(words.split()) + re.sub("[{}]", "", found[4] or "")
        things = "" if re.match(f"[{UNSPACED}]", words) else words.lower().replace(".", "").removesuffix("s")
        unit = next(iter(unit_named(words)), things)
    value, label = text, ""
    while (named := _LABEL.match(value)) and value[named.end() :].strip():
        value, name = value[named.end() :].strip(), re.sub(r"\\text|[\s{}]", "", named[1] or named[2])
        if named[2] or re.match(r"[A-Za-z]{4}|\\text", named[1]):  # a word, which no equation has
            text, name = value, name.casefold()
        label = label or name
    return Part(text, value, label, "" if "unit" in unit else unit)


def _signed(part: Part, linked: bool) -> list[Part]:
    pieces = re.split(r"\\(pm|mp)(?![A-Za-z])", part.value)
    if not 0 < (count := len(pieces) // 2) <= _MOST_SIGNS:
        return [part]
    linked = linked or "mp" in pieces[1::2]
    signs = [[(each == "pm") == up for each in pieces[1::2]] for up in (True, False)]
    values = (
        pieces[0] + "".join("-+"[up] + rest for up, rest in zip(choice, pieces[2::2], strict=True))
        for choice in (signs if linked else product((True, False), repeat=count))
    )
    return [replace(part, text=value, value=value) for value in values]
