"""The tables that a person reads, with their numbers written out. The terminal and the page show the same ones."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from tf_train.analysis.frontier import GAIN_TO_KEEP
from tf_train.analysis.pool import evenly_spaced
from tf_train.report.comparison import Comparison
from tf_train.report.findings import headline_budget
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.verdict import Verdict
from tf_train.report.verdict_findings import LOSS_NAMES, written_gain, written_loss
from tf_train.report.wording import interval, interval_name, p_value, percent, points

_MOST_STEPS_SHOWN = 12
METRICS = {"pass": "Pass", "maj": "Maj", "bon": "BoN"}
Columns = Mapping[str, Callable[[Any], object]]
_SCORES = {"base": "base", "final": "final", "learned": "gained", "lost": "lost"}
_PROBLEMS = {"problems": lambda row: f"{row.problems:,}"}


@dataclass(frozen=True)
class View:
    key: str
    title: str
    headers: list[str]
    rows: list[list[str]]
    labels: int  # the first columns are names, and the others numbers
    legend: str = ""


def _view(key: str, title: str, table: pd.DataFrame, labels: int, columns: Columns, legend: str = "") -> View:
    rows = [[str(write(row)) for write in columns.values()] for row in table.itertuples()]
    return View(key, title, list(columns), rows, labels, legend)


def _named(*names: str) -> dict[str, Callable[[Any], object]]:
    return {name: lambda row, name=name: getattr(row, name) for name in names}  # type: ignore[misc]


def _shares(names: Mapping[str, str]) -> dict[str, Callable[[Any], object]]:
    return {header: lambda row, name=name: percent(getattr(row, name)) for header, name in names.items()}  # type: ignore[misc]


def views(comparison: Comparison) -> list[View]:
    return [view for view in _views(comparison) if view.rows]


def _views(comparison: Comparison) -> Iterator[View]:
    analysis = comparison.main
    yield from (
        *(_remedies(comparison.remedies, comparison.variants) if comparison.remedies else ()),
        *_changes(analysis),
        _likelihood(analysis),
        _drift(analysis),
        *_forgetting(analysis),
        _recovery(analysis),
        *_sampling(analysis),
        *_across(comparison),
    )


def _remedies(verdict: Verdict, variants: pd.DataFrame) -> Iterator[View]:
    def loss(name: str) -> Callable[[Any], str]:
        return lambda row: written_loss(row.measure, getattr(row, name))

    def between(low: str, high: str) -> Callable[[Any], str]:
        return lambda row: "-" if pd.isna(getattr(row, low)) else f"{loss(low)(row)} to {loss(high)(row)}"

    table = verdict.equal_gain
    columns = _named("recipe") | {"measure": lambda row: LOSS_NAMES[row.measure]}
    columns |= {"verdict": lambda row: row.verdict or "-", "gain kept": lambda row: _whole_percent(row.gain_share)}
    columns |= {"loss": loss("loss"), "95% interval": between("low", "high")}
    if len(table) and table["seeds"].max() > 1:
        columns |= {"over seeds": between("seed_min", "seed_max")}
    columns |= {"plain there": loss("plain_loss"), "p": lambda row: p_value(row.p_value)}
    columns |= {"of plain's last": lambda row: _whole_percent(row.loss_share)}
    legend = (
        f"Each recipe is stopped where it first has {GAIN_TO_KEEP:.0%} of the gain that {verdict.recipes[0].name} "
        "ends with, or else at its best, and its loss is read between two checkpoints. The first recipe's rows are "
        "therefore stopping early. p is against that, at the same gain, and corrected for the recipes and the measures."
    )
    yield _view("equal_gain", "Loss at equal gain", table, 3, columns, legend)

    def step(row: Any) -> str:
        return _step(row) + ", advised" * row.advised

    columns = {"run": lambda row: verdict.names[row.run], "step": step}
    columns |= {
        "checks": lambda row: row.ruled_out_for or "passes",
        "gain": lambda row: written_gain(verdict, row.gain),
    }
    columns |= {"95% interval": lambda row: interval(row.gain_low, row.gain_high)}
    for measure in verdict.measures:
        columns[LOSS_NAMES[measure]] = partial(lambda name, row: written_loss(name, getattr(row, name)), measure)
    shown = variants[variants["on_frontier"] | variants["advised"]].sort_values("gain", kind="stable")
    legend = (
        "No other checkpoint gained as much and lost less, by the first measure. These are the best of many, so luck "
        "flatters their gains. The gain that the advice promises is free of that. variants.csv has every checkpoint."
    )
    yield _view("frontier", "The frontier of gain against loss", shown, 3, columns, legend)


def _whole_percent(share: float) -> str:
    return "-" if pd.isna(share) else f"{share:z.0%}"


def _step(row: Any) -> str:
    return str(row.step) + (f" (blend {row.weight:g})" if pd.notna(getattr(row, "weight", None)) else "")


def _changes(analysis: RunAnalysis) -> Iterator[View]:
    accuracy = analysis.accuracy
    judged = "rule_accuracy" in accuracy and (accuracy["accuracy"] - accuracy["rule_accuracy"]).abs().max() > 1e-9
    columns = _named("task", "phase") | {"step": _step} | _shares({"accuracy": "accuracy"})
    columns |= {"95% interval": lambda row: f"{percent(row.low)} to {percent(row.high)}"}
    columns |= _shares({"by rules alone": "rule_accuracy"} if judged else {})
    yield _view("accuracy", "Accuracy", _some_steps(accuracy), 2, columns)

    columns = _named("task", "phase", "verdict") | _shares({"before": "before", "after": "after"})
    columns |= {"change": lambda row: points(row.change)}
    columns |= {interval_name(analysis.phases): lambda row: interval(row.low, row.high)}
    columns |= {"p": lambda row: p_value(row.p_value)} | _shares({"lost": "lost", "gained": "gained"})
    legend = (
        f"Changes are in points, paired by problem. stable: within {100 * analysis.settings.margin:g} points. p is "
        "corrected over tasks."
    )
    in_order = analysis.trained_phases
    in_order = in_order.sort_values("to_step", kind="stable") if len(in_order) else in_order
    yield _view("phases", "Verdicts", in_order, 3, columns, legend)


def _likelihood(analysis: RunAnalysis) -> View:
    def relative(row: Any, value: float) -> str:
        return f"{value / (row.bits_per_byte - row.change):+z.1%}" if row.step and math.isfinite(value) else "-"

    def bounds(row: Any) -> str:
        return f"{relative(row, row.low)} to {relative(row, row.high)}" if row.step and math.isfinite(row.high) else "-"

    columns = _named("task") | {"verdict": lambda row: row.verdict if row.step and pd.notna(row.verdict) else "-"}
    columns |= {"step": _step, "bits per byte": lambda row: f"{row.bits_per_byte:.3f}"}
    columns |= {"change": lambda row: relative(row, row.change)}
    columns |= {interval_name(analysis.likelihood): bounds}
    columns |= {"log rank": lambda row: f"{row.log_rank:.3f}"}
    legend = (
        "Lower is better, and changes are against the base. worse: the right tokens became less likely and fell in "
        "rank. recalibrated: only the model's confidence changed."
    )
    return _view("likelihood", "Likelihood", _some_steps(analysis.likelihood), 2, columns, legend)


def _drift(analysis: RunAnalysis) -> View:
    def takeover(row: Any) -> str:
        if pd.isna(getattr(row, "signs", None)) or not row.step:
            return "-"
        return f"yes, on {row.affected:.0%} of prompts" if row.takeover else "no"

    columns = _named("task") | {"taken over": takeover, "step": _step, "KL": lambda row: f"{row.kl:z.3f}"}
    columns |= {"95% interval": lambda row: f"{row.kl_low:z.3f} to {row.kl_high:z.3f}" if row.step else "-"}
    columns |= {"first token": lambda row: f"{row.first_token_kl:z.2f}"}
    if "signs" in analysis.drift:
        columns |= _shares({"repeat": "repeat", "do not end": "run_on"})
    legend = (
        "KL: how much less likely a checkpoint finds the base's responses, in nats a token. Responses here are capped "
        "at a few dozen tokens, so many of the base's do not end either."
    )
    return _view("drift", "Drift from the base", _some_steps(analysis.drift), 2, columns, legend)


def _forgetting(analysis: RunAnalysis) -> Iterator[View]:
    forgetting = analysis.forgetting[analysis.forgetting["checkpoints"] > 0]
    columns = _named("task") | _PROBLEMS | _named("checkpoints") | _shares(_SCORES)
    columns |= _shares({"ever correct": "ever_correct", "temporal forgetting": "temporal_forgetting"})
    legend = (
        "lost: right at the base, wrong at the last checkpoint. temporal forgetting: right at some checkpoint, "
        "wrong at the last. Luck alone makes both positive."
    )
    yield _view("forgetting", "Learned and forgotten", forgetting, 1, columns, legend)

    columns = _named("task") | {"peak drop": lambda row: points(row.peak_drop)}
    columns |= {"95% interval": lambda row: interval(row.peak_drop_low, row.peak_drop_high)}
    columns |= {"forgotten": lambda row: f"{row.forgotten:,.0f}"} | _shares({"noise floor": "noise_floor"})
    columns |= {
        "excess": lambda row: points(row.excess),
        "its interval": lambda row: interval(row.excess_low, row.excess_high),
    }
    columns |= _shares({"floor of lost": "lost_noise_floor"})
    legend = (
        "peak drop: from each problem's best counted checkpoint to the last, free of luck. excess: temporal "
        "forgetting above its noise floor."
    )
    yield _view("luck", "Forgetting beside luck", forgetting.dropna(subset="peak_drop"), 1, columns, legend)


def _recovery(analysis: RunAnalysis) -> View:
    columns = _named("task", "phase", "recovery") | {"measure": lambda row: row.measure.replace("_", " ")}
    columns |= {"share": lambda row: f"{row.value:.0%}", "95% interval": lambda row: f"{row.low:.0%} to {row.high:.0%}"}
    columns |= _shares(
        {"after": "after"} | ({"control": "control_after"} if "control_after" in analysis.recovery else {})
    )
    legend = ""
    if "return_difference" in analysis.recovery:
        columns |= {"same problems return": _returned}
        legend = (
            "same problems return: how many points more often lost problems return than those wrong at the "
            "baseline too."
        )
    return _view("recovery", "Recovery", analysis.trained_recovery, 4, columns, legend)


def _across(comparison: Comparison) -> Iterator[View]:
    if not comparison.main.one_phase:
        yield _view("claims", "The three-phase claims", comparison.claims, 3, _named("claim", "result", "evidence"))
    columns = _named("task") | {"run": lambda row: comparison.labels[row.run]}
    columns |= _PROBLEMS | {"last step": lambda row: row.steps.rpartition(" ")[2] or "0"}
    yield _view("runs", "Runs side by side", comparison.scores, 2, columns | _shares(_SCORES))
    yield _view(
        "agreement", "Verdicts across runs", comparison.agreement, 4, _named("task", "phase", "agreement", "verdicts")
    )


def _sampling(analysis: RunAnalysis) -> Iterator[View]:
    table, columns = (
        analysis.temporal_sampling,
        _named("task") | {"metric": lambda row: f"{METRICS[row.metric]}@{row.k}"},
    )
    columns |= _named("t") | _shares({"value": "value"})
    if "published" in table:
        title = "Beside Li et al. 2025 (Qwen2.5-7B, GRPO)"
        yield _view(
            "published", title, table.dropna(subset="published"), 2, columns | _shares({"published": "published"})
        )
    shown = [headline_budget(rows, analysis.settings.budget) for _, rows in table.groupby("task")]
    columns |= {
        "over the last": lambda row: points(row.gain),
        "95% interval": lambda row: interval(row.gain_low, row.gain_high),
    }
    columns |= {"over the best": lambda row: points(row.gain_over_best)}
    columns |= {"its interval": lambda row: interval(row.gain_over_best_low, row.gain_over_best_high)}
    legend = (
        "k samples from the t newest counted checkpoints, against k from one. The best is chosen on other problems."
    )
    yield _view("sampling", "Temporal Sampling", pd.concat(shown or [table]), 2, columns, legend)


def _returned(row: Any) -> str:
    return (
        "-"
        if pd.isna(row.return_difference)
        else f"{points(row.return_difference)} ({interval(row.return_low, row.return_high)})"
    )


def _some_steps(accuracy: pd.DataFrame) -> pd.DataFrame:
    shown = []
    for _, rows in accuracy.groupby("task"):
        steps, ends = rows["step"].tolist(), rows.groupby("phase")["step"].max().head(_MOST_STEPS_SHOWN)
        shown.append(rows[rows["step"].isin([steps[0], *ends, *evenly_spaced(steps, _MOST_STEPS_SHOWN)])])
    return pd.concat(shown or [accuracy])
