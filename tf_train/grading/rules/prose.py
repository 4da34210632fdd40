"""Answers that are other text: a name with a number in it, a sentence, or a piece of a program."""

import re

from tf_train.grading.rules.extraction import fenced, unwrapped
from tf_train.grading.rules.identifiers import is_code
from tf_train.grading.rules.languages import in_ascii

_PROGRAM = re.compile(r"[={}\[\]_]|\w\(")
_PROGRAM_TOKEN = re.compile(r""""[^"\n]*"|'[^'\n]*'|\w+|\S""")
_PAUSE = re.compile(r"[,;](?= )|[.!\u3002]+$")
_VERB = r"(?:is|are|was|were)"
# Scripts that put no spaces between words have no word boundaries to keep to.
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"


def text_form(text: str) -> str:
    """In a program all but spacing counts. Elsewhere letter case, commas and the last full stop do not either."""
    text = fenced(text) or unwrapped(in_ascii(text), quotes=False)
    if _PROGRAM.search(text):
        return " ".join(_PROGRAM_TOKEN.findall(text.rstrip(".$")))
    return _PAUSE.sub("", _folded(unwrapped(text)))


def states(sentence: str, reference: str) -> bool:
    """It is the reference, or says what is. "Windows 10 Pro" only begins with "Windows 10"."""
    said, meant = text_form(sentence), re.escape(text_form(reference))
    return bool(re.search(rf"(?:^|\b{_VERB} |: )(?:the )?{meant}$|^{meant} {_VERB} (?!not\b)", said))


def contains(response: str, reference: str) -> bool:
    """In any letter case, and not as a part of a longer word, number or code."""
    meant = _folded(reference)
    before = rf"(?<!{_LETTER})" if re.match(_LETTER, meant) else ""
    after = rf"(?!{_LETTER})" if re.match(_LETTER, meant[-1:]) else ""
    if meant[:1].isdigit():
        before += r"(?<!\d[,:/])(?<!-)(?<![\d ]\.)(?<!^\.)"
    if meant[-1:].isdigit():
        after += r"(?![-.,:/]\d)"
    if meant[:1].isalpha():
        before += r"(?<!\bnon-)"
    if meant[-1:].isalpha():
        after += r"(?!\+\+|#)"
    if is_code(reference) and not reference.isalpha():
        before, after = rf"{before}(?<!\w[-.])", rf"{after}(?![-.]\w)"
    return bool(meant and re.search(before + re.escape(meant) + after, _folded(response)))


def _folded(text: str) -> str:
    return " ".join(in_ascii(text).replace("\u2019", "'").casefold().split())
