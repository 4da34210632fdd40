"""Graders that are someone else's code: an lm-eval metric, or a user's function.

They run on the main thread of a second process. Many set a signal for their time limit, which fails on any other
thread, and catch that failure as a wrong answer.
"""

import numbers
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tf_train.digest import fingerprint
from tf_train.errors import UserError, did_you_mean, root_cause
from tf_train.grading.built_in import NAMED
from tf_train.grading.grader import Grade
from tf_train.grading.rules.extraction import marked_answer
from tf_train.grading.user_function import UserFunction, for_reward
from tf_train.runtime.helper_process import HelperProcess

SECONDS_AN_ANSWER = 60.0
_WAY_OF_CALLING = 2  # raise it when a function gets other arguments, or its result is read otherwise
_OTHER_SCALES = "A reward on another scale can return a dict, with its 'score' and that number as 'acc'"
RIGHT_FROM = 0.5  # where partial credit has to be counted as right or wrong
_helper, _helper_lock = HelperProcess(), threading.Lock()
_prepared: set[str] = set()
_kept: dict[str, "CustomGrader"] = {}  # in the second process, each grader's first copy, which has loaded its code


class GraderFailed(Exception):
    """There is no verdict. That is never the same as a wrong answer."""


@dataclass(frozen=True)
class Attempt:
    response: Any  # text, or for multiple choice each option's log-likelihood
    reference: str
    prompt: str
    row: Mapping[str, Any] | None


class Grader(Protocol):
    """A task's own, in place of the rules."""

    @property
    def name(self) -> str:
        """It changes whenever a grade can."""

    def grade(self, attempt: Attempt) -> Grade: ...


class CustomGrader(ABC):
    """A `Grader` that runs in the second process. Its `repr` identifies it there."""

    @abstractmethod
    def prepare(self) -> None:
        """Import what it needs, outside the time limit."""

    @abstractmethod
    def score(self, attempt: Attempt) -> tuple[str | None, object]:
        """The answer that it found, and its value for it."""

    def grade(self, attempt: Attempt) -> Grade:
        with _helper_lock:
            try:
                if repr(self) not in _prepared:
                    _helper.submit(_prepare, self).result()
                    _prepared.add(repr(self))
                scoring = _helper.submit(_score, self, attempt)
                try:
                    answer, value = scoring.result(SECONDS_AN_ANSWER)
                except TimeoutError:
                    _helper.kill()
                    _prepared.clear()
                    return Grade(None, False, timed_out=True, score=0.0)
            except (Exception, SystemExit) as error:
                error.__cause__ = None  # the other process's traceback
                raise GraderFailed(str(error) if isinstance(error, GraderFailed) else root_cause(error)) from None
        return Grade(answer or None, value >= RIGHT_FROM, score=value)


@dataclass(frozen=True)
class FunctionGrader(CustomGrader):
    function: UserFunction
    name: str

    @classmethod
    def find(cls, path: str) -> "FunctionGrader":
        if ":" not in path and "." not in path:
            raise UserError(
                f"eval.grader={path} is no grader.{did_you_mean(path.lower(), NAMED)} Choose from {', '.join(NAMED)}, "
                "or name a function, as module:function or file.py:function."
            )
        found = UserFunction.find(path, "eval.grader", row=None)
        unloaded = UserFunction(found.name, found.folder)  # since it must travel to another process
        return cls(unloaded, f"function:{fingerprint(found.fingerprint, _WAY_OF_CALLING)}")

    def prepare(self) -> None:
        self.function.path  # noqa: B018

    def score(self, attempt: Attempt) -> tuple[str | None, object]:
        text, row = attempt.response, dict(attempt.row or {})
        value = self.function.call(text, attempt.reference, attempt.prompt, row=row, **for_reward(row))
        marked = marked_answer(text)
        return text.strip().rpartition("\n")[2].strip() if marked is None else marked, value


def _prepare(grader: CustomGrader) -> None:
    _kept.setdefault(repr(grader), grader).prepare()


def _score(grader: CustomGrader, attempt: Attempt) -> tuple[str | None, float]:
    try:
        answer, value = _kept.setdefault(repr(grader), grader).score(attempt)
    except Exception as error:  # one of the user's own classes could not be sent back
        raise GraderFailed(root_cause(error)) from None
    value = value.item() if hasattr(value, "item") else value
    if not is_a_score(value):
        raise GraderFailed(f"it gave {value!r:.60}, which is no number from 0 (wrong) to 1 (right). {_OTHER_SCALES}")
    return answer, min(1.0, float(value))  # type: ignore[arg-type]


def is_a_score(value: object) -> bool:
    """Shares that add up to 1 may pass it by rounding."""
    value = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, numbers.Real) and 0 <= float(value) <= 1 + 1e-9
