"""Which of a problem's responses gave the answer that an lm-eval filter voted for or picked."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tf_train.grading.grader import canonical, final_answer

Steps = Sequence[Mapping[str, Any]]  # of one filter, as a results file lists them

_CHOOSING = ("take_first", "take_first_k", "majority_vote")
# These read each response on its own. A results file may name any function, and no other is run.
_READING = (
    *("regex", "multi_choice_regex", "regex_pos", "remove_whitespace"),
    *("lowercase", "uppercase", "map", "format_span"),
)


def response_that_gave(answer: object, responses: Sequence[str], steps: Steps, doc: object) -> str | None:
    """None where no response can be shown to have given it."""
    if len(set(responses)) == 1:
        return responses[0]
    reading = [step for step in steps if step.get("function") not in _CHOOSING]
    if steps and all(step.get("function") in _READING for step in reading):
        with suppress(Exception):  # a filter fails in any way on settings that another version wrote
            return responses[_answers(responses, reading, doc).index(str(answer))]
    if answer in responses:
        return str(answer)
    wanted = "" if answer == "[invalid]" else canonical(str(answer))
    return next((each for each in responses if _final(each) == wanted), None)


def _answers(responses: Sequence[str], steps: Steps, doc: object) -> list[Any]:
    from lm_eval.filters import get_filter

    answers: Any = [list(responses)]
    for step in steps:
        settings = {key: value for key, value in step.items() if key != "function"}
        answers = get_filter(step["function"])(**settings).apply(answers, [doc])
    return [str(each) for each in next(iter(answers))]


def _final(response: str) -> str:
    return canonical(found) if (found := final_answer(response)) else ""
