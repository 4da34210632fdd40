"""What training did to each task from start to end, and on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tf_train.analysis.change import FAIL, GAINED, HELD, LOST, NOT_TESTED, TOO_CLOSE, Change
from tf_train.analysis.losses import Loss
from tf_train.analysis.recovery import RECOVERED_SHARE
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY, DIVERSITY, KL, LIKELIHOOD, TAKEOVER
from tf_train.analysis.turns import TurningPoints, declines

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
