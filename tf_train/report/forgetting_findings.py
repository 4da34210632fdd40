"""Which single problems were forgotten, and what sampling from several checkpoints wins back, in plain sentences."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.report.wording import Finding, Subject, percent, with_interval
from tf_train.terminal import listed, number_of

FORGOTTEN, _BELOW_THEIR_BEST, _NONE_NAMED = "forgotten", "below their best", "no problem named"


def forgetting_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    rows = [row for row in analysis.main_rows(analysis.forgetting) if pd.notna(row.peak_drop) or row.forgotten > 0]
    found = [_forgetting(analysis, row) for row in rows]
    yield from sorted(found, key=lambda each: [FORGOTTEN, _BELOW_THEIR_BEST, _NONE_NAMED].index(each.kind))


def _forgetting(analysis: RunAnalysis, row: Any) -> Finding:
    problems, last = number_of(row.problems, "problem"), row.steps.rpartition(" ")[2]
    if row.forgotten > 0:
        count = f"{row.forgotten:,.0f} of the {problems} of {row.task} {'is' if row.forgotten == 1 else 'are'}"
        kind, text = FORGOTTEN, f"At step {last}, {count} forgotten: solved clearly less often than at an earlier step."
    else:
        kind = _BELOW_THEIR_BEST if row.peak_drop_low > 0 else _NONE_NAMED
        text = f"At step {last}, no single one of the {problems} of {row.task} is shown to be forgotten."
        text += " A fall of the whole task takes fewer samples to show." * any(
            row.task == each.fall.task for each in analysis.losses
        )
    if row.peak_drop_low > 0:
        drop = with_interval(row.peak_drop, row.peak_drop_low, row.peak_drop_high).replace("+", "")
        text += f" The average problem ends {drop} below its own best checkpoint, beyond what luck gives."
    return Finding(kind, text + _among(analysis, row.task), [Subject(row.task, story=FORGOTTEN)])


def _among(analysis: RunAnalysis, task: str) -> str:
    if task not in analysis.thinned:
        return ""
    some, every = analysis.thinned[task]
    return f" That is among {some} evenly spaced checkpoints alone: report.checkpoints={every} counts them all."


def headline_sampling(analysis: RunAnalysis) -> pd.DataFrame:
    """Each task's rows at the largest k within the budget, and then the largest t, that the last checkpoint has too.

    `top` and `top_step` are those of the single checkpoint that does best on these very problems.
    """
    table = analysis.temporal_sampling
    if table.empty:
        return table
    table = table[(table["t"] > 1) & table["k"].between(table["t"], analysis.settings.budget) & table["gain"].notna()]
    for column in ("k", "t"):
        table = table[table[column] == table.groupby("task")[column].transform("max")]
    key, alone = ["task", "metric", "k"], analysis.checkpoints_alone
    top = alone.sort_values("value", ascending=False, kind="stable").drop_duplicates(key)
    return table.merge(top.rename(columns={"value": "top", "step": "top_step"}), how="left", on=key)


def sampling_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    rows = analysis.main_rows(headline_sampling(analysis))
    votes = {row.task: row for row in rows if row.metric == "maj"}
    for row in (row for row in rows if row.metric == "pass"):
        text = (
            f"On {row.task}, {row.k} samples spread over the {row.t} newest checkpoints give a Pass@{row.k} of "
            f"{percent(row.value)}: {with_interval(row.gain, row.gain_low, row.gain_high)} against {row.k} from the "
            f"last checkpoint. The best single checkpoint, step {row.top_step}, gives {percent(row.top)}"
        )
        if row.top >= row.value - 1e-9:
            text += ", so here it does as well alone."
        elif row.gain_over_best_low > 0:
            text += ", and spreading the samples clearly does better."
        else:
            text += ", and spreading the samples is not shown to do better."
        if vote := votes.get(row.task):  # Pass@k needs a verifier, and a vote can go the other way
            change = with_interval(vote.gain, vote.gain_low, vote.gain_high)
            text += f" Their majority vote is right on {percent(vote.value)}: {change} against the last checkpoint's."
        yield Finding(
            "temporal sampling", text + _among(analysis, row.task), [Subject(row.task, story="right-then-wrong")]
        )


def average_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    """Pass@k at the budget, or at as many samples as there are."""
    rows = [row for row in analysis.main_rows(analysis.average) if row.metric == "pass"]
    for row in {(row.task, row.step): row for row in rows if row.k <= analysis.settings.budget}.values():
        text = (
            f"On {row.task}, {analysis.step_name(row.step)} has a Pass@{row.k} of "
            f"{percent(row.average)}: {with_interval(row.gain, row.gain_low, row.gain_high)} against the last alone."
        )
        if row.k > 1 and pd.notna(getattr(row, "temporal_sampling", None)):
            change = with_interval(row.gain_over_sampling, row.gain_over_sampling_low, row.gain_over_sampling_high)
            text += f" Spreading the samples over those checkpoints gives {percent(row.temporal_sampling)}."
            text += f" Against that, the average has {change}."
        yield Finding("average", text, [Subject(row.task)])


def training_problem_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    table = analysis.training_problems
    for phase, tallies in analysis.tallies.items():
        if any(each.right is None for each in tallies):
            text = f"In phase {phase}, the reward is not from 0 to 1, so solved training problems cannot be counted."
            yield Finding("training problems", f"{text} Have it return a dict with 'score' and 'acc'.")
        elif len(table) and len(own := table[table["phase"] == phase]):
            text = (
                f"In phase {phase}, {own['lost'].sum():,} of the {number_of(len(own), 'training problem')} that were "
                f"drawn again were solved and then lost. Luck alone gives {own['lost_by_luck'].sum():,.1f}. "
                f"Shown to be forgotten: {own['forgotten'].sum():,}.{_entropy_and_length(analysis, phase)}"
            )
            yield Finding("training problems", f"{text} training_problems.csv lists them.")


def _entropy_and_length(analysis: RunAnalysis, phase: str) -> str:
    lines = analysis.metrics[analysis.metrics["phase"] == phase][["entropy", "response_tokens"]].dropna()
    if len(lines) < 2:
        return ""
    first, last = (part(max(1, len(lines) // 10)).mean() for part in (lines.head, lines.tail))
    return (
        f" From the first tenth of its steps to the last, entropy went from {first.entropy:.2f} to {last.entropy:.2f} "
        f"nats a token, and responses from {first.response_tokens:,.0f} to {last.response_tokens:,.0f} tokens."
    )


def keep_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    keep = analysis.keep
    for task, rows in keep[keep["task"].isin(analysis.main_tasks)].groupby("task") if len(keep) else ():
        rows = rows[(rows["k"] == rows["last_k"]) & (rows["low"] > 0) & (rows["k"] > 1)]
        for row in rows[rows["gain"] >= rows["gain"].max() - 0.01].head(1).itertuples():
            steps = row.steps.split()
            yield Finding(
                "sample from",
                f"For {row.k} samples on {task}, draw from step{'s' * (len(steps) > 1)} {listed(steps, 8)}. On "
                f"problems that were not used to pick them, that raises Pass@{row.k} by "
                f"{with_interval(row.gain, row.low, row.high)} over the last checkpoint.",
                [Subject(task)],
            )
