"""Finding the final answer in a response, and the bare answer in a reference."""

import json
import re
from decimal import Decimal

from tf_train.grading.rules.languages import after_cue

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_JOINT = re.compile(
    r"(?:[\s$,]|\\[()\[\], ]|\\q?quad)*(?:(?:\\text\s*\{\s*)?(?:and|or)\s*\}?)?(?:[\s$]|\\[(\[, ]|\\q?quad)*"
    r"(?:[a-z](?:_\w)?\s*=[\s$]*)?"
)
_TAG_NAME = r"(?:final[_ -]?)?answer|solution"
_TAG_OPENS = re.compile(
    rf"(?:<(?:{_TAG_NAME})(?: \w+=[^<>\n]{{1,100}})? ?>|\[answer\]|<\|begin_of_(?:solution|answer|box)\|>)"
    r"(?!`|(?: ?| and )(?:</\w+>`?)? tags?\b)",
    re.IGNORECASE,
)
_TAG_CLOSES = re.compile(rf"</ ?(?:{_TAG_NAME}) ?>|\[/answer\]|<\|end_of_(?:solution|answer|box)\|>", re.IGNORECASE)
# Earlier in a response, these may hold what a tool returned.
_CLOSING_TAG = re.compile(r"<(result|output|final|response|label|答案)>([^<>]*)</\1>\s*$", re.IGNORECASE)
_TAG_JOINT = re.compile(r"\s*(,|,? ?and|,? ?or)\s*")
_NAMED = re.compile(r"\s*(\w+)\s*=")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
# Between two operands, ** is a power.
_EMPHASIS = re.compile(r"`|(?<![\w)])\*\*|\*\*(?![\w(])")
_EXPONENT = re.compile(r"(?<![\w.^])[0-9]{1,30}(?:\.[0-9]{1,30})?[eE][-+]?[0-9]{1,2}(?![\w^])")
_NOT_PROSE = re.compile(
    r"\\(?:text[a-z]*|math[a-z]+|begin|end|mbox|operatorname)\s*\{[^{}]*\}|\\[A-Za-z]+|\b(?:and|or|sin|cos|tan|log|ln|sqrt|pi)\b"
    r"|(?:^|(?<=[,;])|(?<=and))\s*[A-Za-z]{1,20}(?: \w{1,20})?\s*[:=]|(?<=[\d}])\s?:(?=\s?[\d\\])"
)
_PROSE = re.compile(
    r"[A-Za-z]{4}|(?<![\w{(^])[A-Za-z]{2,} +[\w$]|[\w$] +[A-Za-z]{2,}(?![\w^(])|[:\n]|[^\W\d_a-zA-Z\u03c0]{2}"
)
_STATED = re.compile(r"answer(?: is:?|:)\s*(\S.*?)\.?$", re.IGNORECASE)
_LONGEST_FORMULA = 2000
_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n|(?:json|sql)\b)?(.*?)```", re.DOTALL | re.IGNORECASE)
_STYLE = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf|tt|sf|it)|mbox)\s*\{((?:[^{}\\]|\\.)*)\}")
_DECORATION = re.compile(r"\\(?:displaystyle|textstyle|left|right)(?![A-Za-z])|\\[()!]|`|(?<![\w)])\*\*|\*\*(?![\w(])")
_ESCAPED = re.compile(r"\\([_#&%{}])|\{([-:,.])\}|\^\{?(st|nd|rd|th)\b\}?")
_SPACE = re.compile(r"(?:\\[,;: ]|\\q?quad|(?<=\w)~|[^\S\n])+")
_HYPHENS = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"))
_IN_QUOTES = re.compile(r"""["'\u201c\u2018*]([^"'\u201c\u201d*]+)["'\u201d\u2019*]""")
_WORD = re.compile(r"[A-Za-z]{3,}|[A-Z]{2}|[^\W\d_a-zA-Z\u03c0]{2,}")


def has_box(text: str) -> bool:
    return bool(_BOX.search(text) and marked_answer(text))


def tagged(text: str) -> str | None:
    """What the last <answer> tag holds, unless a box comes after it. A closing tag may be lost as the stop string.

    Tags with only a comma, "and" or "or" between them are one answer, as boxes are.
    """
    if ">" not in text and "[answer]" not in text.lower():  # far quicker than the search
        return None
    openings = list(_TAG_OPENS.finditer(text))[-20:]
    # A <solution> often holds the working, and then gives way to an answer that is marked or announced.
    openings = [each for each in openings if "solution" not in each[0].lower()] or openings
    if not openings:
        return closing[2].strip() if (closing := _CLOSING_TAG.search(text[-_LONGEST_FORMULA:])) else None
    if _is_json(fenced(text) or text):
        return None
    parts: list[str] = []
    limit = len(text)
    for opening in reversed(openings):
        held, *after = _TAG_CLOSES.split(text[opening.end() : limit], maxsplit=1)
        if not parts and after:
            is_solution = "solution" in opening[0].lower()
            if _BOX.search(after[0]) or (is_solution and (after_cue(after[0]) or marked_answer(after[0]))):
                return None
        joint = _TAG_JOINT.fullmatch(after[0]) if after and len(after[0]) < 40 else None
        if parts and not joint:
            break
        parts[:0], limit = [held.strip(), joint[1]] if parts and joint else [held.strip()], opening.start()
    return parts[0] if len(set(parts[::2])) == 1 else " ".join(parts)


def untagged(text: str) -> str:
    """A tag may hold a sentence, which is read as a response is, or a formula, for which it serves as a box."""
    if (held := tagged(text)) is None:
        return text
    is_formula = re.search(r"\d[^\n]{0,3}[-+*/^(\\]|\\[a-z]", held) and is_bare_formula(held)
    return f"\\boxed{{{held}}}" if is_formula and marked_answer(held) is None else held


def marked_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, or else what follows GSM8K's ####. None if there is no such mark.

    A box that never closes holds nothing: the response was cut off, and an earlier box was abandoned.
    """
    if boxes := list(_BOX.finditer(text)):
        return _last_boxes(text, boxes)
    # Markdown headings start with #### too, but a response does not end on one.
    last_line = text.rstrip().rpartition("\n")[2]
    return last_line.rpartition("####")[2].strip() if "####" in last_line else None


def _last_boxes(text: str, boxes: list[re.Match[str]]) -> str:
    """Boxes with only a comma, "and" or "or" between them are the parts of one answer."""
    parts: list[str] = []
    limit = len(text)
    for box in reversed(boxes[-20:]):
        end = _closing_brace(text, box.end(), limit)
        between = text[end + 1 : limit] if end is not None else ""
        names = {name[1] if (name := _NAMED.match(each)) else "" for each in (text[box.end() : limit], *parts[:1])}
        listed = re.search(r"(?<!\\),|and|or", between) or (len(names) == 2 and "" not in names)
        joined = len(between) < 40 and _JOINT.fullmatch(between) and listed
        if end is None or (parts and not joined):
            break
        parts.insert(0, text[box.end() : end].strip())
        limit = box.start()
    return ", ".join(dict.fromkeys(parts))


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def stated_formula(text: str) -> str | None:
    """What follows a closing "the answer is", where that is LaTeX. math-verify reads 2\\sqrt{3} there as 2."""
    stated = _STATED.search(text.rstrip().rpartition("\n")[2][-300:])
    is_latex = stated and re.search(r"\\[a-z]|[\u03c0\u221a^]", stated[1])
    return stated[1] if stated and is_latex and is_bare_formula(stated[1]) else None


def bare_reference(reference: str) -> str:
    """A box, a tag or #### inside JSON is a part of its text, and marks nothing."""
    held = tagged(reference) if reference.rstrip().endswith((">", "]")) else None
    marked = marked_answer(held or reference) or held
    return marked if marked and not _is_json(reference) else reference.strip()


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def is_bare_formula(text: str) -> bool:
    """Whether the text is mathematics alone, perhaps with labels such as "Maximum =", and no sentence around it."""
    return len(text) <= _LONGEST_FORMULA and not _PROSE.search(_NOT_PROSE.sub("#", text.strip()))


def words_in(text: str) -> list[str]:
    """Other than LaTeX's commands, the names of functions and the labels of values."""
    return _WORD.findall(_NOT_PROSE.sub("#", text))


def fenced(text: str) -> str | None:
    """What the last of Markdown's code blocks holds. A fence inside a line of JSON is none."""
    for block in reversed(list(_FENCE.finditer(text))[-20:]):
        line_start = text.rfind("\n", 0, block.start()) + 1
        if '"' not in text[line_start : block.start()]:
            return block[1].strip()
    return None


def unwrapped(text: str, quotes: bool = True) -> str:
    """As it reads once its LaTeX and Markdown are typeset. With `quotes`, also without those and a full stop."""
    text = _STYLE.sub(r"\1", _DECORATION.sub("", text))
    text = _SPACE.sub(" ", _ESCAPED.sub(r"\1\2\3", text)).strip("$ \n")
    if not quotes:
        return text
    text = text.translate(_HYPHENS).rstrip(".$ ")
    return quoted[1].removesuffix(".") if (quoted := _IN_QUOTES.fullmatch(text)) else text


def plain_notation(text: str) -> str:
    """Without Markdown's emphasis, with an ASCII minus, and with 1e-05 written out."""
    text = _EMPHASIS.sub("", text.replace("\u2212", "-"))
    return _EXPONENT.sub(lambda match: format(Decimal(match[0]), "f"), text)


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)
