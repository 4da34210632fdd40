"""Likelihood and drift, by training step."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_train.report.figures.style import (
    BLUE,
    GREY,
    MOST_PANELS,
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
from tf_train.report.wording import interval_name


def likelihood_figure(table: pd.DataFrame) -> Figure | None:
    if table.empty:
        return None
    tasks = table.groupby("task")["relative_change"].agg(lambda own: own.abs().max()).nlargest(MOST_PANELS, keep="all")
    shown = sorted(tasks.index[:MOST_PANELS]) or sorted(set(table["task"]))[:MOST_PANELS]
    figure, all_axes = panels(len(shown))
    for axes, task in zip(all_axes, shown, strict=True):
        rows = table[table["task"] == task]
        base = rows["bits_per_byte"] - rows["change"]
        rows = rows.assign(low=base + rows["low"], high=base + rows["high"])
        _line(axes, rows, "bits_per_byte", "bits per byte", BLUE, "o", ("low", "high"))
        if rows["step"].iloc[0] == 0:
            axes.axhline(rows["bits_per_byte"].iloc[0], color=GREY, linestyle="--", linewidth=1, label="base model")
        _mark(axes, rows[rows["verdict"] == "worse"], "bits_per_byte", "worse than the base")
        axes.set(title=f"{short(task, 24)}  (n = {rows['texts'].iloc[0]:,})", ylabel="bits per byte (lower is better)")
        axes.grid(axis="y")
        by_step(axes, rows)
    shared_legend(figure)
    return figure


def drift_figure(table: pd.DataFrame) -> Figure | None:
    if table.empty:
        return None
    titles = {"kl": ("KL from the base", "nats a token"), "first_token_kl": ("KL at the first token", "nats")}
    titles |= {"affected": ("Prompts taken over", "of prompts")} if table["takeover"].any() else {}
    figure, all_axes = panels(len(titles), height=2.8)
    tasks = list(table["task"].unique()[:MOST_PANELS])
    for axes, (name, (title, unit)) in zip(all_axes, titles.items(), strict=True):
        for task, label, look in zip(tasks, legend_labels(tasks), looks(), strict=False):
            rows = table[table["task"] == task]
            _line(axes, rows, name, label, *look, (f"{name}_low", f"{name}_high") if name != "affected" else None)
        _mark(axes, table[table["takeover"] & table["task"].isin(tasks)], name, "taken over")
        axes.set(title=title, ylabel=unit)
        by_step(axes, table)
        as_percent(axes) if name == "affected" else axes.grid(axis="y")
    shared_legend(figure)
    return figure


def _line(
    axes: Axes, rows: pd.DataFrame, name: str, label: str, colour: str, marker: str, bounds: tuple[str, str] | None
) -> None:
    line, blends = rows[rows["kind"] != "blend"], rows[rows["kind"] == "blend"]
    axes.plot(line["step"], line[name], color=colour, marker=marker, markersize=4 * (len(line) <= 40), label=label)
    if bounds:
        low, high = (line[each].replace([float("inf"), -float("inf")], float("nan")) for each in bounds)
        band = f"{interval_name(rows)} of the change"
        axes.fill_between(line["step"], low, high, color=colour, alpha=0.14, linewidth=0, label=band)
    if len(blends):
        axes.plot(blends["step"], blends[name], "D", color=colour, markersize=5, fillstyle="none", label="blend")
        name_blends(axes, blends, name)


def _mark(axes: Axes, rows: pd.DataFrame, name: str, label: str) -> None:
    if len(rows):
        axes.plot(rows["step"], rows[name], "X", color=RED, markersize=8, label=label)
