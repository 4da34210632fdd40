"""Accuracy against training step, a panel for each task."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tf_train import atomic
from tf_train.terminal import printable

_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#666666"
_PANELS_ACROSS = 3
_MOST_STEP_TICKS = 9


def write_curve(accuracy: pd.DataFrame, path: Path) -> None:
    tasks = list(accuracy.groupby("task"))
    across = 2 if len(tasks) == 4 else min(len(tasks), _PANELS_ACROSS)
    down = math.ceil(len(tasks) / across)
    figure = Figure(figsize=(max(6, 4.2 * across), 3.2 * down + 0.5), layout="constrained")
    for place, (task, rows) in enumerate(tasks, 1):
        _draw(figure.add_subplot(down, across, place), str(task), rows)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with atomic.replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=150)


def _draw(axes: Axes, task: str, rows: pd.DataFrame) -> None:
    steps, few = rows["step"], len(rows) <= _MOST_STEP_TICKS
    line, blends = rows[rows["kind"] != "blend"], rows[rows["kind"] == "blend"]
    axes.plot(line["step"], line["accuracy"], color=_BLUE, marker="o", markersize=5 if few else 2, label="accuracy")
    band = line["step"], line["low"], line["high"]
    axes.fill_between(*band, color=_BLUE, alpha=0.15, linewidth=0, label="95% interval")
    if len(line) == 1:
        axes.vlines(*band, color=_BLUE, alpha=0.15, linewidth=12)
    if len(blends):
        axes.vlines(blends["step"], blends["low"], blends["high"], color=_ORANGE, alpha=0.3)
        axes.plot(blends["step"], blends["accuracy"], "D", color=_ORANGE, markersize=5, label="blend")
    _mark_phases(axes, rows)
    if steps.iloc[0] == 0:
        axes.axhline(rows["accuracy"].iloc[0], color=_GREY, linestyle="--", linewidth=1, label="base model")
    axes.set_title(f"{printable(task)} ({rows['problems'].iloc[0]:,} problems)", loc="left", parse_math=False)
    axes.set(xlabel="training step", ylabel="accuracy")
    if few and not steps.diff().min() < steps.max() / 15:  # unless the labels would collide
        axes.set_xticks(steps)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def _mark_phases(axes: Axes, rows: pd.DataFrame) -> None:
    ends = rows[rows["kind"] == "trained"].groupby("phase", sort=False)["step"].max()
    if len(ends) < 2:
        return
    axes.margins(y=0.15)
    for start, (phase, end) in zip([0, *ends], ends.items(), strict=False):
        label = axes.text((start + end) / 2, 0.98, printable(str(phase)), parse_math=False)
        label.set(transform=axes.get_xaxis_transform(), ha="center", va="top", color=_GREY, size=9)
        axes.axvline(end, color=_GREY, linewidth=0.6, alpha=0.6)
