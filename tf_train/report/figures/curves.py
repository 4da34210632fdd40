"""Figures by training step."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_train.report.figures.style import (
    BLUE,
    GREEN,
    GREY,
    RED,
    as_percent,
    by_step,
    legend_labels,
    looks,
    name_blends,
    panels,
    shared_legend,
    short,
)


def accuracy_figure(accuracy: pd.DataFrame, tasks: Sequence[str]) -> Figure:
    figure, all_axes = panels(len(tasks))
    for axes, task in zip(all_axes, tasks, strict=True):
        rows = accuracy[accuracy["task"] == task]
        line, blends, first = rows[rows["kind"] != "blend"], rows[rows["kind"] == "blend"], rows.iloc[0]
        _curve(axes, line, "accuracy", *next(looks()))
        if len(blends):
            axes.vlines(blends["step"], blends["low"], blends["high"], color=RED, alpha=0.3)
            axes.plot(blends["step"], blends["accuracy"], "D", color=RED, markersize=5, label="blend")
            name_blends(axes, blends, "accuracy")
        if "rule_accuracy" in rows and (line["accuracy"] - line["rule_accuracy"]).abs().max() > 1e-9:
            axes.plot(line["step"], line["rule_accuracy"], "-.", color=GREEN, linewidth=1.2, label="by rules alone")
        if first["step"] == 0:
            axes.axhline(first["accuracy"], color=GREY, linestyle="--", linewidth=1, label="base model")
        if pd.notna(first.get("chance")):
            axes.axhline(first["chance"], color=GREY, linestyle=":", linewidth=1.2, label="chance")
        size = f"  (n = {first['problems']:,.0f})" if pd.notna(first["problems"]) else ""
        _finish(axes, rows, short(task, 36 - len(size)) + size)
    shared_legend(figure)
    return figure


def runs_figure(runs: Mapping[str, pd.DataFrame], tasks: Sequence[str]) -> Figure:
    figure, all_axes = panels(len(tasks))
    for axes, task in zip(all_axes, tasks, strict=True):
        for label, accuracy, look in zip(legend_labels(runs), runs.values(), looks(), strict=False):
            _curve(axes, accuracy[(accuracy["task"] == task) & (accuracy["kind"] != "blend")], label, *look, band=None)
        _finish(axes, accuracy.head(0), short(task))
    shared_legend(figure)
    return figure


def _curve(
    axes: Axes, rows: pd.DataFrame, label: str, colour: str, marker: str, band: str | None = "95% interval"
) -> None:
    size = 5 if len(rows) <= 20 else 2 if len(rows) <= 60 else 0
    axes.plot(rows["step"], rows["accuracy"], color=colour, marker=marker, markersize=size, label=label)
    axes.fill_between(rows["step"], rows["low"], rows["high"], color=colour, alpha=0.14, linewidth=0, label=band)
    if len(rows) == 1:
        axes.vlines(rows["step"], rows["low"], rows["high"], color=colour, alpha=0.14, linewidth=12)


def _finish(axes: Axes, rows: pd.DataFrame, title: str) -> None:
    low, high = axes.get_ylim()
    axes.set(title=title, ylabel="accuracy", ylim=(max(low, -0.02), high + 0.1 * (high - low)))
    by_step(axes, rows)
    as_percent(axes)
    axes.set_yticks(
        [tick for tick in axes.get_yticks() if axes.get_ylim()[0] <= tick <= min(axes.get_ylim()[1], 1.001)]
    )


def training_figure(metrics: pd.DataFrame) -> Figure | None:
    """A GRPO step is shown by its reward, since its loss says little."""
    rewarded = metrics["reward"].notna()
    parts = {"loss": metrics[~rewarded], "reward": metrics[rewarded]}
    if not (parts := {name: rows for name, rows in parts.items() if len(rows)}):
        return None
    figure, all_axes = panels(len(parts), height=2.4)
    for axes, (name, rows) in zip(all_axes, parts.items(), strict=True):
        for _, phase in rows.groupby("phase", sort=False):
            phase = phase.groupby(phase["step"] // max(1, len(rows) // 500))[["step", name]].mean()
            axes.plot(phase["step"], phase[name], color=BLUE, linewidth=1.2, marker="o" * (len(phase) < 3))
        axes.set(title=f"Training {name}", ylabel=name)
        axes.margins(y=0.15)
        axes.grid(axis="y")
        by_step(axes, metrics)
    return figure


def responses_figure(accuracy: pd.DataFrame, tasks: Sequence[str]) -> Figure | None:
    written = accuracy[accuracy["chance"].isna()] if "chance" in accuracy else accuracy.head(0)
    titles = {"response_tokens": "Response length", "cut_off": "Cut off", "no_answer": "No answer"}
    titles = {name: title for name, title in titles.items() if name in written and written[name].notna().any()}
    if not titles or not (tasks := [task for task in tasks if task in set(written["task"])]):
        return None
    figure, all_axes = panels(len(titles), height=2.6)
    for axes, (name, title) in zip(all_axes, titles.items(), strict=True):
        for task, label, (colour, marker) in zip(tasks, legend_labels(tasks), looks(), strict=False):
            rows = written[written["task"] == task]
            axes.plot(
                rows["step"],
                rows[name],
                color=colour,
                marker=marker,
                markersize=4,
                markevery=-(-len(rows) // 20),
                label=label,
            )
        top = max(axes.get_ylim()[1], 0.1) * 1.12
        axes.set(title=title, ylabel="tokens" if name == "response_tokens" else "of responses", ylim=(-0.02 * top, top))
        by_step(axes, written)
        axes.grid(axis="y") if name == "response_tokens" else as_percent(axes)
    shared_legend(figure)
    return figure
