"""Every loss that a run shows, with its first step and its cause, and what training did to each task in all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tf_train.analysis.causes import (
    Cause,
    cause_of_less_diversity,
    cause_of_takeover,
    cause_of_worse_likelihood,
    causes_of_falls,
)
from tf_train.analysis.change import FAIL, GAINED, HELD, LOST, NOT_TESTED, TOO_CLOSE, Change
from tf_train.analysis.phases import RECOVERED_SHARE, TurningPoints, declines
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY, DIVERSITY, KL, LIKELIHOOD, TAKEOVER, Series
from tf_train.analysis.stored_run import StoredRun
from tf_train.results.store import OutcomeStore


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


def find_losses(stored: StoredRun, turns: Sequence[TurningPoints]) -> list[Loss]:
    run = stored.series

    def falls_in(measure: str) -> list[Change]:
        return [fall for each in run.main(measure) if each.is_paired for fall in falls(run, each, turns)]

    written, texts = {(e.task, e.step): e for e in stored.responses}, {each.task: each for each in stored.texts}
    in_accuracy = falls_in(ACCURACY)
    found = [
        *((each, cause_of_takeover(written[each.task, each.to_step])) for each in falls_in(TAKEOVER)),
        *zip(in_accuracy, causes_of_falls(in_accuracy, OutcomeStore(stored.run)), strict=True),
        *((each, cause_of_less_diversity(each, run.series[each.task, ACCURACY])) for each in falls_in(DIVERSITY)),
        *((each, cause_of_worse_likelihood(texts[each.task], each.to_step)) for each in falls_in(LIKELIHOOD)),
    ]
    return [Loss.of(run, fall, cause) for fall, cause in found]


def loss_table(losses: Sequence[Loss]) -> pd.DataFrame:
    return pd.DataFrame(
        {"task": loss.fall.task, "measure": loss.measure, "from_step": loss.fall.from_step}
        | {"first_step": loss.first_step, "at_step": loss.fall.to_step}
        | {"cause": loss.cause.name, "evidence": loss.cause.evidence}
        | {"examples": " ".join(each.problem_id for each in loss.cause.examples)}
        for loss in losses
    )


def falls(run: RunSeries, series: Series, turns: Sequence[TurningPoints]) -> list[Change]:
    """The established falls that tell a series' story, each once."""
    whole = [change] if (change := run.whole_run(series)).verdict == LOST else []
    if series.measure == DIVERSITY:  # where one try is worse too, that is the loss
        return [] if run.whole_run(run.series[series.task, ACCURACY]).verdict == LOST else whole
    if series.measure == ACCURACY:
        phases = (run.change(series, span.start, span.end) for span in run.spans(series) if not span.blend)
        return [each for each in phases if each.verdict == LOST] or whole or declines(series, turns)
    # The worst step against the base. Unless its check fails, it must allow for the search over the steps.
    later = series.steps[:0:-1]
    lost = (each for each in (run.change(series, 0, step) for step in later) if each.verdict == LOST)
    whole += [
        each for each in lost if each.status == FAIL or run.change(series, 0, each.to_step, len(later)).verdict == LOST
    ]
    return sorted(whole, key=lambda each: (each.to_step in run.blend_steps, each.gain))[:1]


FELL_FROM_A_PEAK, FELL_AND_RECOVERED, NO_TAKEOVER = "fell from a peak", "fell and recovered", "no takeover"
DRIFT = "drift"


@dataclass(frozen=True)
class TaskSummary:
    change: Change  # to the last step that was trained, and so never to a blend
    status: str  # of its check, where it is one
    dip: Change | None = None  # its largest established fall
    loss: Loss | None = None  # when and why, where that can be looked for

    @property
    def task(self) -> str:
        return self.change.task

    @property
    def group(self) -> str | None:
        return self.change.series.group

    @property
    def measure(self) -> str:
        return DRIFT if self.change.measure in (TAKEOVER, KL) else self.change.measure

    @property
    def verdict(self) -> str:
        """In the words of summary.csv. A KL says how far a model has moved, and not whether that is bad."""
        change = self.change
        if change.measure == TAKEOVER and change.verdict in (HELD, TOO_CLOSE) and not change.is_beyond_margin:
            return NO_TAKEOVER
        return NOT_TESTED if change.measure == KL else change.verdict

    @property
    def on_the_way(self) -> str:
        """Of a task that is lost, the verdict says it all."""
        if not self.dip or self.verdict == LOST:
            return ""
        made_up = (self.dip.after - self.change.after) / self.dip.change
        return FELL_AND_RECOVERED if made_up >= RECOVERED_SHARE - 1e-12 else FELL_FROM_A_PEAK


def task_summaries(
    run: RunSeries, losses: Sequence[Loss], turns: Sequence[TurningPoints], target: str | None
) -> list[TaskSummary]:
    """The target first. Then what was lost, what fell on the way, what was gained and the rest, the largest first."""
    found = []
    for series in run.of(ACCURACY, DIVERSITY, LIKELIHOOD, TAKEOVER, KL):
        own = [each for each in losses if each.fall.series is series and each.fall.to_step not in run.blend_steps]
        has_takeover_rate = (series.task, TAKEOVER) in run.series
        if (series.measure == DIVERSITY and not own) or (series.measure == KL and has_takeover_rate):
            continue
        dip = min([*(each.fall for each in own), *declines(series, turns)], key=lambda each: each.gain, default=None)
        loss = min(own, key=lambda each: each.fall.gain, default=None)
        change = run.whole_run(series)
        check = run.check(series, change.to_step) if series in run.checked else None
        change = check if check and check.series.side and check.status == FAIL else change
        found.append(TaskSummary(change, check.status if check else "", dip, loss))

    def rank(each: TaskSummary) -> tuple[object, ...]:
        if each.task == target and each.verdict == GAINED:
            return False, False, each.measure != ACCURACY
        size = abs(each.change.gain) if each.measure != DRIFT else math.inf if each.loss else 0.0
        fall = each.dip.gain if each.dip and each.on_the_way else 0
        return bool(each.group), True, each.verdict != LOST, fall, each.verdict != GAINED, -size

    return sorted(found, key=rank)


def summary_table(summaries: Sequence[TaskSummary]) -> pd.DataFrame:
    plain = ("from_step", "to_step", "before", "after", "change", "low", "high", "confidence", "p_value")
    of_dip = {"peak_step": "from_step", "peak": "before", "trough_step": "to_step", "trough": "after"}
    rows = [
        {"task": each.task, "measure": each.measure, "metric": each.change.series.metric, "verdict": each.verdict}
        | {name: getattr(each.change, name) for name in plain}
        | {"problems": each.change.compared.count, "group": each.group, "on_the_way": each.on_the_way}
        | {column: getattr(each.dip, name, None) for column, name in of_dip.items()}
        | {"first_step": each.loss and each.loss.first_step, "cause": each.loss and each.loss.cause.name}
        | {"status": each.status, "overlapping": each.change.series.overlapping, "doubt": each.change.doubt}
        | {"side": each.change.series.side}
        for each in summaries
    ]
    steps = dict.fromkeys(["peak_step", "trough_step", "first_step"], "Int64")
    return pd.DataFrame(rows).astype(steps | {"peak": float, "trough": float}) if rows else pd.DataFrame()
