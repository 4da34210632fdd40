"""An axis of training steps: its scale, its phases, the advised checkpoint, and the blends beside it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FixedLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from tf_train.report.arrangement import needs_log_axis
from tf_train.report.figures.style import GREY, short

_MOST_PHASES, _MOST_BLEND_LABELS = 12, 4
_CHARACTERS_ACROSS = 30
ADVISED: dict[str, Any] = {  # a ring, which leaves the point itself in sight
    **{"label": "advised checkpoint", "marker": "o", "markersize": 13, "zorder": 5, "clip_on": False},
    **{"markerfacecolor": "none", "markeredgecolor": "black", "markeredgewidth": 1.8},
}


@dataclass(frozen=True)
class Curve:
    """One column of a table that has a row for each step, and how it is drawn."""

    column: str
    colour: str
    marker: str
    label: str | None = None
    bounds: tuple[str, str] | None = ("low", "high")
    band_label: str | None = "95% interval"


def draw_curve(axes: Axes, rows: pd.DataFrame, series: Curve, advised: int | None = None) -> None:
    """A blend is no amount of training, so it stands beside the axis of steps, at its weight."""
    rows = rows.replace([np.inf, -np.inf], np.nan)
    line, blends = rows[rows["kind"] != "blend"], rows[rows["kind"] == "blend"]
    look: dict[str, Any] = {"color": series.colour, "marker": series.marker}
    size = 4.5 if len(line) <= 20 else 2.5 if len(line) <= 60 else 0
    axes.plot(line["step"], line[series.column], markersize=size, label=series.label, **look)
    if series.bounds:
        low, high = (line[each].astype(float) for each in series.bounds)
        if low.notna().any():
            axes.fill_between(line["step"], low, high, color=series.colour, alpha=0.14, lw=0, label=series.band_label)
        if len(line) == 1:
            axes.vlines(line["step"], low, high, color=series.colour, alpha=0.14, linewidth=12)
    if len(blends):
        strip = _blend_strip(axes, blends)
        strip.plot(range(len(blends)), blends[series.column], linestyle="none", markersize=4.5, **look)
        if series.bounds:
            low, high = (blends[each].astype(float) for each in series.bounds)
            strip.vlines(range(len(blends)), low, high, color=series.colour, alpha=0.14, linewidth=7)
    mark(axes, rows, series.column, [advised], **ADVISED)


def mark(axes: Axes, rows: pd.DataFrame, column: str, steps: Collection[object], label: str, **look: Any) -> None:
    """Some of the points that `draw_curve` drew from `rows`."""
    line, blends = rows[rows["kind"] != "blend"], rows[rows["kind"] == "blend"]
    if len(own := line[line["step"].isin(steps)]):
        axes.plot(own["step"], own[column], linestyle="none", label=label, **look)
    if len(places := np.flatnonzero(blends["step"].isin(steps))):
        _blend_strip(axes, blends).plot(places, blends[column].iloc[places], linestyle="none", label=label, **look)


def _blend_strip(axes: Axes, blends: pd.DataFrame) -> Axes:
    if axes.child_axes:
        return axes.child_axes[0]  # type: ignore[return-value]
    inches_to_the_right = axes.figure.dpi_scale_trans + ScaledTranslation(1, 0, axes.transAxes)  # type: ignore[arg-type]
    place = blended_transform_factory(inches_to_the_right, axes.transAxes)
    width = 0.3 + 0.13 * min(len(blends), _MOST_BLEND_LABELS)
    strip = axes.inset_axes((0.16, 0, width, 1), transform=place, sharey=axes)
    weights = blends["weight"] if "weight" in blends else [np.nan] * len(blends)
    pairs = zip(weights, blends["step"], strict=True)
    names = [f"step {step}" if np.isnan(weight) else f"{weight:g}".removeprefix("0") for weight, step in pairs]
    places = range(0, len(blends), -(-len(blends) // _MOST_BLEND_LABELS))
    strip.set(xlim=(-0.6, len(blends) - 0.4), xlabel="blend")
    strip.set_xticks(places, [names[place] for place in places], size=8, rotation=90 * (len(places) > 2))
    strip.tick_params(axis="y", left=False, labelleft=False)
    strip.grid(axis="y")
    return strip


def finish_steps(axes: Axes, rows: pd.DataFrame, with_phases: bool = True) -> None:
    """Call it once the curves are drawn."""
    rows = rows[rows["kind"] != "blend"] if "kind" in rows else rows
    rows = rows[rows["step"] > 0].drop_duplicates("step").sort_values("step")
    steps = rows["step"].to_numpy(float)
    if needs_log_axis(steps):
        powers = 10.0 ** np.arange(np.ceil(np.log10(steps[0])), np.floor(np.log10(steps[-1])) + 1)
        axes.set_xscale("symlog", linthresh=steps[0], linscale=0.7)
        axes.set(xlabel="training step (log scale)", xlim=(-0.3 * steps[0], 1.4 * steps[-1]))
        axes.xaxis.set(major_locator=FixedLocator([0, *powers[:: -(-len(powers) // 6)]]), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.set_xlabel("training step")
        axes.xaxis.set_major_locator(MaxNLocator(4 if axes.child_axes else 5, integer=True, min_n_ticks=1))
        if axes.get_xlim()[1] >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if with_phases:
        _shade_phases(axes, rows)


def _shade_phases(axes: Axes, rows: pd.DataFrame) -> None:
    ends = rows[rows["phase"] != rows["phase"].shift(-1)]
    if not 1 < len(ends) <= _MOST_PHASES:
        return
    low, high = axes.get_ylim()
    axes.set(xlim=axes.get_xlim(), ylim=(low, high + 0.17 * (high - low)))  # room for the names, above the curves
    to_share = axes.transScale + axes.transLimits
    for number, (start, end, phase) in enumerate(zip([0, *ends["step"]], ends["step"], ends["phase"], strict=False)):
        axes.axvspan(start, end, color="#000000", alpha=0.055 * (number % 2 == 0), linewidth=0)
        left, right = to_share.transform([(start, low), (end, low)])[:, 0]
        if (room := int((right - left) * _CHARACTERS_ACROSS * (0.7 if axes.child_axes else 1))) >= min(len(phase), 5):
            place: dict[str, Any] = {"transform": axes.transAxes, "ha": "center", "va": "top"}
            axes.text((left + right) / 2, 0.985, short(phase, room), color=GREY, size=9, **place)
