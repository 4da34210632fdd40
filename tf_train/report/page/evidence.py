"""The responses behind the page's claims: which are set side by side, how they are drawn, and the links to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import numpy as np
from markupsafe import Markup

from tf_train.analysis.causes import ResponsePair
from tf_train.analysis.change import LOST
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.drift import Responses
from tf_train.analysis.grid import evenly_spaced
from tf_train.analysis.losses import Loss
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import ACCURACY, LIKELIHOOD, TAKEOVER
from tf_train.report.page import model_text
from tf_train.report.wording import Subject

_MOST_TASKS, _MOST_STEPS, _PROMPTS = 4, 8, 12
_LONGEST = {"question": 900, "before": 1500, "after": 1500, "reference": 200}
_DRAWN_BYTES = 1_500_000


@dataclass(frozen=True)
class SideBySide:
    """The base model's responses to general prompts, beside a checkpoint's."""

    task: str
    step: int
    name: str
    is_taken_over: bool
    is_advised: bool
    examples: list[ResponsePair]


def drift_examples(comparison: Comparison) -> list[SideBySide]:
    """Evenly spaced checkpoints, with the checked one, the advised one and the first that is taken over."""
    analysis, shown, advised = comparison.main, [], comparison.own_advised_step
    for task in list(dict.fromkeys(each.task for each in analysis.responses))[:_MOST_TASKS]:
        own = {each.step: each for each in analysis.responses if each.task == task and each.step}
        series = analysis.series.series[task, TAKEOVER]
        taken = [step for step in own if analysis.series.change(series, 0, step).verdict == LOST]
        wanted = {*evenly_spaced(list(own), _MOST_STEPS), *taken[:1], advised, comparison.checks.step}
        for step in (step for step in own if step in wanted):
            name = analysis.step_name(step)
            shown.append(SideBySide(task, step, name, step in taken, step == advised, _examples(own[step])))
    if comparison.advised and advised is None:
        key, step = comparison.advised
        other = comparison.runs[key]
        for each in [each for each in other.responses if each.step == step][:_MOST_TASKS]:
            name = f"{other.step_name(step)} of {comparison.names[key]}"
            shown.append(SideBySide(each.task, -1, name, False, True, _examples(each)))
    return shown


def _examples(responses: Responses) -> list[ResponsePair]:
    """The first prompts. Up to half of them show the takeover, where there is one."""
    own, base = responses.own, responses.base
    affected = np.flatnonzero(responses.affected)[: _PROMPTS // 2]
    in_turn = np.argsort(own["problem_id"].str.extract(r"(\d*)$")[0].str.zfill(12).to_numpy(), kind="stable")
    places = list(dict.fromkeys([*affected, *in_turn[:_PROMPTS]]))[:_PROMPTS]
    return [
        ResponsePair(own["problem_id"][n], own["question"][n], base["response"][n], own["response"][n]) for n in places
    ]


def drawn_texts(examples: Iterable[ResponsePair]) -> dict[tuple[str, str], Markup]:
    """By the kind of text and the text. A long one loses its middle, since the answer is at its end."""
    drawn, room = dict[tuple[str, str], Markup](), _DRAWN_BYTES
    for key, whole in ((key, getattr(each, key) or "") for each in examples for key in _LONGEST):
        text = model_text.clipped(whole, _LONGEST[key])
        if (key, whole) not in drawn and room > 0 and (html := model_text.drawing(key, text)):
            drawn[key, whole] = Markup(html)
        room -= len(drawn.setdefault((key, whole), Markup('<span class="as-written">{}</span>').format(text)))
    return drawn


class EvidenceLinks:
    """Addresses within the page. `tasks` are those of the list of problems, and `losses` those that it explains."""

    def __init__(
        self,
        analysis: RunAnalysis,
        tasks: Sequence[Mapping[str, Any]],
        side_by_side: Sequence[SideBySide],
        losses: Sequence[Loss],
    ) -> None:
        self._problems = {task["name"]: {each["id"]: each for each in task["problems"]} for task in tasks}
        self._side_by_side, self._losses, self._groups = side_by_side, losses, analysis.groups
        members = (each for each in reversed(analysis.summaries) if each.group and each.task in self._problems)
        self._most_changed_member = {each.group: each.task for each in members}

    def of(self, subject: Subject) -> str:
        """The responses that show it, or for a text its likelihoods. Failing those, the task's curve."""
        task, measure = subject.task, subject.measure
        if found := self._to_problem(subject) or self._to_drift(subject) or self._to_loss(subject):
            return found
        return _address("tasks", search=task) if task in self._groups else _address("tasks", task=task, measure=measure)

    def of_task(self, task: str) -> str:
        """Where the measure is not known."""
        return self._to_problem(Subject(task)) or self._to_drift(Subject(task, TAKEOVER))

    def of_advised(self) -> str:
        return next((_address("drift", open=n) for n, each in enumerate(self._side_by_side) if each.is_advised), "")

    def of_problem(self, example: ResponsePair) -> str:
        is_listed = example.problem_id in self._problems.get(example.task, ())
        return _address("problems", task=example.task, problem=example.problem_id) if is_listed else ""

    def _to_problem(self, subject: Subject) -> str:
        task = self._most_changed_member.get(subject.task, subject.task)
        if subject.measure == LIKELIHOOD or not (problems := self._problems.get(task)):
            return ""
        for name, problem in problems.items() if subject.story else ():
            if subject.story in (problem["story"], problem["forgotten"] and "forgotten"):
                return _address("problems", task=task, show=subject.story, problem=name)
        return _address("problems", task=task, problem=next(iter(problems)))

    def _to_drift(self, subject: Subject) -> str:
        """At its step, or else at the last that is shown."""
        places = {each.step: n for n, each in enumerate(self._side_by_side) if each.task == subject.task}
        if subject.measure in (ACCURACY, LIKELIHOOD) or not places:
            return ""
        return _address("drift", open=places.get(subject.step, places[max(places)]))

    def _to_loss(self, subject: Subject) -> str:
        falls = [(each.fall.task, each.fall.measure) for each in self._losses]
        return _address("why", open=falls.index(subject[:2])) if subject[:2] in falls else ""


def _address(section: str, **keys: object) -> str:
    return f"#{section}?{urlencode(keys)}"
