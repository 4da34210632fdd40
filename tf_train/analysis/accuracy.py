"""Accuracy at each checkpoint, from outcomes or from another tool's scores of whole tasks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid, joined
from tf_train.analysis.likelihood import change_columns
from tf_train.analysis.run_series import RunSeries, Timeline
from tf_train.analysis.series import LEAD
from tf_train.analysis.uncertainty import Z, mean_interval, wilson_interval
from tf_train.results.schema import IMPORTED

COLUMNS = ["task", "step", "phase", "accuracy", "low", "high", "kind", "problems"]


def accuracy_table(grid: Grid) -> pd.DataFrame:
    rows, problems, accuracy = grid.rows, len(grid.problems), grid.scores.mean(0)
    low, high = np.transpose([wilson_interval(share, problems) for share in accuracy])
    if grid.has_partial_credit:
        low, high = np.clip(mean_interval(grid.scores, 1)[1:], 0, 1)

    def mean(values: pd.Series, known: bool = True) -> np.ndarray | float:
        return grid.share(values).mean(0) if known else np.nan

    by_rules = rows["score"].fillna(rows["rule_correct"]) if grid.has_partial_credit else rows["rule_correct"]
    chance = mean(1 / rows["options"], rows["options"].notna().all() and not grid.has_partial_credit)
    return pd.DataFrame(
        {
            "task": grid.task,
            "step": grid.steps,
            "phase": grid.phases,
            "accuracy": accuracy,
            "low": low,
            "high": high,
            "kind": grid.kinds,
            "problems": problems,
            "samples": grid.drawn.min(0),
            "cut_off": mean(rows["cut_off"] == 1, rows["cut_off"].notna().any() or rows["options"].notna().any()),
            "no_answer": np.where(grid.has_answers, mean(rows["answer"].isna()), np.nan),
            "timed_out": mean(rows["failure"] == "timed_out"),
            "prompt_truncated": mean(rows["prompt_truncated"] == 1),
            "response_tokens": mean(rows["response_tokens"], rows["response_tokens"].notna().any()),
            "rule_accuracy": mean(by_rules, rows["rule_correct"].notna().any()),
            "chance": np.round(chance, 6),
            "at_chance": low <= chance,
        }
    )


def reported_accuracy(scores: pd.DataFrame, counted: pd.DataFrame, timeline: Timeline) -> pd.DataFrame:
    """Another tool's scores of whole tasks, where there are no outcomes. They join a curve only if on its problems."""
    rows, curves = [], dict(list(counted.groupby("task")))
    for score in scores.itertuples():
        curve = curves.get(score.task)
        if curve is None or (score.step not in set(curve["step"]) and score.problems == curve["problems"].iloc[0]):
            share, problems = score.accuracy, score.problems if score.problems > 0 else np.nan
            by_error = np.clip([share - Z * score.stderr, share + Z * score.stderr], 0, 1)
            low, high = wilson_interval(share, problems) if problems > 0 else by_error
            phase, kind = timeline[score.step]
            rows.append((score.task, score.step, phase, share, low, high, kind, problems, score.metric))
    return pd.DataFrame(rows, columns=[*COLUMNS, "metric"])


@dataclass(frozen=True)
class LoggedPart:
    """A task with outcomes for only some of the problems that its tool scored, and the first step where that is so."""

    task: str
    step: int
    logged: int
    scored: int


def logged_parts(outcomes: pd.DataFrame, scores: pd.DataFrame) -> dict[str, LoggedPart]:
    """By the name under which those outcomes are analysed, so that the task's own name keeps the task's own score."""
    if scores.empty:
        return {}
    logged = outcomes.groupby(["task", "step"], observed=True)["problem_id"].nunique().to_dict()
    parts: dict[str, LoggedPart] = {}
    for score in scores.dropna(subset="problems").sort_values("step").itertuples():
        if 0 < (count := logged.get((score.task, score.step), 0)) < score.problems:
            part = LoggedPart(score.task, score.step, count, int(score.problems))
            parts.setdefault(f"{score.task} (logged part)", part)
    return parts


def logged_accuracy(part: Grid) -> pd.DataFrame:
    """Columns for the rows of its task."""
    columns = {"logged_problems": len(part.problems), "logged_accuracy": part.solved.mean(0)}
    return pd.DataFrame({"task": part.group, "step": part.steps} | columns)


def lead_table(run: RunSeries) -> pd.DataFrame:
    """Multiple choice: the right choice's lead over the best wrong one, which moves before an answer flips."""
    return pd.DataFrame(
        {"task": each.task, "step": step, "margin": lead, **change_columns(run.change(each, 0, step))}
        for each in run.of(LEAD)
        for step, lead in each.means.items()
    )


def metric_names(outcomes: pd.DataFrame, scores: pd.DataFrame) -> dict[str, str]:
    """What a tool calls each task's score, such as acc_norm, by its record or its grader. Our own rules name none."""
    names = scores.groupby("task")["metric"].first().dropna().to_dict()
    for task, grader in outcomes.groupby("task", observed=True)["grader"].first().dropna().items():
        tool, _, metric = grader.partition(":")
        if tool in ("acc", "acc_norm"):
            names[task] = tool
        elif tool == "lm-eval":
            names[task] = metric.partition(":")[0]  # a fingerprint may follow
        elif tool not in ("lighteval", "inspect", IMPORTED):  # graded anew, so the imported name no longer holds
            names.pop(task, None)
    return {task: metric.removesuffix(",none") for task, metric in names.items()}


MMLU, MMLU_SUBJECTS = "mmlu", 57
_MMLU_SUBJECT_PREFIX = "hendrycksTest-"


def unnamed_groups(tasks: Collection[str]) -> dict[str, list[str]]:
    """Before version 0.4, lm-eval scored MMLU's subjects and named no group for them."""
    subjects = sorted(task for task in tasks if task.startswith(_MMLU_SUBJECT_PREFIX))
    return {MMLU: subjects} if len(subjects) > 1 and MMLU not in tasks else {}


def problem_counts(scores: pd.DataFrame) -> pd.Series:
    """For each score. Where a tool gives no count, its standard error implies one: sqrt(p (1 - p) / (n - 1)).

    A score with neither gets the median of its task's others, or NaN.
    """
    share, error, given = (scores[name].astype(float) for name in ("accuracy", "stderr", "problems"))
    counts = given.where(given > 0, (share * (1 - share) / error.where(error > 0) ** 2 + 1).round())
    return counts.fillna(counts.groupby(scores["task"]).transform("median"))


def with_pooled_scores(scores: pd.DataFrame, groups: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Adds a score for each group that has none, over all its members' problems, at the steps that they all have."""
    pooled = []
    for name, members in groups.items() if len(scores) else ():
        own = scores.assign(problems=problem_counts(scores))[scores["task"].isin(members)]
        own = own[own.groupby("step")["task"].transform("size") == len(members)]
        if name in set(scores["task"]) or own["problems"].isna().any() or own["metric"].nunique() > 1:
            continue
        steps = own.assign(accuracy=own["accuracy"] * own["problems"]).groupby("step", as_index=False)
        sums = steps.agg({"accuracy": "sum", "problems": "sum", "metric": "first", "protocol": "first"})
        pooled.append(sums.assign(task=name, accuracy=sums["accuracy"] / sums["problems"], stderr=np.nan))
    return joined([scores, *pooled], scores.columns)
