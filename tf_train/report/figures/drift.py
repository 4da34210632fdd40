"""Likelihood and drift, by training step."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_train.analysis.comparison import Comparison
from tf_train.report.figures.step_axis import Curve, draw_curve, finish_steps, mark
from tf_train.report.figures.style import (
    BLUE,
    GREY,
    RED,
    as_percent,
    legend_labels,
    looks,
    panels,
    set_title,
    shared_legend,
)
from tf_train.report.wording import interval_name

_DRIFT_PANELS = {  # the title and the unit of each column
    "kl": ("KL from the base", "KL, in nats per token"),
    "first_token_kl": ("KL at the first token", "KL, in nats"),
    "affected": ("Responses taken over", "of responses"),
}


def likelihood_panel(axes: Axes, comparison: Comparison, task: str) -> None:
    """The band is the interval of the change from the base."""
    table = comparison.main.likelihood
    rows = table[table["task"] == task]
    base = rows["bits_per_byte"] - rows["change"]
    rows = rows.assign(low=base + rows["low"], high=base + rows["high"])
    series = Curve("bits_per_byte", BLUE, "o", band_label=interval_name(rows))
    draw_curve(axes, rows, series, comparison.own_advised_step)
    if rows["step"].iloc[0] == 0:
        axes.axhline(rows["bits_per_byte"].iloc[0], color=GREY, linestyle="--", linewidth=1, label="base model")
    _cross(axes, rows, "bits_per_byte", rows["verdict"] == "worse", "worse than the base", "P")
    axes.set(label=task, ylabel=f"bits per byte (n = {rows['texts'].iloc[0]:,})\nlower is better")
    set_title(axes, task)
    axes.grid(axis="y")
    finish_steps(axes, rows)


def drift_figure(comparison: Comparison, tasks: Sequence[str]) -> Figure:
    table = comparison.main.drift
    columns = [column for column in _DRIFT_PANELS if column in table and table[column].notna().any()]
    figure, all_axes = panels(len(columns), height=2.8)
    for axes, column in zip(all_axes, columns, strict=True):
        drift_panel(axes, comparison, tasks, column)
    shared_legend(figure)
    return figure


def drift_panel(axes: Axes, comparison: Comparison, tasks: Sequence[str], column: str = "kl") -> None:
    table = comparison.main.drift
    bounds = f"{column}_low", f"{column}_high"
    for task, label, look in zip(tasks, legend_labels(tasks), looks(), strict=False):
        rows = table[table["task"] == task]
        series = Curve(column, *look, label if len(tasks) > 1 else None, bounds)
        draw_curve(axes, rows, series, comparison.own_advised_step)
        _cross(axes, rows, column, rows["takeover"], "takeover", "X")
    title, unit = _DRIFT_PANELS[column]
    set_title(axes, title)
    axes.set(label=tasks[0] if column == ("affected" if "affected" in table else "kl") else "", ylabel=unit)
    finish_steps(axes, table)
    as_percent(axes) if column == "affected" else axes.grid(axis="y")


def _cross(axes: Axes, rows: pd.DataFrame, column: str, chosen: pd.Series, label: str, marker: str) -> None:
    size = 8 if len(rows) <= 40 else 3
    mark(axes, rows, column, rows.loc[chosen, "step"].tolist(), label, marker=marker, color=RED, markersize=size)
