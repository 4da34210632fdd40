"""What the tables say, in plain sentences with their uncertainty."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pandas as pd

from tf_train.report.loss_findings import (
    diversity_findings,
    drift_findings,
    likelihood_findings,
    margin_findings,
    when_and_why,
)
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.wording import Finding, listed, p_value, percent, share_with_interval, with_interval
from tf_train.terminal import number_of

_MOST_OF_A_KIND = 6
_VERDICTS = {"degraded": "fell", "improved": "rose", "stable": "held", "inconclusive": "too close to call"}


def findings(analysis: RunAnalysis) -> list[Finding]:
    found = []
    beyond_accuracy = diversity_findings, margin_findings, likelihood_findings, drift_findings
    for part in (_curves, _verdicts, _turns, *beyond_accuracy, _blends, _recoveries, _forgetting, _sampling, _keep):
        for kind, group in groupby(part(analysis), lambda each: each.kind):
            own = list(group)
            if (more := len(own) - _MOST_OF_A_KIND) > 1:
                own[_MOST_OF_A_KIND:] = [Finding(kind, f"{more} more like these are in the tables.")]
            found += own
    return found


def _rows(analysis: RunAnalysis, table: pd.DataFrame) -> list[Any]:
    return list(table[table["task"].isin(analysis.main_tasks)].itertuples()) if len(table) else []


def _curves(analysis: RunAnalysis) -> Iterator[Finding]:
    """For tasks that have nothing to test: one step, or scores of the whole task alone."""
    tested, curves = set(analysis.phases["task"]), dict(list(analysis.accuracy.groupby("task")))
    untested = [curves[task] for task in analysis.main_tasks if task not in tested]
    for rows in sorted(untested, key=lambda rows: -abs(rows["accuracy"].iloc[-1] - rows["accuracy"].iloc[0])):
        first, last = rows.iloc[0], rows.iloc[-1]
        bounds = f" (95% interval {percent(last['low'])} to {percent(last['high'])})" * bool(pd.notna(last["low"]))
        start = f", from {percent(first['accuracy'])} at step {first['step']}" * (len(rows) > 1)
        yield Finding(
            "scored", f"{last['task']} is at {percent(last['accuracy'])}{bounds} at step {last['step']}{start}."
        )


def _verdicts(analysis: RunAnalysis) -> Iterator[Finding]:
    rows = _rows(analysis, analysis.trained_phases)
    for phase in dict.fromkeys(row.phase for row in sorted(rows, key=lambda row: row.to_step)):
        for verdict, kind in _VERDICTS.items():
            for row in sorted(
                (r for r in rows if (r.phase, r.verdict) == (phase, verdict)), key=lambda r: -abs(r.change)
            ):
                when = f"From step {row.from_step} to {row.to_step}" if analysis.one_phase else f"In phase {phase}"
                verb = kind if verdict in ("degraded", "improved") else "went"
                text = f"{when}, {row.task} {verb} from {percent(row.before)} to {percent(row.after)}: "
                text += f"{with_interval(row.change, row.low, row.high, row.confidence)}."
                text += _test_against_interval(row, analysis.settings.margin)
                if pd.notna(row.problems_needed):
                    text += f" About {row.problems_needed:,} problems would decide it, and there are {row.problems:,}."
                if verdict == "degraded" and (unanswered := row.lost_cut_off + row.lost_no_answer) > row.lost / 3:
                    text += (
                        f" {unanswered / row.lost:.0%} of its losses are responses that were cut off or gave no answer."
                    )
                text += _explained(analysis, row.task, row.from_step, row.to_step)
                yield Finding(kind, text)
    if len(pairs := analysis.selective):
        for (phase, task), held in pairs[pairs["selective"]].groupby(["phase", "task"], sort=False):
            text = f"The fall of {task} in phase {phase} is selective: {listed(held['other'].tolist())} held or rose"
            known = held["training_known"].all()
            rest = (
                " without being trained on." if known else ". Set report.trained_on to say what that phase trained on."
            )
            yield Finding("selective", text + rest)


def _explained(analysis: RunAnalysis, task: str, start: int, end: int) -> str:
    own = (each for each in analysis.losses if (each.task, each.measure) == (task, "accuracy"))
    return "".join(f" {when_and_why(loss)}" for loss in own if (loss.from_step, loss.at_step) == (start, end))


def _test_against_interval(row: Any, margin: float) -> str:
    """The test decides the verdict. Where the interval suggests another, a reader needs to know why."""
    moved, p = row.verdict in ("degraded", "improved"), p_value(row.p_value)
    if row.verdict == "inconclusive" and -margin <= row.low <= 0 <= row.high <= margin:
        return " That is within the margin, but so few problems could miss some that flip wholly."
    if moved == (row.low * row.high > 0):
        return ""
    if moved:
        return f" That includes 0, because it is widened for few problems. The test decides (p: {p})."
    over = "tasks and looks" if row.confidence > 0.95 else "tasks"
    return f" That leaves out 0, but the test, corrected over {over}, decides (p: {p})."


def _turns(analysis: RunAnalysis) -> Iterator[Finding]:
    told = {(row.task, row.from_step, row.to_step) for row in _rows(analysis, analysis.trained_phases)}
    for row in _rows(analysis, analysis.turning_points):
        if row.declined and (row.task, row.peak_step, row.trough_step) not in told:
            text = f"{row.task} fell between steps {row.peak_step} and {row.trough_step}: "
            yield Finding(
                "fell",
                f"{text}{with_interval(row.decline, row.decline_low, row.decline_high)}, allowing for the search."
                + _explained(analysis, row.task, row.peak_step, row.trough_step),
            )
        if row.rebounded:
            text = f"{row.task} rose again between steps {row.trough_step} and {row.rebound_step}: "
            yield Finding("came back", f"{text}{with_interval(row.rebound, row.rebound_low, row.rebound_high)}.")


def _blends(analysis: RunAnalysis) -> Iterator[Finding]:
    for phase in (each for each in analysis.state.training.trained if each.method == "blend"):
        if steps := [step for step in sorted(analysis.blend_steps) if phase.start < step <= phase.end]:
            weights = listed([f"{analysis.blend_weights[step]:g}" for step in steps], 8)
            toward = f"step {phase.toward}" if phase.toward else "the base"
            which = f"Step {steps[0]} is" if len(steps) == 1 else f"Steps {listed(steps, 8)} are"
            text = f"{which} no further training, but step {phase.parent} blended with {weights} of {toward}."
            for task in analysis.main_tasks[:_MOST_OF_A_KIND]:
                curve = analysis.accuracy[analysis.accuracy["task"] == task].set_index("step")["accuracy"]
                text += f" {task} is at {listed(list(map(percent, curve.reindex(steps))), 8)}."
            yield Finding("blends", text)


def _recoveries(analysis: RunAnalysis) -> Iterator[Finding]:
    for row in sorted(_rows(analysis, analysis.trained_recovery), key=lambda row: row.measure == "gain_kept"):
        share = share_with_interval(row.value, row.low, row.high)
        if row.measure == "gain_kept":
            text = f"After phase {row.recovery}, {row.task} has {share} of its gain from phase {row.phase}."
            yield Finding("gain kept" if row.low > 0 else "not shown to stay", text)
            continue
        text = f"After phase {row.recovery}, {row.task} has regained {share} of what it lost in phase {row.phase}."
        if pd.notna(getattr(row, "control_after", None)):
            text += (
                f" It is at {percent(row.after)}, and the control, with that phase alone, at "
                f"{percent(row.control_after)}."
            )
        yield Finding("came back" if row.low > 0 else "not shown to return", text)


def _forgetting(analysis: RunAnalysis) -> Iterator[Finding]:
    rows = [row for row in _rows(analysis, analysis.forgetting) if pd.notna(row.peak_drop) or row.forgotten > 0]
    for row in sorted(rows, key=lambda row: not (row.peak_drop_low > 0 or row.forgotten > 0)):
        found = row.peak_drop_low > 0 or row.forgotten > 0
        drop = with_interval(row.peak_drop, row.peak_drop_low, row.peak_drop_high).replace("+", "")
        text = f"On {row.task}, " + f"the average problem ends {drop} below its best checkpoint, and " * bool(
            pd.notna(row.peak_drop)
        )
        text += f"{int(row.forgotten):,} of {number_of(row.problems, 'problem')} can be named as forgotten."
        if pd.notna(row.noise_floor) and row.checkpoints > 1:
            text += (
                f" Temporal forgetting over {row.checkpoints} checkpoints is {percent(row.temporal_forgetting)}, "
                "where luck alone gives "
                f"{percent(row.noise_floor)}."
            )
        yield Finding("forgot" if found else "no forgetting shown", text + _among(analysis, row.task))


def _among(analysis: RunAnalysis, task: str) -> str:
    if task not in analysis.thinned:
        return ""
    some, every = analysis.thinned[task]
    return f" That is among {some} evenly spaced checkpoints alone: report.checkpoints={every} counts them all."


def headline_budget(rows: pd.DataFrame, budget: int) -> pd.DataFrame:
    """One task's rows at the largest k within the budget, and then the largest t, that the last checkpoint has too."""
    rows = rows[(rows["t"] > 1) & (rows["k"] >= rows["t"]) & (rows["k"] <= budget) & rows["gain"].notna()]
    rows = rows[rows["k"] == rows["k"].max()]
    return rows[rows["t"] == rows["t"].max()]


def _sampling(analysis: RunAnalysis) -> Iterator[Finding]:
    table = analysis.temporal_sampling
    for task, rows in table[table["task"].isin(analysis.main_tasks)].groupby("task") if len(table) else ():
        for row in headline_budget(rows[rows["metric"] == "pass"], analysis.settings.budget).itertuples():
            text = (
                f"On {task}, {row.k} samples from the {row.t} newest checkpoints give a Pass@{row.k} of "
                f"{percent(row.value)}: "
            )
            text += f"{with_interval(row.gain, row.gain_low, row.gain_high)} over the last checkpoint alone"
            best = with_interval(row.gain_over_best, row.gain_over_best_low, row.gain_over_best_high)
            text += f", and {best} over the best single one." if pd.notna(row.gain_over_best) else "."
            yield Finding("temporal sampling", text + _among(analysis, row.task))


def _keep(analysis: RunAnalysis) -> Iterator[Finding]:
    keep = analysis.keep
    for task, rows in keep[keep["task"].isin(analysis.main_tasks)].groupby("task") if len(keep) else ():
        rows = rows[(rows["k"] == rows["last_k"]) & (rows["low"] > 0) & (rows["k"] > 1)]
        for row in rows[rows["gain"] >= rows["gain"].max() - 0.01].head(1).itertuples():
            steps = row.steps.split()
            text = (
                f"For {row.k} samples on {task}, draw from step{'s' * (len(steps) > 1)} {listed(steps, 8)}. On "
                "held-out problems, "
            )
            yield Finding(
                "keep",
                (
                    f"{text}that changes Pass@{row.k} by {with_interval(row.gain, row.low, row.high)} against the "
                    "last checkpoint."
                ),
            )
