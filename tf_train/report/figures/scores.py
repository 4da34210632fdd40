"""Figures of forgetting, Temporal Sampling, continual learning and the trade-off between tasks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from tf_train.analysis.comparison import Comparison
from tf_train.analysis.grid import Grid
from tf_train.analysis.phases import phase_matrix
from tf_train.report.arrangement import map_order
from tf_train.report.figures.step_axis import ADVISED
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
    short,
)
from tf_train.report.views import METRICS

_MAP_ROWS = 600


def forgetting_figure(forgetting: pd.DataFrame, tasks: Sequence[str]) -> Figure | None:
    if not len(rows := forgetting.set_index("task").loc[list(tasks)].query("checkpoints > 0").reset_index()):
        return None
    parts = {
        "Temporal forgetting": ("temporal_forgetting", "noise_floor"),
        "Right to wrong since the base": ("lost", "lost_noise_floor"),
    }
    parts = {title: names for title, names in parts.items() if rows[names[0]].notna().any()}
    figure, all_axes = panels(len(parts) + bool(rows["peak_drop"].notna().any()), height=1.0 + 0.42 * len(rows))
    places = np.arange(len(rows))
    for axes, (title, (score, floor)) in zip(all_axes, parts.items(), strict=False):
        axes.barh(places - 0.18, rows[score], 0.34, color=RED, label="measured")
        if rows[floor].notna().any():
            axes.barh(
                places + 0.18,
                rows[floor],
                0.34,
                color="#DDDDDD",
                edgecolor=GREY,
                hatch="////",
                linewidth=0,
                label="luck alone",
            )
        for place in places[rows[floor].isna()]:
            axes.text(0, place + 0.2, " luck not measured", va="center", color=GREY, size=8)
        axes.set_xlim(0, max(0.02, axes.get_xlim()[1]))
        set_title(axes, title)
    for axes in all_axes[len(parts) :]:
        errors = [rows["peak_drop"] - rows["peak_drop_low"], rows["peak_drop_high"] - rows["peak_drop"]]
        axes.errorbar(
            rows["peak_drop"], places, xerr=errors, fmt="o", color=BLUE, capsize=3, label="with its 95% interval"
        )
        axes.axvline(0, color=GREY, linewidth=1)
        set_title(axes, "Fall from each problem's best")
    for axes in all_axes:
        axes.set(yticks=places, yticklabels=[short(task, 16) for task in rows["task"]], ylim=(len(rows) - 0.4, -0.6))
        axes.xaxis.set(
            major_locator=MaxNLocator(3, steps=[1, 2, 5, 10]),
            major_formatter=FuncFormatter(lambda share, _: f"{round(100 * share, 2):g}%"),
        )
        axes.grid(axis="x")
    shared_legend(figure)
    return figure


def sampling_figure(table: pd.DataFrame, tasks: Sequence[str]) -> Figure | None:
    if not tasks:
        return None
    table = table[table["task"].isin(tasks)]
    metrics = [metric for metric in METRICS if metric in set(table["metric"])]
    figure, all_axes = panels(len(tasks) * len(metrics), across=len(metrics), height=2.8)
    shown = sorted({t for t in table["t"] if t & (t - 1) == 0} | {table["t"].max()})
    colours = colormaps["viridis"](np.linspace(0.8, 0.05, len(shown)))
    for axes, (task, metric) in zip(all_axes, ((task, metric) for task in tasks for metric in metrics), strict=True):
        own = table[(table["task"] == task) & (table["metric"] == metric)]
        # Between these, a curve zigzags with whose turn came last.
        own = own[own["k"].isin(2 ** np.arange(10)) | (own["k"] == own.groupby("t")["k"].transform("max"))]
        if own.empty:
            axes.set_visible(False)
            continue
        for t, colour, (_, marker) in zip(shown, colours, looks(), strict=False):
            rows = own[own["t"] == t]
            label = "the last checkpoint" if t == 1 else f"the {t} newest"
            axes.plot(rows["k"], rows["value"], color=colour, marker=marker, markersize=4.5, label=label)
        rows = own[own["t"] == 1]
        axes.plot(rows["k"], rows["best_single"], "--", color=RED, linewidth=1.2, label="one, picked on other problems")
        axes.set(xlabel="samples, k", ylabel=f"{METRICS[metric]}@k", xscale="log")
        set_title(axes, task)
        axes.xaxis.set(
            major_locator=FixedLocator(list(2 ** np.arange(10))), major_formatter=FuncFormatter(lambda k, _: f"{k:g}")
        )
        axes.xaxis.set_minor_locator(NullLocator())
        as_percent(axes)
    shared_legend(figure)
    return figure


def map_figure(grids: Sequence[Grid]) -> Figure | None:
    if not (grids := [grid for grid in grids if len(grid.line) > 1]):
        return None
    figure, all_axes = panels(len(grids), height=3.2)
    for axes, grid in zip(all_axes, grids, strict=True):
        order = map_order(grid)
        shown, steps = grid.solved[order[:: -(-len(order) // _MAP_ROWS)]][:, grid.line], grid.steps[grid.line]
        image = axes.imshow(shown, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="none")
        ticks = np.unique(
            np.linspace(0, len(steps) - 1, min(len(steps), 6 if steps[-1] < 1000 else 4)).round().astype(int)
        )
        label = f"{len(order):,} problems" if len(shown) == len(order) else f"{len(shown):,} of {len(order):,} problems"
        axes.set(xlabel="training step", ylabel=label, yticks=[], xticks=ticks, xticklabels=steps[ticks])
        set_title(axes, grid.task)
    figure.colorbar(image, ax=all_axes, format=PercentFormatter(1), label="samples right", shrink=0.8, aspect=30)
    return figure


def trade_off_figure(comparison: Comparison) -> Figure | None:
    table = comparison.trade_off
    if table.empty or table["retention"].isna().all():
        return None
    figure, (axes,) = panels(1, height=3.8)
    labels = legend_labels(comparison.names.values())
    for (key, analysis), label, (colour, marker) in zip(comparison.runs.items(), labels, looks(), strict=False):
        rows = table[(table["run"] == key) & ~table["step"].isin(analysis.blend_steps)]
        if rows.empty:
            continue
        gains, kept = 100 * rows["gain"], rows["retention"]
        axes.plot(gains, kept, color=colour, marker=marker, markersize=4, linewidth=1, label=label)
        axes.plot(gains.iloc[-1], kept.iloc[-1], color=colour, marker=marker, markersize=9)
        if (advised := np.array([(key, step) == comparison.advised for step in rows["step"]])).any():
            axes.plot(gains[advised], kept[advised], linestyle="none", **ADVISED)
    axes.plot([], [], "o", color=GREY, markersize=9, label="last checkpoint")
    axes.axhline(1, color=GREY, linewidth=0.8)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.margins(0.08)
    axes.set(title="Gain against retention", xlabel=f"gain on {short(table['target'].iloc[0])}, in points")
    axes.set_ylabel("other tasks, as a share of the base")
    as_percent(axes, can_pass_100=True)
    shared_legend(figure)
    return figure


_MOST_RUNS, _MOST_ACROSS = 4, 30


def continual_figure(comparison: Comparison) -> Figure | None:
    """Tasks stand in the order of their phases, so the diagonal has each just after it was trained."""
    runs = [(key, each) for key, each in comparison.runs.items() if each.continual][:_MOST_RUNS]
    if not runs:
        return None
    matrices = []
    for _, analysis in runs:
        matrix = phase_matrix(analysis.series)
        trained = [task for phase in matrix.index for task in analysis.trained_on[0].get(phase, ()) if task in matrix]
        matrices.append(matrix[list(dict.fromkeys([*trained, *matrix]))].iloc[-_MOST_ACROSS:, :_MOST_ACROSS])
    down, across = np.max([each.shape for each in matrices], 0)
    figure, all_axes = panels(len(runs), min(len(runs), 2), width=2.6 + 0.34 * across, height=1.8 + 0.28 * down)
    for axes, matrix, (key, _) in zip(all_axes, matrices, runs, strict=True):
        image = axes.imshow(matrix, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="none")
        for (row, column), share in np.ndenumerate(matrix.to_numpy()):
            if np.isfinite(share):
                colour = "white" if share > 0.6 else "black"
                axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", size=8, color=colour)
        axes.set_xticks(range(matrix.shape[1]), [short(task, 16) for task in matrix], rotation=45, ha="right")
        axes.set_yticks(range(len(matrix)), [short(phase, 16) for phase in matrix.index])
        axes.set(xlabel="task", ylabel="after phase")
        set_title(axes, comparison.names[key])
    figure.colorbar(image, ax=all_axes, format=PercentFormatter(1), label="accuracy", shrink=0.8, aspect=30)
    return figure
