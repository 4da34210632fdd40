"""The base model's responses beside a checkpoint's, for the page."""

from dataclasses import dataclass

import numpy as np

from tf_train.analysis.causes import ResponsePair
from tf_train.analysis.change import LOST
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.drift import Responses
from tf_train.analysis.pool import evenly_spaced
from tf_train.analysis.series import TAKEOVER

_MOST_TASKS, _MOST_STEPS, _PROMPTS = 4, 8, 12


@dataclass(frozen=True)
class SideBySide:
    task: str
    step_name: str
    is_taken_over: bool
    is_advised: bool
    examples: list[ResponsePair]


def drift_examples(comparison: Comparison) -> list[SideBySide]:
    """Evenly spaced checkpoints, with the advised one and the first that is taken over."""
    analysis, shown = comparison.main, []
    advised = {comparison.own_advised_step} - {None}
    for task in list(dict.fromkeys(each.task for each in analysis.responses))[:_MOST_TASKS]:
        own = {each.step: each for each in analysis.responses if each.task == task and each.step}
        series = analysis.series.series[task, TAKEOVER]
        taken = [step for step in own if analysis.series.change(series, 0, step).verdict == LOST]
        for step in sorted(
            {*evenly_spaced(list(own), _MOST_STEPS), *taken[:1], *(step for step in own if step in advised)}
        ):
            name = analysis.step_name(step)
            shown.append(SideBySide(task, name, step in taken, step in advised, _examples(own[step])))
    if comparison.advised and not advised:
        key, step = comparison.advised
        other = comparison.runs[key]
        for each in [each for each in other.responses if each.step == step][:_MOST_TASKS]:
            task = f"{each.task} in {comparison.names[key]}"
            shown.append(SideBySide(task, other.step_name(step), False, True, _examples(each)))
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
