"""Gain against loss, for every checkpoint of every run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tf_train.analysis.advice import GAIN_TO_KEEP
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.equal_gain import LOSS_TO_ALLOW
from tf_train.analysis.remedies import Remedies, on_frontier
from tf_train.report.figures.step_axis import ADVISED
from tf_train.report.figures.style import GREEN, GREY, legend_labels, looks, panels, set_title, shared_legend, short

_AXES = {  # the title, the unit, and the factor to it
    "kl": ("KL from the base", "nats per token", 1),
    "first_token_kl": ("KL at the first token", "nats", 1),
    "bits_per_byte_rise": ("Rise in bits per byte", "%", 100),
    "accuracy_fall": ("Fall in accuracy", "points", 100),
}
_MOST_INTERVALS = 20  # more would hide the points


def frontier_figure(comparison: Comparison, measures: Sequence[str]) -> Figure | None:
    if not (measures and (remedies := comparison.remedies)):
        return None
    figure, all_axes = panels(len(measures), width=4.1 if len(measures) == 3 else 5.4, height=3.8)
    table = remedies.checkpoints.replace([np.inf, -np.inf], np.nan)
    gain = "gain on {}, in points" if remedies.advice.target.is_share else "gain on {}: fall in bits per byte, in %"
    for axes, measure in zip(all_axes, measures, strict=True):
        title, unit, factor = _AXES[measure]
        points = table[["run", "step", "recipe", "weight", "ruled_out_for", "advised"]].copy()
        for end in ("", "_low", "_high"):
            points[f"x{end}"], points[f"y{end}"] = 100 * table[f"gain{end}"], factor * table[f"{measure}{end}"]
        points["on_frontier"] = on_frontier(points["x"].to_numpy(), points["y"].to_numpy())
        _recipes(axes, remedies, points)
        _marks(axes, points)
        _goal(axes, 100 * remedies.plain_final(), factor * remedies.plain_final(measure))
        tasks = [each.task for each in remedies.losses[measure]]
        set_title(axes, f"{title}: {tasks[0] if len(tasks) == 1 else f'mean of {len(tasks)} tasks'}")
        axes.set(xlabel=gain.format(short(remedies.advice.target.task, 20)), ylabel=f"loss, in {unit}")
        axes.grid()
    shared_legend(figure)
    return figure


def _recipes(axes: Axes, remedies: Remedies, points: pd.DataFrame) -> None:
    by_place, labels = points.set_index(["run", "step"]), legend_labels(each.name for each in remedies.recipes)
    last = [(line.run, line.steps[-1]) for recipe in remedies.recipes for line in recipe.lines]
    by_place["has_interval"] = by_place["on_frontier"] | by_place["advised"] | (len(points) <= _MOST_INTERVALS)
    by_place.loc[last, "has_interval"] = True
    for recipe, label, (colour, marker) in zip(remedies.recipes, labels, looks(), strict=False):
        for line in recipe.lines:
            way = by_place.loc[[(line.run, step) for step in line.steps[1:]]]
            axes.plot([0, *way["x"]], [0, *way["y"]], color=colour, linewidth=0.9, alpha=0.55)
        own = by_place[by_place["recipe"] == recipe.name]
        passing, size = own["ruled_out_for"] == "", 5.5 if len(points) <= 100 else 3
        look: dict[str, Any] = {"color": colour, "marker": marker, "markersize": size, "linestyle": "none", "zorder": 3}
        weights = ", ".join(f"{weight:g}" for weight in sorted(set(own["weight"].dropna()), reverse=True))
        axes.plot(own["x"][passing], own["y"][passing], label=f"{label} ({weights})" if weights else label, **look)
        axes.plot(own["x"][~passing], own["y"][~passing], markerfacecolor="white", **look)
        bars = own[own["has_interval"]]
        axes.hlines(bars["y"], bars["x_low"], bars["x_high"], color=colour, alpha=0.16, linewidth=2.5)
        axes.vlines(bars["x"], bars["y_low"], bars["y_high"], color=colour, alpha=0.16, linewidth=2.5)


def _marks(axes: Axes, points: pd.DataFrame) -> None:
    edge, advised = points[points["on_frontier"]].sort_values("x"), points[points["advised"]]
    axes.plot(edge["x"], edge["y"], "--", color="black", linewidth=1.1, label="frontier", zorder=2.5)
    axes.plot(0, 0, "+", color="black", markersize=9, label="base model")
    axes.plot([], [], color=GREY, alpha=0.25, linewidth=2.5, label="95% interval")
    if (points["ruled_out_for"] != "").any():
        axes.plot([], [], "o", color=GREY, markerfacecolor="white", markersize=5.5, label="ruled out")
    if len(advised):
        axes.plot(advised["x"], advised["y"], linestyle="none", **ADVISED)


def _goal(axes: Axes, gain: np.ndarray, loss: np.ndarray) -> None:
    """Each is the plain fine-tune's, with its bounds."""
    if gain[1] > 0 and loss[1] > 0:
        left, right, bottom = GAIN_TO_KEEP * gain[0], axes.get_xlim()[1], axes.get_ylim()[0]
        label = f"{GAIN_TO_KEEP:.0%} of gain, {LOSS_TO_ALLOW:.0%} of loss"
        area = Rectangle((left, bottom), right - left, LOSS_TO_ALLOW * loss[0] - bottom, label=label)
        area.set(color=GREEN, alpha=0.12, linewidth=0, zorder=0)
        axes.add_artist(area)
