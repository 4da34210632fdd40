"""The many ways to write one formula, brought to one. This is about spelling: no value is computed here."""

import re
import unicodedata
from collections.abc import Callable

from tf_train.grading.rules.scripts import UNSPACED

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
