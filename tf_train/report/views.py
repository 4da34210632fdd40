"""The tables that a person reads, with their numbers written out. The page explains their terms beneath them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from tf_train.analysis.advice import GAIN_TO_KEEP
from tf_train.analysis.change import Change
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.grid import evenly_spaced
from tf_train.analysis.phases import VERDICTS
from tf_train.analysis.remedies import Remedies
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import FIRST_TOKEN_KL, KL, LIKELIHOOD, TAKEOVER, Series
from tf_train.report import describe
from tf_train.report.findings import recovery_heading
from tf_train.report.forgetting_findings import headline_sampling
from tf_train.report.remedy_findings import AGAINST_PLAIN, LOSS_NAMES, written_gain, written_loss
from tf_train.report.wording import interval, interval_name, p_value, percent, points

MOST_ROWS = 2500
_FEWEST_STEPS_SHOWN = 8
METRICS = {"pass": "Pass", "maj": "Maj", "bon": "BoN"}
Columns = Mapping[str, Callable[[Any], object]]
_SCORES = {"base": "base", "last": "final", "wrong to right": "gained", "right to wrong": "lost"}
VERDICT_WORDS = {in_tables: word for word, in_tables in VERDICTS.items()}
_PROBLEMS = {"problems": lambda row: f"{row.problems:,}"}


@dataclass(frozen=True)
class View:
    key: str
    title: str
    headers: list[str]
    rows: list[list[str]]
    labels: int  # the first columns are names, and the others numbers
    legend: str = ""

    @property
    def wording(self) -> str:
        """Its own words, in which the page looks for terms to explain. Names of tasks and runs are not among them."""
        worded = [
            place for place, header in enumerate(self.headers) if header in ("verdict", "status", "metric", "measure")
        ]
        return ". ".join([self.title, *self.headers, self.legend, *{row[n] for row in self.rows for n in worded}])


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
    analysis, run = comparison.main, comparison.main.series
    yield from (
        *(_remedies(comparison.remedies) if comparison.remedies else ()),
        *_changes(analysis),
        _against_the_base(analysis, "checks", "Each checkpoint's checks", run.checked if 0 in analysis.steps else []),
        _against_the_base(analysis, "likelihood", "Likelihood at each checkpoint", run.of(LIKELIHOOD)),
        _against_the_base(analysis, "drift", "Drift at each checkpoint", run.of(TAKEOVER, KL, FIRST_TOKEN_KL)),
        *_forgetting(analysis),
        _recovery(analysis),
        *_sampling(analysis),
        *_across(comparison),
    )


def _remedies(remedies: Remedies) -> Iterator[View]:
    def loss(name: str) -> Callable[[Any], str]:
        return lambda row: written_loss(remedies, row.measure, getattr(row, name))

    def between(low: str, high: str) -> Callable[[Any], str]:
        return lambda row: "-" if pd.isna(getattr(row, low)) else f"{loss(low)(row)} to {loss(high)(row)}"

    table = remedies.equal_gain
    columns = _named("recipe") | {"measure": lambda row: LOSS_NAMES[row.measure]}
    columns |= {
        "verdict": lambda row: AGAINST_PLAIN.get(row.verdict, "-"),
        "share of the gain": lambda row: _whole_percent(row.gain_share),
    }
    columns |= {"loss": loss("loss"), "95% interval": between("low", "high")}
    if len(table) and table["seeds"].max() > 1:
        columns |= {"over seeds": between("seed_min", "seed_max")}
    columns |= {"plain's loss there": loss("plain_loss"), "p": lambda row: p_value(row.p_value)}
    columns |= {"share of plain's last loss": lambda row: _whole_percent(row.loss_share)}
    legend = (
        f"Each recipe is stopped where it first has {GAIN_TO_KEEP:.0%} of the gain that {remedies.recipes[0].name} "
        "ends with, or else at its best, and its loss is read between two checkpoints. The first recipe's rows are "
        "therefore stopping early. p is against that, at the same gain, and corrected for the recipes and the measures."
    )
    yield _view("equal_gain", "Loss at equal gain", table, 3, columns, legend)

    def step(row: Any) -> str:
        return f"{_step(row)}, advised" if row.advised else _step(row)

    columns = {"run": lambda row: remedies.names[row.run], "step": step}
    columns |= {
        "status": lambda row: row.status,
        "gain": lambda row: written_gain(remedies, row.gain),
    }
    columns |= {"95% interval": lambda row: interval(row.gain_low, row.gain_high)}
    for measure in remedies.measures:
        columns[LOSS_NAMES[measure]] = partial(
            lambda name, row: written_loss(remedies, name, getattr(row, name)), measure
        )
    variants = remedies.checkpoints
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
    metrics = {task: analysis.metric(task) for task in accuracy["task"].unique()}
    columns = _named("task") | {"metric": lambda row: metrics[row.task]} | _named("phase")
    columns |= {"step": _step} | _shares({"score": "accuracy"})
    columns |= {"95% interval": lambda row: "-" if pd.isna(row.low) else f"{percent(row.low)} to {percent(row.high)}"}
    columns |= _shares({"by rules alone": "rule_accuracy"} if judged else {})
    yield _view_by_step("accuracy", "Accuracy at each checkpoint", accuracy, 3, columns)

    columns = _named("task", "phase") | {"verdict": lambda row: VERDICT_WORDS[row.verdict]}
    columns |= _shares({"before": "before", "after": "after"}) | {"change, in points": lambda row: points(row.change)}
    columns |= {interval_name(analysis.phases): lambda row: interval(row.low, row.high)}
    columns |= {"p": lambda row: p_value(row.p_value)} | _shares({"right to wrong": "lost", "wrong to right": "gained"})
    legend = f"Each problem is compared with itself. The margin is {100 * analysis.settings.margin:g} points."
    in_order = analysis.trained_phases
    in_order = in_order.sort_values("to_step", kind="stable") if len(in_order) else in_order
    yield _view("phases", "The change in each phase", in_order, 3, columns, legend)


def _against_the_base(analysis: RunAnalysis, key: str, title: str, series: Sequence[Series]) -> View:
    run = analysis.series
    changes = [run.change(each, 0, step) for each in series for step in each.steps if step]
    table = pd.DataFrame({"task": each.task, "step": each.to_step, "change": each} for each in changes)

    def of_change(write: Callable[[Change], object]) -> Callable[[Any], object]:
        return lambda row: write(row.change) or "-"

    columns = _named("task") | {"metric": of_change(lambda each: each.series.metric)}
    columns |= {"checkpoint": lambda row: analysis.step_name(row.step).removeprefix("step ")}
    columns |= {"status": of_change(lambda each: each.series in run.checked and each.status)}
    columns |= {"verdict": of_change(lambda each: each.measure not in (KL, FIRST_TOKEN_KL) and each.verdict)}
    columns |= {"value": of_change(lambda each: describe.value(each.series, each.after))}
    columns |= {"change": of_change(describe.size), "interval": of_change(describe.bounds)}
    return _view_by_step(key, title, table, 5, columns, "Changes are against the base model.")


def _forgetting(analysis: RunAnalysis) -> Iterator[View]:
    if (forgetting := analysis.forgetting[analysis.forgetting["checkpoints"] > 0]).empty:
        return
    columns = _named("task") | _PROBLEMS | {"forgotten": lambda row: f"{row.forgotten:,.0f}"}
    columns |= {"fall from each problem's best": lambda row: points(row.peak_drop).lstrip("+")}
    columns |= {"95% interval": lambda row: interval(row.peak_drop_low, row.peak_drop_high).replace("+", "")}
    title, legend = "Problems below their best", "Falls are in points."
    yield _view("luck", title, forgetting.dropna(subset="peak_drop"), 1, columns, legend)

    columns = _named("task") | _PROBLEMS | _named("checkpoints") | _shares(_SCORES)
    columns |= _shares(
        {"right to wrong by luck alone": "lost_noise_floor"} if forgetting["lost_noise_floor"].notna().any() else {}
    )
    columns |= _shares({"ever right": "ever_correct", "temporal forgetting": "temporal_forgetting"})
    if forgetting["noise_floor"].notna().any():
        columns |= _shares({"temporal forgetting by luck alone": "noise_floor"}) | {
            "excess, in points": lambda row: points(row.excess)
        }
        columns |= {"its 95% interval": lambda row: interval(row.excess_low, row.excess_high)}
    legend = (
        "These count one try at each checkpoint, as Li et al. 2025 do. Before is the base model, and after the last. "
        "Luck raises both shares of flips, so quote the fall from each problem's best."
    )
    yield _view("forgetting", "Answers that flipped", forgetting, 1, columns, legend)


def _recovery(analysis: RunAnalysis) -> View:
    table = analysis.trained_recovery
    columns = _named("task") | {"changed in": lambda row: row.phase, "later phase": lambda row: row.recovery}
    columns |= {"result": recovery_heading}
    columns |= _shares({"at first": "baseline", "after the change": "before", "after the later phase": "after"})
    columns |= {"share": lambda row: f"{row.value:.0%}", "95% interval": _share_interval}
    columns |= _shares({"control run": "control_after"} if "control_after" in table else {})
    legend = "share: of the fall that is made up, or of the rise that is kept."
    if "return_difference" in table:
        columns |= {"same problems return": _returned}
        legend += (
            " same problems return: by how many points the problems that went from right to wrong come right more "
            "often than those that were wrong all along."
        )
    return _view("recovery", "What later phases did", table, 4, columns, legend)


def _share_interval(row: Any) -> str:
    return f"{row.low:.0%} to {row.high:.0%}" if math.isfinite(row.low) else "-"


def _returned(row: Any) -> str:
    if pd.isna(row.return_difference):
        return "-"
    return f"{points(row.return_difference)} ({interval(row.return_low, row.return_high)})"


def _across(comparison: Comparison) -> Iterator[View]:
    if comparison.main.settings.claims:
        legend = "Scores can show that a skill returns, and not whether its knowledge was gone or only out of reach."
        columns = _named("claim", "result", "evidence")
        yield _view("claims", "The claims of the three-phase study", comparison.claims, 3, columns, legend)
    columns = {"run": lambda row: row.name} | _named("phases") | _shares({"average accuracy": "average_accuracy"})
    columns |= {"backward transfer, in points": lambda row: points(row.backward_transfer)}
    columns |= {"forgetting, in points": lambda row: points(row.forgetting).lstrip("+")}
    legend = "Over the tasks that the phases trained. Forgetting counts from each task's best since its own phase."
    yield _view("continual", "Continual learning", comparison.continual, 1, columns, legend)
    columns = _named("task") | {"run": lambda row: comparison.names[row.run]}
    columns |= _PROBLEMS | {"last step": lambda row: row.steps.rpartition(" ")[2] or "0"}
    yield _view("runs", "Runs side by side", comparison.scores, 2, columns | _shares(_SCORES))
    columns = _named("task", "phase") | {"result": _agreement, "verdicts": _verdicts_in_words}
    columns |= {"changes, in points": lambda row: interval(row.lowest_change, row.highest_change)}
    yield _view("agreement", "Verdicts across runs", comparison.agreement, 4, columns)


def _agreement(row: Any) -> str:
    if row.agreement == "agree":
        return "same verdict, other size" if row.sizes_differ else "same verdict"
    return "other verdicts" if row.agreement == "disagree" else "some too close to call"


def _verdicts_in_words(row: Any) -> str:
    return re.sub(rf"(?<=: )({'|'.join(VERDICT_WORDS)})(?=;|$)", lambda found: VERDICT_WORDS[found[0]], row.verdicts)


def _sampling(analysis: RunAnalysis) -> Iterator[View]:
    table, columns = analysis.temporal_sampling, _named("task")
    columns |= {"metric": lambda row: f"{METRICS[row.metric]}@{row.k}", "checkpoints": lambda row: row.t}
    columns |= _shares({"value": "value"})
    if "published" in table:
        title, published = "Beside Li et al. 2025 (Qwen2.5-7B, GRPO)", _shares({"published": "published"})
        yield _view("published", title, table.dropna(subset="published"), 2, columns | published)
    columns |= {"against the last, in points": lambda row: points(row.gain)}
    columns |= {"95% interval": lambda row: interval(row.gain_low, row.gain_high)}
    columns |= {"best single checkpoint": lambda row: f"{percent(row.top)} (step {row.top_step})"}
    legend = "k samples spread over the newest checkpoints, beside k from one. The best of many is flattered by luck."
    yield _view("sampling", "Temporal Sampling", headline_sampling(analysis), 2, columns, legend)


def _view_by_step(key: str, title: str, table: pd.DataFrame, labels: int, columns: Columns, legend: str = "") -> View:
    """Where there are too many rows, each task keeps evenly spaced steps, and the legend says so."""
    if len(table) > MOST_ROWS:
        steps = sorted(set(table["step"]))
        room = max(_FEWEST_STEPS_SHOWN, MOST_ROWS // table["task"].nunique() - 1)
        shown = {steps[0], *evenly_spaced(steps, room)}
        table = table[table["step"].isin(shown)]
        if len(shown) < len(steps):
            legend = f"{len(shown)} of the {len(steps)} steps are shown here. {key}.csv has them all. {legend}"
    return _view(key, title, table, labels, columns, legend)
