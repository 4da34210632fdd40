"""Finding the final answer in a response, and the bare answer in a reference."""

import re
from decimal import Decimal

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
# Between two operands, ** is a power.
_EMPHASIS = re.compile(r"`|(?<![\w)])\*\*|\*\*(?![\w(])")
_EXPONENT = re.compile(r"(?<![\w.^])[0-9]{1,30}(?:\.[0-9]{1,30})?[eE][-+]?[0-9]{1,2}(?![\w^])")
_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,}|[:\n]")


def marked_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, or else what follows GSM8K's ####. None if there is no such mark.

    A box that never closes holds nothing: the response was cut off, and an earlier box was abandoned.
    """
    if boxes := list(_BOX.finditer(text)):
        start, depth = boxes[-1].end(), 1
        for brace in _BRACE.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[start : brace.start()].strip()
        return ""
    # Markdown headings start with #### too, but a response does not end on one.
    last_line = text.rstrip().rpartition("\n")[2]
    return last_line.rpartition("####")[2].strip() if "####" in last_line else None


def bare_reference(reference: str) -> str:
    return marked_answer(reference) or reference.strip()


def is_bare_formula(text: str) -> bool:
    """Whether the text is mathematics alone, with no sentence around it."""
    return not _PROSE.search(text.strip())


def plain_notation(text: str) -> str:
    """Without Markdown's emphasis, with an ASCII minus, and with 1e-05 written out."""
    text = _EMPHASIS.sub("", text.replace("\u2212", "-"))
    return _EXPONENT.sub(lambda match: format(Decimal(match[0]), "f"), text)


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)
