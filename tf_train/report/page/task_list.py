"""The page's list of tasks: a row for each, with its verdict, its numbers and a small curve."""

import math
from dataclasses import dataclass

import numpy as np

from tf_train.analysis.losses import TaskSummary
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import Series
from tf_train.report.arrangement import needs_log_axis
from tf_train.report.describe import bounds, size, value

_CURVE_WIDTH, _CURVE_HEIGHT = 100, 24
_LEAST_RANGE = 0.1  # of a small curve's height, so that noise does not fill it


@dataclass(frozen=True)
class TaskRow:
    summary: TaskSummary
    before: str
    after: str
    change: str
    interval: str
    curve: str  # the points of an SVG polyline
    linear: str  # the same on a linear axis, where that has a logarithmic one
    span: str  # what the curve runs over
    fall: float  # from its peak to its end
    saved: dict[str, object]  # as summary.csv names them


def task_rows(analysis: RunAnalysis) -> list[TaskRow]:
    rows = []
    for each in analysis.summaries:
        change, series = each.change, each.change.series
        interval = bounds(change) + f" ({change.confidence:.0%})" * (change.confidence != 0.95)
        means = {step: series.means[step] for step in analysis.series.line(series)}
        is_log = needs_log_axis(np.array(list(means)))
        curve, linear = _polyline(means, is_log), _polyline(means, False) if is_log else ""
        ends = value(series, change.before), value(series, change.after)
        written = size(change) if curve else "-", (curve and interval) or "-"
        rows.append(TaskRow(each, *ends, *written, curve, linear, *_course(series, means), _saved(each)))
    return rows


def _course(series: Series, means: dict[int, float]) -> tuple[str, float]:
    if not means:
        return "", 0.0
    peak, last = max(means, key=lambda step: series.direction * means[step]), max(means)
    span = f"from step {min(means):,} to {last:,}. Its best is {value(series, means[peak])}, at step {peak:,}"
    return span, series.direction * (means[peak] - means[last])


def _saved(summary: TaskSummary) -> dict[str, object]:
    change = summary.change
    numbers = {name: getattr(change, name) for name in ("before", "after", "change", "low", "high", "confidence")}
    names = {"task": summary.task, "group": summary.group, "verdict": summary.verdict, "metric": change.series.metric}
    return names | {name: float(each) if math.isfinite(each) else None for name, each in numbers.items()}


def _polyline(curve: dict[int, float], is_log: bool) -> str:
    if len(curve) < 2:
        return ""
    steps, values = np.array(list(curve.items()), float).T
    across = np.log1p(steps) if is_log else steps
    xs = 1 + (_CURVE_WIDTH - 2) * (across - across[0]) / np.ptp(across)
    middle, height = (values.max() + values.min()) / 2, max(np.ptp(values), _LEAST_RANGE)
    ys = _CURVE_HEIGHT / 2 - (_CURVE_HEIGHT - 4) * (values - middle) / height
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
