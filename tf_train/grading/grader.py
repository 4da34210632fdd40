"""The rules that grade a generated answer, for GRPO's reward and for evaluation alike."""

import re
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tf_train.grading.rules import verbal
from tf_train.grading.rules.extraction import (
    bare_reference,
    is_bare_formula,
    marked_answer,
    plain_notation,
    stated_formula,
    without_text_commands,
)
from tf_train.grading.rules.numerals import number_text, plain_number
from tf_train.grading.rules.pool import shared_pool
from tf_train.prompting.responses import after_thought

RULES = "rules-"
# Raise this with any change that can alter a grade. Stored responses are then graded again.
GRADER_VERSION = f"{RULES}2"

_CPU_SECONDS = {"equivalent": 5, "answer_in": 5, "canonical_form": 2}
_PROSE_READ = 20_000  # characters at the end of a response
_NUMBER = re.compile(r"-?[0-9][0-9,]*(\.[0-9]*[1-9])?[.0]*")
_SCIENTIFIC = re.compile(r"\\(?:times|cdot)\s*10\s*\^")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*^\u00d7\u00f7]|\\times|\\cdot|\\div)\s*[-\d({\\]|\\sqrt")
_NAME = re.compile(r"[A-Za-z]{3}|[A-Za-z]+_?\d+")  # as a product, it would equal its anagrams
_SUM_WORKED_OUT = re.compile(r"^[-\d\s.+*/()]+=\s*(?=\S)")
_COUNTED = re.compile(r"(\\?\$?-?[\d.,/]+)(?: +(?!or\b|and\b|pi\b|[mb]illion|thousand|percent|degree)[A-Za-z]{2,})+")


@dataclass(frozen=True)
class Grade:
    answer: str | None  # as the model wrote it
    correct: bool
    timed_out: bool = False


def grade(response: str, reference: str) -> Grade:
    response, reference = after_thought(response) or "", bare_reference(reference)
    marked = marked_answer(response)
    if marked == "" or not response.strip():
        return Grade(None, False)
    if (marked or response).strip() == reference:
        return Grade(reference, True)
    marked, plain = marked and plain_notation(marked), without_text_commands(reference).strip("$ ")
    response = "" if marked else plain_notation(response[-_PROSE_READ:])
    if (letter := verbal.LETTER.fullmatch(plain)) and (chosen := verbal.chosen_letter(response, marked)):
        return Grade(chosen, chosen == letter[1])
    if letter and not marked:
        return Grade(None, False)
    if verbal.WORDS.fullmatch(plain) and not verbal.could_be_a_product(reference, marked):
        return Grade(*verbal.grade_words(response, marked, plain))
    return _grade_math(response, marked or stated_formula(response), plain_notation(reference))


def final_answer(response: str) -> str | None:
    """The answer as it is written, where there is no reference to say what kind of answer to look for."""
    said = after_thought(response) or ""
    answer = marked_answer(said) or verbal.stated_letter(said) or grade(response, "").answer
    return answer and _SUM_WORKED_OUT.sub("", answer)


def canonical(answer: str) -> str:
    """The same text for equivalent answers."""
    answer = answer.strip()
    if (number := plain_number(answer)) is not None:
        return number_text(number)
    if letter := verbal.LETTER.fullmatch(without_text_commands(answer)):
        return letter[1]
    formula = _without_things(plain_notation(answer))
    if not is_bare_formula(formula) or _NAME.fullmatch(formula):
        return " ".join(answer.casefold().removesuffix(".").split())
    try:
        return _once("canonical_form", formula).reply() or answer
    except TimeoutError:
        return answer


def _grade_math(response: str, marked: str | None, reference: str) -> Grade:
    text, number = (marked or response).strip().removesuffix("."), _NUMBER.fullmatch(reference)
    # Beside a number, the letters in "18 eggs" are words. In other boxes they may be variables.
    is_formula = is_bare_formula(text) or bool(marked and not (number and re.search(r"(?:^| )[A-Za-z]{3}", text)))
    answer = text if is_formula else None
    try:
        answer = answer or shared_pool().ask(_CPU_SECONDS["answer_in"], "answer_in", text)
        if not answer:
            return Grade(marked, False)
        if number and not marked and _is_working(answer, division="/" in text and not number[1]):
            return Grade(None, False)
        return Grade(answer, bool(reference) and _equal(answer, reference))
    except TimeoutError:
        return Grade(answer, False, timed_out=True)


def _equal(answer: str, reference: str) -> bool:
    said, meant = plain_number(answer), plain_number(reference)
    # Where a decimal is near the other number, one of them may have been rounded.
    if said is not None and meant is not None and (said == meant or abs(said - meant) > 0.005):
        return said == meant
    return _once("equivalent", _without_things(answer), _without_things(reference)).reply()


def _without_things(formula: str) -> str:
    counted = _COUNTED.fullmatch(formula) if len(formula) < 200 else None
    return f"{counted[1]} \\text{{{formula[counted.end(1) :]}}}" if counted and len(formula.split()[1]) > 2 else formula


def _is_working(answer: str, division: bool) -> bool:
    """math-verify would work out "12 + 30" itself, and so reward a response that only repeats the question.

    A slash is a `division` left to do where the reference is a whole number, and a fraction otherwise.
    """
    result = _SCIENTIFIC.sub("e", re.sub(r"\^\s*\{?\\(?:circ|mathrm|text)", "", answer.rpartition("=")[2]))
    return bool(_OPERATION.search(result)) or (division and ("/" in result or "frac" in result))


class _Question:
    """Threads that have the same question wait for one reply. A time-out is remembered too."""

    def __init__(self, function: str, *arguments: str) -> None:
        self._function, self._arguments, self._lock = function, arguments, threading.Lock()
        self._reply: Any = None

    def reply(self) -> Any:
        with self._lock:
            if self._reply is None:
                try:
                    self._reply = shared_pool().ask(_CPU_SECONDS[self._function], self._function, *self._arguments)
                except TimeoutError:
                    self._reply = TimeoutError
        if self._reply is TimeoutError:
            raise TimeoutError
        return self._reply


_once = lru_cache(maxsize=1 << 19)(_Question)
