"""A run's stored results as its gain on a target and its losses elsewhere, in the form in which runs are paired."""

from collections import defaultdict

import numpy as np
import pandas as pd

from tf_train.analysis.changes import ACCURACY, FIRST_TOKEN_KL, KL, TEXT, Changes, RunChanges
from tf_train.analysis.grid import Grid
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.ship import Checks
from tf_train.config.schema import HOLDOUT
from tf_train.report.run_analysis import RunAnalysis
from tf_train.results.schema import IDENTITY
from tf_train.results.store import OutcomeStore


def run_changes(analysis: RunAnalysis, target: str, by_accuracy: bool) -> RunChanges | None:
    """None where the target, or a task that is checked, has no step 0 to measure from."""
    checks = Checks(analysis.grids, target, analysis.settings.margin, analysis.other_evidence)
    grid, texts = analysis.grid(target), next((each for each in analysis.texts if each.task == target), None)
    if checks.tasks_lacking(0):
        return None
    graded = _Graded(analysis)
    if by_accuracy and grid and grid.has_base:
        gain = graded.changes(grid)
    elif not by_accuracy and texts and texts.has_base:
        gain = _relative_rise(texts).negated()
    else:
        return None

    def is_elsewhere(task: str) -> bool:
        return task != target and not task.startswith(HOLDOUT)

    losses = {}
    for samples in (each for each in analysis.base_samples if each.has_base and is_elsewhere(each.task)):
        losses[KL, samples.task] = Changes.in_nats(samples, samples.nats, samples.tokens[:, 0])
        losses[FIRST_TOKEN_KL, samples.task] = Changes.in_nats(samples, samples.first_nats, np.ones(len(samples.ids)))
    for each in analysis.texts:
        if ("likelihood", each.task) in checks.names and is_elsewhere(each.task):
            losses[TEXT, each.task] = _relative_rise(each)
    for other in (each for each in checks.other_grids if is_elsewhere(each.task)):
        losses[ACCURACY, other.task] = graded.changes(other).negated()
    return RunChanges(gain, losses, checks)


def _relative_rise(texts: ScoredTexts) -> Changes:
    return Changes.in_nats(texts, texts.nats, texts.nats[:, 0])


class _Graded:
    """What was asked and who graded it. Two files' held-out rows have the same task name and the same ids."""

    def __init__(self, analysis: RunAnalysis) -> None:
        self._groups, self._judge = analysis.groups, analysis.state.judge.model
        self._contents: dict[str, str] = defaultdict(str)
        self._graders: dict[str, set[str]] = defaultdict(set)
        stored = OutcomeStore(analysis.run).load([*IDENTITY, "problem_content", "grader"], steps=[0])
        for row in stored.drop_duplicates(["task", "problem_id"]).fillna("").itertuples():
            self._contents[f"{row.task}/{row.problem_id}"] = row.problem_content
            self._graders[row.task].add(row.grader)

    def changes(self, grid: Grid) -> Changes:
        names = grid.problems if grid.pooled else [f"{grid.task}/{problem}" for problem in grid.problems]
        tasks = self._groups[grid.task] if grid.pooled else [grid.task]
        graders = sorted({grader for task in tasks for grader in self._graders[task]})
        judge = self._judge if grid.rows["judged"].any() and not grid.awaiting_judge else None
        problems = pd.Index([f"{name} {self._contents[name]}" for name in names])
        return Changes.in_accuracy(grid, f"{grid.protocol} {graders} {judge}", problems)
