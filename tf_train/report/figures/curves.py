"""Figures by training step: accuracy, likelihood, drift, the trainer's metrics and the responses' form."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_train.analysis.change import GAINED, LOST, NOT_TESTED
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.losses import DRIFT, TaskSummary
from tf_train.analysis.series import ACCURACY, DIVERSITY, KL, LIKELIHOOD
from tf_train.report.figures.step_axis import Curve, draw_curve, finish_steps, mark
from tf_train.report.figures.style import (
    BLUE,
    GREEN,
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
from tf_train.report.wording import interval_name

_MOST_BANDS = 6  # more would hide the curves


def accuracy_panel(axes: Axes, comparison: Comparison, task: str) -> None:
    analysis = comparison.main
    rows = analysis.accuracy[analysis.accuracy["task"] == task]
    line, first = rows[rows["kind"] != "blend"], rows.iloc[0]
    draw_curve(axes, rows, Curve("accuracy", BLUE, "o"), comparison.own_advised_step)
    if "rule_accuracy" in rows and (line["accuracy"] - line["rule_accuracy"]).abs().max() > 1e-9:
        axes.plot(line["step"], line["rule_accuracy"], "-.", color=GREEN, linewidth=1.2, label="without the judge")
    if first["step"] == 0:
        axes.axhline(first["accuracy"], color=GREY, linestyle="--", linewidth=1, label="base model")
    if pd.notna(first.get("chance")):
        axes.axhline(first["chance"], color=GREY, linestyle=":", linewidth=1.2, label="chance")
    size = f" (n = {first['problems']:,.0f})" if pd.notna(first["problems"]) else ""
    axes.set(label=task, ylabel=short(analysis.metric(task), 26 - len(size)) + size)
    set_title(axes, task)
    _finish_shares(axes, rows, with_phases=True)


def runs_figure(comparison: Comparison, tasks: Sequence[str]) -> Figure:
    figure, all_axes = panels(len(tasks))
    labels = legend_labels(comparison.names.values())
    advised = dict([comparison.advised] if comparison.advised else [])
    bounds = ("low", "high") if len(comparison.runs) <= _MOST_BANDS else None
    for axes, task in zip(all_axes, tasks, strict=True):
        curves = []
        for (key, analysis), label, look in zip(comparison.runs.items(), labels, looks(), strict=False):
            accuracy = analysis.accuracy
            curves.append(rows := accuracy[(accuracy["task"] == task) & (accuracy["kind"] != "blend")])
            draw_curve(axes, rows, Curve("accuracy", *look, label, bounds, band_label=None), advised.get(key))
        axes.set_ylabel(short(comparison.main.metric(task), 26))
        set_title(axes, task)
        _finish_shares(axes, pd.concat(curves), with_phases=False)
    if bounds:
        all_axes[-1].fill_between([], [], color=GREY, alpha=0.2, linewidth=0, label="95% interval")
    shared_legend(figure)
    return figure


def _finish_shares(axes: Axes, rows: pd.DataFrame, with_phases: bool) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, -0.04), high)
    finish_steps(axes, rows, with_phases)
    as_percent(axes)


def training_figure(metrics: pd.DataFrame) -> Figure | None:
    """A GRPO step is shown by its reward, since its loss says little."""
    rewarded = metrics["reward"].notna()
    parts = {"loss": metrics[~rewarded], "reward": metrics[rewarded]}
    parts |= {name: metrics[metrics[name].notna()] for name in ("entropy", "response_tokens")}
    if not (parts := {name: rows for name, rows in parts.items() if len(rows)}):
        return None
    figure, all_axes = panels(len(parts), height=2.6)
    for axes, (name, rows) in zip(all_axes, parts.items(), strict=True):
        for _, phase in rows.groupby("phase", sort=False):
            phase = phase.groupby(phase["step"] // max(1, len(rows) // 500))[["step", name]].mean()
            axes.plot(phase["step"], phase[name], color=BLUE, linewidth=1.2, marker="o" if len(phase) < 3 else "")
        axes.set(title=f"Training {name.replace('_', ' ')}", ylabel=name.rpartition("_")[2])
        axes.grid(axis="y")
        finish_steps(axes, metrics)
    return figure


def responses_figure(accuracy: pd.DataFrame, tasks: Sequence[str]) -> Figure | None:
    written = accuracy[accuracy["chance"].isna()] if "chance" in accuracy else accuracy.head(0)
    written = written[written["task"].isin(tasks)]
    titles = {"response_tokens": "Response length", "cut_off": "Cut off", "no_answer": "No answer"}
    if not (
        titles := {name: title for name, title in titles.items() if name in written and written[name].notna().any()}
    ):
        return None
    tasks = [task for task in tasks if task in set(written["task"])]
    figure, all_axes = panels(len(titles), height=2.6)
    for axes, (name, title) in zip(all_axes, titles.items(), strict=True):
        for task, label, look in zip(tasks, legend_labels(tasks), looks(), strict=False):
            draw_curve(axes, written[written["task"] == task], Curve(name, *look, label, bounds=None))
        top = max(axes.get_ylim()[1], 0.1)
        axes.set(title=title, ylabel="tokens" if name == "response_tokens" else "of responses", ylim=(-0.04 * top, top))
        finish_steps(axes, written)
        axes.grid(axis="y") if name == "response_tokens" else as_percent(axes)
    shared_legend(figure)
    return figure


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


def summary_figure(comparison: Comparison, tasks: Sequence[str]) -> Figure:
    """A panel for each task, by the measure that tells most, and with its verdict for a title."""
    figure, all_axes = panels(len(tasks), across=min(len(tasks), 2), width=3.3, height=2.5 if len(tasks) > 2 else 3.1)
    for axes, task in zip(all_axes, tasks, strict=True):
        own = [each for each in comparison.main.summaries if each.task == task and each.measure != DIVERSITY]
        summary = max(
            own, key=lambda each: (each.verdict in (GAINED, LOST) or bool(each.dip), each.measure == ACCURACY)
        )
        if summary.measure == DRIFT and task in set(comparison.main.drift["task"]):
            has_kl = (task, KL) in comparison.main.series.series
            drift_panel(axes, comparison, [task], "kl" if has_kl and not summary.dip else "affected")
        elif summary.measure == LIKELIHOOD:
            likelihood_panel(axes, comparison, task)
        elif summary.measure == ACCURACY:
            accuracy_panel(axes, comparison, task)
        set_title(axes, task, _verdict(summary))
    shared_legend(figure)
    return figure


def _verdict(summary: TaskSummary) -> str:
    if summary.verdict == NOT_TESTED:
        return ""
    is_takeover = (summary.measure, summary.verdict) == (DRIFT, LOST)
    return "takeover" if is_takeover else summary.on_the_way or summary.verdict
