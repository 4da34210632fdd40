"""The grader of generated answers, for GRPO's reward and for evaluation alike."""

import re
from dataclasses import dataclass

from tf_train.grading.extraction import (
    bare_reference,
    is_bare_formula,
    marked_answer,
    stated_answer,
    without_text_commands,
)
from tf_train.grading.pool import shared_pool

# Raise this with any change that can alter a grade. Stored responses are then graded again.
GRADER_VERSION = "rules-1"

_INTEGER = re.compile(r"-?[0-9]{1,100}")
_LETTER = re.compile(r"\(?([A-Z])\)?")
_CHOSEN_LETTER = re.compile(r"[\W_]*([A-Z])(?:[.:)]|[\W_]*$)")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ ,.'\u2019-]+[^\W\d_]+)*\.?")
_NEGATIONS = {"not", "or", "never"}


@dataclass(frozen=True)
class Grade:
    answer: str | None
    correct: bool
    timed_out: bool = False


def grade(response: str, reference: str) -> Grade:
    reference = bare_reference(reference)
    marked = marked_answer(response)
    if marked == "" or not response.strip() or not reference:
        return Grade(None, False)
    if (marked or response).strip() == reference:
        return Grade(reference, True)
    plain = without_text_commands(reference)
    if letter := _LETTER.fullmatch(plain):
        chosen = _CHOSEN_LETTER.match(without_text_commands(marked or stated_answer(response)))
        return Grade(chosen[1], chosen[1] == letter[1]) if chosen else Grade(marked, False)
    if _WORDS.fullmatch(plain):
        return _grade_words(marked or stated_answer(response), plain)
    return _grade_math(marked or response, marked is not None or is_bare_formula(response), reference)


def _grade_words(answer: str, reference: str) -> Grade:
    """Right if it ends with the reference's words. As mathematics, "cat" would be a product that equals "act"."""
    said, expected = (re.findall(r"\w+", without_text_commands(text).casefold()) for text in (answer, reference))
    lead, end = said[: -len(expected)], said[-len(expected) :]
    return Grade(answer or None, end == expected and not _NEGATIONS.intersection(lead[-2:]))


def _grade_math(text: str, is_formula: bool, reference: str) -> Grade:
    text = text.strip().removesuffix(".") if is_formula else text
    if _INTEGER.fullmatch(text) and _INTEGER.fullmatch(reference):
        return Grade(text, int(text) == int(reference))
    try:
        return Grade(*shared_pool().compare(text, is_formula, reference))
    except TimeoutError:
        return Grade(text if is_formula else None, False, timed_out=True)
