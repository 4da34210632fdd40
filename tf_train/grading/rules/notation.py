"""A formula's spelling and structure. No value is computed here.

`tidy` brings the many ways to write a formula to one. `readings` splits that into the items of a list, each with its
label and its unit set apart from its value.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

from tf_train.grading.rules.languages import UNSPACED
from tf_train.grading.rules.units import BARE_UNIT, unit_named

_SYMBOLS = {
    **{"\u03c0": r"\pi ", "\u221e": r"\infty ", "\u222a": r"\cup ", "\u2229": r"\cap ", "\u2208": r"\in "},
    **{"\u2265": r"\ge ", "\u2a7e": r"\ge ", "\u2264": r"\le ", "\u2a7d": r"\le ", "\u2260": r"\ne "},
    **{"\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ", "\u00f7": r"\div ", "\u00b1": r"\pm "},
    **{"\u2212": "-", "\u2013": "-", "\u2044": "/", "\u00b0": r"^\circ ", "\u2248": r"\approx ", "\u3001": ","},
    **{"\u2205": r"\emptyset ", "\u2200": r"\forall ", "\u2203": r"\exists ", "\u211d": r"\mathbb{R}"},
    **{"\u03b1": r"\alpha ", "\u03b2": r"\beta ", "\u03b8": r"\theta ", "\u03bb": r"\lambda ", "\u221a": "sqrt"},
    **{"\u00bd": r"\frac{1}{2}", "\u00bc": r"\frac{1}{4}", "\u00be": r"\frac{3}{4}", "\u2153": r"\frac{1}{3}"},
}
_FUNCTIONS = "arcsin|arccos|arctan|sin|cos|tan|cot|sec|csc|log|ln|exp|min|max"
_TEXT = r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox|operatorname)\s*"
_BRACKETED = r"\(((?:[^()]|\([^()]*\))*)\)"
_END = r"(?![A-Za-z])"

_Replacement = str | Callable[[re.Match[str]], str]
_RULES: list[tuple[str, _Replacement]] = [
    # What JSON makes of \frac and \times when the backslash is not doubled.
    (r"\f(?=rac)", r"\\f"),
    (r"\t(?=imes|ext|heta)", r"\\t"),
    # Wrappers, sizes and spaces.
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"\\?\$|(?<!\\)\\[()\[\]]|[\u20ac\u00a3\u00a5]", ""),
    (rf"\\(?:left|right){_END}\.?|\\(?:[bB]igg?[lr]?|displaystyle|boxed){_END}|(?<!\\)\\!", ""),
    (rf"(?<!\\)\\[,;: ]|\\q?quad{_END}|~|\s", " "),
    # Synonyms.
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"(\\frac\s*\{(?:[^{}]|\{[^{}]*\})*\})\s*(\w)", r"\1{\2}"),
    (rf"\\([gl])eq(?:slant)?{_END}", r"\\\1e"),
    (r"([<>])=", lambda match: r"\le " if match[1] == "<" else r"\ge "),
    (rf"\\neq{_END}", r"\\ne"),
    (rf"\\lt{_END}", "<"),
    (rf"\\gt{_END}", ">"),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset"),
    (r"\\[lc]?dots[bc]?|\.\.\.", r"\\cdots"),
    (r"(?<=[(\[,])\s*\+\s*(?=\\infty)", ""),
    (rf"\^\s*\{{\s*\\circ\s*\}}|\\(?:text)?degree{_END}|{_TEXT}\{{\s*degrees?\s*\}}|(?<=\d) degrees?\b", r"^\\circ"),
    (rf"(?<!\\)%|{_TEXT}\{{\s*(?:percent|\\%)\s*\}}|(?<=\d) percent\b", r"\\%"),
    (r"<sup>(.*?)</sup>", r"^{\1}"),
    # Plain text for LaTeX.
    (rf"{_TEXT}\{{\s*({_FUNCTIONS})\s*\}}|(?<![\\A-Za-z{{])({_FUNCTIONS}|pi){_END}", r"\\\1\2 "),
    (rf"(?<![\\A-Za-z])sqrt\s*(?:{_BRACKETED}|\{{([^{{}}]*)\}}|(\d+|[a-z]))", r"\\sqrt{\1\2\3}"),
    (rf"(?:\^|\*\*)\s*{_BRACKETED}", r"^{\1}"),
    (r"(?:\^|\*\*)\s*(-?\d+)", r"^{\1}"),
    (r"\\(sin|cos|tan)\s*\^\s*\{-1\}", r"\\arc\1"),
    (r"(?<![\w.}^])(\d+) (\d+)/(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
    (r"^\s*-?\d{1,3}(?: \d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"(\d*)\.(\d*)\\(?:overline|bar)\s*\{(\d+)\}", lambda match: _repeating(*match.groups())),
    (
        r"(\\(?:sin|cos|tan|cot|sec|csc))\s*(?:\(([\d.]+)\s*\^\\circ\s*\)|([\d.]+)\s*\^\\circ)",
        r"\1(\\frac{\2\3\\pi}{180})",
    ),
    (rf"(?<=[\d}})])\s*([{UNSPACED}]{{1,10}})\.?$", r"\\text{\1}"),
    # Words that add nothing to a value.
    (rf"(?<=\d)\^?\{{?(?:{_TEXT}\{{)?(?:st|nd|rd|th)\}}*(?![\w(])", ""),
    (rf"{_TEXT}\{{[\s,]*(and|or)\s*\}}", r" \1 "),
    (rf"{_TEXT}\{{\s*([-\d.,/ ]+|[ei])\s*\}}", r"\1"),
    (rf"^\s*{_TEXT}\{{\s*(?:only|exactly|about|approximately)\s*\}}|^\s*\\approx", ""),
    (rf"^\s*(?:{_TEXT}\{{\s*\([A-E]\)\s*\}}|\([A-E]\))\s*(?=[-\d\\])", ""),
    (r"\s+", " "),
    (r"\.\s*(?=[\])]?\s*$)", ""),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]
_RAISED = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_DOUBLED_BACKSLASH = re.compile(r"\\\\(?=[A-Za-z]{2})")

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
_WORDS = r"\\(?:text[a-z]*|mathrm|mbox)\s*\{([^{}\d]*)\}"
_UNIT = re.compile(rf"(?<=[\w)}}\]%])\s*(?:{_WORDS}(?:\s*/\s*{_WORDS})?|(?<=[\d }}])({BARE_UNIT}))(\^\{{[23]\}})?$")
# These change what the number means, so they are no unit.
_QUALIFIER = re.compile(
    r"\b(?:or|and|not|no|than|least|most|hundred|thousand|[mb]illion|pi|squared|cubed)\b|[万萬亿億或多]|以[上下]"
)
_MOST_SIGNS = 4


def tidy(text: str) -> str:
    text = _RAISED.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    text = unicodedata.normalize("NFKC", text.translate(str.maketrans(_SYMBOLS)))
    if "\\begin" not in text:
        text = _DOUBLED_BACKSLASH.sub(r"\\", text)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text.strip()


def _repeating(whole: str, fixed: str, period: str) -> str:
    once = int(f"0{whole}{fixed}")
    return f"\\frac{{{int(f'{once}{period}') - once}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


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
