"""What training did to each task from start to end, and on the way.

The report's answer, its first figure and its list of tasks are all made from these, so they cannot disagree.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd

from tf_train.analysis.causes import Cause
from tf_train.analysis.losses import Loss, pass_at_k
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.terms import (
    FELL_AND_RECOVERED,
    FELL_FROM_A_PEAK,
    GAINED,
    HELD,
    LOST,
    NO_TAKEOVER,
    NOT_TESTED,
    RECALIBRATED,
    RECOVERED_SHARE,
    TOO_CLOSE,
)

ACCURACY, LIKELIHOOD, DRIFT, DIVERSITY = "accuracy", "likelihood", "drift", "diversity"
_VERDICTS = {
    **dict.fromkeys(["improved", "better"], GAINED),
    **dict.fromkeys(["degraded", "worse"], LOST),
    **{"stable": HELD, "inconclusive": TOO_CLOSE, "recalibrated": RECALIBRATED},
}


@dataclass(frozen=True)
class Dip:
    """An established fall from one checkpoint to a later one."""

    peak_step: int
    peak: float
    trough_step: int
    trough: float
    is_recovered: bool


@dataclass(frozen=True)
class TaskSummary:
    task: str
    measure: str
    metric: str
    verdict: str
    from_step: int
    to_step: int  # the last that was trained, and so never a blend
    before: float
    after: float
    low: float = math.nan  # of after - before
    high: float = math.nan
    confidence: float = 0.95
    p_value: float = math.nan
    problems: float = math.nan
    group: str | None = None
    dip: Dip | None = None
    loss: Loss | None = None  # when and why, where that can be looked for

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def on_the_way(self) -> str:
        """Of a task that is lost, the verdict says it all."""
        if not self.dip or self.verdict == LOST:
            return ""
        return FELL_AND_RECOVERED if self.dip.is_recovered else FELL_FROM_A_PEAK

    @property
    def size(self) -> float:
        """Of its change, on a scale that can roughly order tasks of different measures. A takeover is the largest."""
        if self.measure == DRIFT:
            return math.inf if self.loss else 0.0
        return abs(self.change) / (self.before or 1) if self.measure == LIKELIHOOD else abs(self.change)


def task_summaries(analysis: RunAnalysis) -> list[TaskSummary]:
    """The target first. Then what was lost, what fell on the way, what was gained and the rest, the largest first."""

    def rank(each: TaskSummary) -> tuple[object, ...]:
        if each.task == analysis.target and each.verdict == GAINED:
            return False, False, each.measure != ACCURACY
        fall = abs(each.dip.peak - each.dip.trough) if each.dip and each.on_the_way else 0
        return bool(each.group), True, each.verdict != LOST, -fall, each.verdict != GAINED, -each.size

    found = [*_accuracy(analysis), *_diversity(analysis), *_likelihood(analysis), *_drift(analysis)]
    return sorted((replace(each, group=analysis.group_of.get(each.task)) for each in found), key=rank)


def summary_table(summaries: Sequence[TaskSummary]) -> pd.DataFrame:
    plain = ("task", "measure", "metric", "verdict", "from_step", "to_step", "before", "after", "change", "low", "high")
    rows = []
    for each in summaries:
        row = {name: getattr(each, name) for name in (*plain, "confidence", "p_value", "problems", "group")}
        dip = asdict(each.dip) if each.dip else {}
        row |= {"on_the_way": each.on_the_way}
        row |= {name: dip.get(name) for name in ("peak_step", "peak", "trough_step", "trough")}
        cause: Cause | None = each.loss.cause if each.loss else None
        rows.append(row | {"first_step": each.loss and each.loss.first_step, "cause": cause and cause.name})
    steps = dict.fromkeys(["peak_step", "trough_step", "first_step"], "Int64")
    return pd.DataFrame(rows).astype(steps | {"peak": float, "trough": float}) if rows else pd.DataFrame()


def _trained_curves(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for task, rows in table[table["kind"] != "blend"].groupby("task") if len(table) else ():
        yield str(task), rows.set_index("step", drop=False).sort_index()


def _accuracy(analysis: RunAnalysis) -> Iterator[TaskSummary]:
    tested = {row.task: row for row in analysis.whole_run.itertuples()}
    for task, curve in _trained_curves(analysis.accuracy):
        shares = curve["accuracy"]
        if (row := tested.get(task)) is None:
            ends = int(shares.index[0]), int(shares.index[-1]), shares.iloc[0], shares.iloc[-1]
            problems = curve["problems"].iloc[0]
            yield TaskSummary(task, ACCURACY, analysis.metric(task), NOT_TESTED, *ends, problems=problems)
            continue
        ends = int(row.from_step), int(row.to_step), row.before, row.after
        summary = TaskSummary(task, ACCURACY, analysis.metric(task), _VERDICTS[row.verdict], *ends)
        own = [loss for loss in analysis.losses if (loss.task, loss.measure) == (task, ACCURACY)]
        yield replace(
            summary,
            **{name: getattr(row, name) for name in ("low", "high", "confidence", "p_value", "problems")},
            dip=_largest_dip(analysis, task, shares, row.after),
            loss=max(own, key=lambda loss: shares[loss.from_step] - shares[loss.at_step], default=None),
        )


def _largest_dip(analysis: RunAnalysis, task: str, shares: pd.Series, final: float) -> Dip | None:
    """Among the task's degraded phases, and its decline from a peak."""
    ends = [(row.from_step, row.to_step) for row in _of(analysis.trained_phases, task) if row.verdict == "degraded"]
    ends += [(row.peak_step, row.trough_step) for row in _of(analysis.turning_points, task) if row.declined]
    if not ends:
        return None
    start, end = max(ends, key=lambda pair: shares[pair[0]] - shares[pair[1]])
    peak, trough = shares[start], shares[end]
    return Dip(int(start), peak, int(end), trough, final - trough >= RECOVERED_SHARE * (peak - trough) - 1e-12)


def _of(table: pd.DataFrame, task: str) -> list[Any]:
    return list(table[table["task"] == task].itertuples()) if len(table) else []


def _diversity(analysis: RunAnalysis) -> Iterator[TaskSummary]:
    for loss in analysis.losses:
        if loss.measure.startswith("pass@") and (grid := analysis.grid(loss.task)):
            before, after = (float(pass_at_k(grid, place).mean()) for place in (0, grid.line[-1]))
            ends = 0, loss.at_step, before, after
            metric = loss.measure.capitalize()
            yield TaskSummary(loss.task, DIVERSITY, metric, LOST, *ends, problems=len(grid.problems), loss=loss)


def _likelihood(analysis: RunAnalysis) -> Iterator[TaskSummary]:
    for task, curve in _trained_curves(analysis.likelihood):
        bits, last = curve["bits_per_byte"], curve.iloc[-1]
        verdict = _VERDICTS.get(last["verdict"], NOT_TESTED) if last["step"] else NOT_TESTED
        ends = int(bits.index[0]), int(bits.index[-1]), bits.iloc[0], bits.iloc[-1]
        summary = TaskSummary(task, LIKELIHOOD, "bits per byte", verdict, *ends, problems=last["texts"])
        if verdict != NOT_TESTED:
            summary = replace(summary, **{name: last[name] for name in ("low", "high", "confidence", "p_value")})
        if loss := _loss_in_training(analysis, task, LIKELIHOOD):
            worst = int(bits[curve["verdict"] == "worse"].idxmax())
            is_recovered = bits[worst] - summary.after >= RECOVERED_SHARE * (bits[worst] - summary.before)
            summary = replace(summary, loss=loss, dip=Dip(0, summary.before, worst, bits[worst], is_recovered))
        yield summary


def _drift(analysis: RunAnalysis) -> Iterator[TaskSummary]:
    for task, curve in _trained_curves(analysis.drift):
        last = curve.iloc[-1]
        was_read = last["step"] and pd.notna(last.get("signs"))
        verdict = LOST if last["takeover"] else NO_TAKEOVER if was_read else NOT_TESTED
        ends = 0, int(last["step"]), 0.0, last["kl"], last["kl_low"], last["kl_high"]
        summary = TaskSummary(task, DRIFT, "KL", verdict, *ends, problems=last["prompts"])
        if loss := _loss_in_training(analysis, task, "takeover"):
            taken = int(curve.index[curve["takeover"]][-1])
            summary = replace(summary, loss=loss, dip=Dip(0, 0.0, taken, curve["kl"][taken], verdict != LOST))
        yield summary


def _loss_in_training(analysis: RunAnalysis, task: str, measure: str) -> Loss | None:
    """Blends come last, so one that only a blend shows has a blend for its first step."""
    own = (loss for loss in analysis.losses if (loss.task, loss.measure) == (task, measure))
    return next((loss for loss in own if loss.first_step not in analysis.blend_steps), None)
