"""The graders that `eval.grader` can name. They are ours, so they run in this process and need no trust."""

from collections.abc import Callable
from dataclasses import dataclass

from tf_train.errors import UserError
from tf_train.grading import grader as rules
from tf_train.grading.grader import Grade
from tf_train.grading.rules.extraction import bare_reference, marked_answer, tagged
from tf_train.grading.rules.prose import contains, text_form
from tf_train.grading.rules.structured import json_form, stated_json
from tf_train.prompting.responses import after_thought


@dataclass(frozen=True)
class BuiltInGrader:
    name: str
    grade: Callable[[str, str, str], Grade]  # of a response, against a reference, given the question
    final_answer: Callable[[str], str | None]  # of a response, with no reference to go by
    canonical: Callable[[str], str]  # under which an answer votes

    @property
    def version(self) -> str:
        """As outcomes store it. The judge hears only of those that start with `RULES`."""
        if self == DEFAULT:
            return rules.GRADER_VERSION
        return f"{rules.GRADER_VERSION}:math" if self.name == "math" else f"{self.name}:{rules.GRADER_VERSION}"

    def check(self, reference: str, task: str, problem: str) -> None:
        """A reference that nothing can equal would look like a model that is always wrong."""
        if not reference:
            raise UserError(
                f"eval.grader={self.name} needs an answer to compare with, and problem {problem} of {task} has none. "
                "If its column has another name: eval.columns.answer=NAME."
            )
        if self.name == "json" and json_form(bare_reference(reference)) is None:
            raise UserError(
                f"eval.grader=json: the answer to problem {problem} of {task} is not JSON: {reference!r:.60}. "
                "Mend it, or set the grader for one task: eval.per_task.NAME.grader=json."
            )


def _said(response: str) -> str:
    return (after_thought(response) or "").strip()


def _whole_answer(response: str) -> str | None:
    held = tagged(said := _said(response))
    marked = marked_answer(said := said if held is None else held)
    return (said if marked is None else marked) or None


def _grade_exact(response: str, reference: str, _question: str = "") -> Grade:
    answer = _whole_answer(response)
    return Grade(answer, answer is not None and answer == bare_reference(reference))


def _grade_contains(response: str, reference: str, _question: str = "") -> Grade:
    return Grade(_whole_answer(response), contains(_said(response), bare_reference(reference)))


def _json_answer(response: str) -> str | None:
    return stated_json(rules.answer_part(response))


def _grade_json(response: str, reference: str, _question: str = "") -> Grade:
    return rules.grade_json(rules.answer_part(response), bare_reference(reference))


def _json_vote(answer: str) -> str:
    return json_form(answer) or answer


DEFAULT = BuiltInGrader("the rules", rules.grade, rules.final_answer, rules.canonical)
NAMED = {
    grader.name: grader
    for grader in (
        BuiltInGrader("math", rules.grade_as_math, rules.final_formula, rules.canonical_formula),
        BuiltInGrader("exact", _grade_exact, _whole_answer, str.strip),
        BuiltInGrader("contains", _grade_contains, _whole_answer, text_form),
        BuiltInGrader("json", _grade_json, _json_answer, _json_vote),
    )
}


def built_in_grader(setting: str | None) -> BuiltInGrader:
    """The one that `eval.grader` names, or else the rules."""
    return NAMED.get(setting or "", DEFAULT)


def names_a_function(setting: str | None) -> bool:
    return bool(setting) and setting not in NAMED


def is_built_in_version(version: str) -> bool:
    return version.startswith(rules.RULES) or version.partition(":")[0] in NAMED
