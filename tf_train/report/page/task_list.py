"""The page's list of tasks: a row for each, with its verdict, its numbers and a small curve."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.report.comparison import Comparison
from tf_train.report.figures.step_axis import needs_log_axis
from tf_train.report.task_summary import ACCURACY, DIVERSITY, DRIFT, LIKELIHOOD, TaskSummary
from tf_train.report.wording import interval, percent, points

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
    sort_change: float  # above 0 where it got better


def task_rows(comparison: Comparison) -> list[TaskRow]:
    analysis = comparison.main
    tables = {
        ACCURACY: (analysis.accuracy, "accuracy"),
        LIKELIHOOD: (analysis.likelihood, "bits_per_byte"),
        DRIFT: (analysis.drift, "kl"),
    }
    curves = {
        (task, measure): rows.set_index("step")[column]
        for measure, (table, column) in tables.items()
        if len(table)
        for task, rows in table[table["kind"] != "blend"].groupby("task")
    }
    return [_row(each, _polyline(curves.get((each.task, each.measure)))) for each in comparison.summaries]


def _row(each: TaskSummary, curve: str) -> TaskRow:
    has_change, has_interval = each.from_step != each.to_step, math.isfinite(each.high)
    if each.measure in (ACCURACY, DIVERSITY):
        ends, better = (percent(each.before), percent(each.after)), each.change
        change, bounds = f"{points(each.change)} points", interval(each.low, each.high)
    elif each.measure == LIKELIHOOD:
        ends, better = (f"{each.before:.3f}", f"{each.after:.3f}"), -each.change / each.before
        change, bounds = f"{-better:+z.1%}", f"{each.low / each.before:+z.1%} to {each.high / each.before:+z.1%}"
    else:
        ends, better = ("0.000", f"{each.after:z.3f}"), -each.after
        change, bounds = f"{each.after:+z.3f}", f"{each.low:+z.3f} to {each.high:+z.3f}"
    if each.confidence != 0.95:
        bounds += f" ({each.confidence:.0%})"
    return TaskRow(each, *ends, change if has_change else "-", bounds if has_interval else "-", curve, better)


def _polyline(curve: pd.Series | None) -> str:
    if curve is None or len(curve) < 2:
        return ""
    steps, values = curve.index.to_numpy(float), curve.to_numpy(float)
    across = np.log1p(steps) if needs_log_axis(steps) else steps
    xs = 1 + (_CURVE_WIDTH - 2) * (across - across[0]) / np.ptp(across)
    middle, height = (values.max() + values.min()) / 2, max(np.ptp(values), _LEAST_RANGE)
    ys = _CURVE_HEIGHT / 2 - (_CURVE_HEIGHT - 4) * (values - middle) / height
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
