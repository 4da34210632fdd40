"""Finding the final answer in a response, and the bare answer in a reference."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_STATEMENT = re.compile(r"answer(?: is|\*{0,2}:)[\s:*]*", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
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


def stated_answer(response: str) -> str:
    """The line after the last "answer is", or else the last line."""
    *before, after = _STATEMENT.split(response.strip())
    return (after.partition("\n")[0] if before else after.rpartition("\n")[2]).strip()


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)
