"""Every loss that a run shows, the first step at which it is established, and its likeliest cause."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.analysis import causes
from tf_train.analysis.causes import Cause, ResponsePair
from tf_train.analysis.change import FAIL, LOST, Change
from tf_train.analysis.drift import Responses
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY, DIVERSITY, Series
from tf_train.analysis.turns import Turn

_MOST_EXAMPLES = 3


@dataclass(frozen=True)
class Loss:
    fall: Change  # its end is where the cause was looked for
    first_step: int
    cause: Cause

    @classmethod
    def of(cls, run: RunSeries, fall: Change, cause: Cause) -> "Loss":
        earlier = (step for step in run.line(fall.series) if fall.from_step < step < fall.to_step)
        lost = (step for step in earlier if run.change(fall.series, fall.from_step, step).verdict == LOST)
        return cls(fall, next(lost, fall.to_step), cause)

    @property
    def measure(self) -> str:
        return self.fall.series.metric.lower() if self.fall.measure == DIVERSITY else self.fall.measure


def loss_table(losses: Sequence[Loss]) -> pd.DataFrame:
    return pd.DataFrame(
        {"task": loss.fall.task, "measure": loss.measure, "from_step": loss.fall.from_step}
        | {"first_step": loss.first_step, "at_step": loss.fall.to_step}
        | {"cause": loss.cause.name, "evidence": loss.cause.evidence}
        | {"examples": " ".join(each.problem_id for each in loss.cause.examples)}
        for loss in losses
    )


def falls(run: RunSeries, series: Series, turns: Sequence[Turn]) -> list[Change]:
    """The established falls that tell a series' story, each once."""
    whole = [change] if (change := run.whole_run(series)).verdict == LOST else []
    if series.measure == DIVERSITY:  # where one try is worse too, that is the loss
        return [] if run.whole_run(run.series[series.task, ACCURACY]).verdict == LOST else whole
    if series.measure == ACCURACY:
        phases = (run.change(series, span.start, span.end) for span in run.spans(series) if not span.blend)
        declines = [turn.decline for turn in turns if turn.decline.series is series and turn.declined]
        return [each for each in phases if each.verdict == LOST] or whole or declines
    # The worst step against the base. Unless its check fails, it must allow for the search over the steps.
    later = series.steps[:0:-1]
    lost = (each for each in (run.change(series, 0, step) for step in later) if each.verdict == LOST)
    whole += [
        each for each in lost if each.status == FAIL or run.change(series, 0, each.to_step, len(later)).verdict == LOST
    ]
    return sorted(whole, key=lambda each: (each.to_step in run.blend_steps, each.gain))[:1]


def cause_of_less_diversity(fall: Change, accuracy: Series) -> Cause:
    grid, ends = accuracy.grid, [accuracy.place[step] for step in (0, fall.to_step)]
    assert grid
    evidence = (
        f"{fall.series.metric} fell from {fall.before:.1%} to {fall.after:.1%}, while Pass@1 went from "
        f"{grid.solved[:, 0].mean():.1%} to {grid.solved[:, ends[1]].mean():.1%}."
    )
    change = fall.series.differences(0, fall.to_step)

    def solved(number: int, at: int) -> str:
        return f"Right in {grid.right[number, at]} of {grid.drawn[number, at]} samples."

    examples = [
        ResponsePair(grid.problems[n], "", solved(n, ends[0]), solved(n, ends[1]), task=grid.task)
        for n in np.lexsort([-grid.solved[:, 0], change])[:_MOST_EXAMPLES]
        if change[n] < 0
    ]
    return Cause(causes.DIVERSITY, evidence, examples)


def cause_of_takeover(responses: Responses) -> Cause:
    own, base, affected = responses.own, responses.base, np.flatnonzero(responses.affected)
    evidence = f"At step {responses.step}, {len(affected):,} of {len(own):,} responses {responses.description}."
    examples = [
        ResponsePair(own["problem_id"][n], own["question"][n], base["response"][n], own["response"][n])
        for n in affected[:_MOST_EXAMPLES]
    ]
    return Cause(causes.FORMAT if responses.is_of_format else causes.RUN_ON, evidence, examples)


def cause_of_worse_likelihood(task: ScoredTexts, step: int) -> Cause:
    """No response is written, so none says why."""
    place = list(task.steps).index(step)
    bits = task.nats / np.log(2) / task.sizes[:, None]
    rises = task.nats[:, place] - task.nats[:, 0]
    examples = [
        ResponsePair(task.ids[n], task.texts[n], *(f"{bits[n, at]:.2f} bits per byte" for at in (0, place)))
        for n in np.argsort(bits[:, 0] - bits[:, place], kind="stable")[:_MOST_EXAMPLES]
    ]
    at_first_token = (task.first_nats[:, place] - task.first_nats[:, 0]).sum() / rises.sum()
    if at_first_token > 0.5 and task.tokens[:, 0].mean() > 4:
        evidence = f"{min(at_first_token, 1):.0%} of the rise is at the first token, so it would begin in another way."
        return Cause(causes.FORMAT, evidence, examples)
    evidence = (
        f"{int((rises > 0).sum()):,} of {len(rises):,} texts became less likely, and the right tokens fell in rank, "
        "so it is more than a change of confidence."
    )
    return Cause(causes.UNKNOWN, evidence, examples)
