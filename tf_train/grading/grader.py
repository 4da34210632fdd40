"""The grader of generated answers, for GRPO's reward and for evaluation alike."""

import re
from dataclasses import dataclass

from tf_train.grading import verbal
from tf_train.grading.extraction import (
    bare_reference,
    is_bare_formula,
    marked_answer,
    plain_notation,
    without_text_commands,
)
from tf_train.grading.pool import shared_pool

# Raise this with any change that can alter a grade. Stored responses are then graded again.
GRADER_VERSION = "rules-1"

_INTEGER = re.compile(r"-?[0-9]{1,100}")
_NUMBER = re.compile(r"-?[0-9][0-9,]*(\.[0-9]*[1-9])?[.0]*")
_SCIENTIFIC = re.compile(r"\\(?:times|cdot)\s*10\s*\^")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*^\u00d7\u00f7]|\\times|\\cdot|\\div)\s*[-\d({\\]|\\sqrt")


@dataclass(frozen=True)
class Grade:
    answer: str | None
    correct: bool
    timed_out: bool = False


def grade(response: str, reference: str) -> Grade:
    reference, marked = bare_reference(reference), marked_answer(response)
    if marked == "" or not response.strip() or not reference:
        return Grade(None, False)
    if (marked or response).strip() == reference:
        return Grade(reference, True)
    response, marked, plain = (
        plain_notation(response),
        marked and plain_notation(marked),
        without_text_commands(reference),
    )
    if letter := verbal.LETTER.fullmatch(plain):
        chosen = verbal.chosen_letter(response, marked)
        return Grade(chosen or marked, chosen == letter[1])
    if verbal.WORDS.fullmatch(plain):
        return Grade(*verbal.grade_words(response, marked, plain))
    return _grade_math(response, marked, plain_notation(reference))


def _grade_math(response: str, marked: str | None, reference: str) -> Grade:
    text, number = (marked or response).strip().removesuffix("."), _NUMBER.fullmatch(reference)
    if _INTEGER.fullmatch(text) and _INTEGER.fullmatch(reference):
        return Grade(text, int(text) == int(reference))
    # Beside a number, the letters in "18 eggs" are words. In other boxes they may be variables.
    is_formula = is_bare_formula(text) or bool(marked and not (number and re.search(r"(?:^| )[A-Za-z]{3}", text)))
    try:
        answer, equal = shared_pool().compare(text, is_formula, reference)
    except TimeoutError:
        return Grade(text if is_formula else None, False, timed_out=True)
    if answer and number and not marked and _is_working(answer, division="/" in text and not number[1]):
        return Grade(None, False)
    return Grade(answer, equal)


def _is_working(answer: str, division: bool) -> bool:
    """math-verify would work out "12 + 30" itself, and so reward a response that only repeats the question.

    A slash is a `division` left to do where the reference is a whole number, and a fraction otherwise.
    """
    result = _SCIENTIFIC.sub("e", answer.rpartition("=")[2])
    return bool(_OPERATION.search(result)) or (division and ("/" in result or "frac" in result))
