"""A run's analysis, as tables that are worked out when they are first asked for."""

from collections.abc import Callable, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.analysis import phases, temporal
from tf_train.analysis.accuracy import COLUMNS as ACCURACY_COLUMNS
from tf_train.analysis.accuracy import accuracy_table, logged_accuracy, logged_parts, reported_accuracy
from tf_train.analysis.drift import Responses, drift_table, responses_by_step
from tf_train.analysis.early_stopping import undecided_accuracy, undecided_likelihood
from tf_train.analysis.forgetting import COLUMNS as FORGETTING_COLUMNS
from tf_train.analysis.forgetting import forgetting_table, problem_table
from tf_train.analysis.grid import Grid, grids, joined
from tf_train.analysis.keep import keep_table
from tf_train.analysis.likelihood import ScoredTexts, likelihood_table, scored_texts
from tf_train.analysis.losses import Loss, accuracy_loss, diversity_losses, falls, likelihood_losses, takeover_losses
from tf_train.analysis.margins import margin_table
from tf_train.analysis.pool import counted
from tf_train.analysis.recovery import recovery_table
from tf_train.analysis.ship import OtherEvidence, ship_table
from tf_train.analysis.turns import turn_table
from tf_train.analysis.whole_scores import (
    problem_counts,
    unnamed_groups,
    whole_change_table,
    whole_turn_table,
    with_pooled_scores,
)
from tf_train.checkpoints.checkpoint import step_folder
from tf_train.config.schema import HOLDOUT, Report
from tf_train.data.sources import DATA_SETS
from tf_train.data.table import data_name
from tf_train.errors import UserError, did_you_mean
from tf_train.report.lost_responses import responses_around
from tf_train.report.metric_names import metric_names
from tf_train.results.compact import load_compact
from tf_train.results.schema import DRIFT_LIKELIHOODS, DRIFT_RESPONSES, LIKELIHOODS
from tf_train.results.staging import between_imports
from tf_train.results.store import OutcomeStore, load_scores
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord, RunState


class RunAnalysis:
    def __init__(
        self, run: RunFolder, settings: Report, swept_path: Callable[[RunFolder, int], str] | None = None
    ) -> None:
        """`swept_path` finds a step of `checkpoints=`, which takes code that the report must do without."""
        self.run, self.settings, self._swept_path = run, settings, swept_path
        self.control: RunAnalysis | None = None
        self.state, outcomes, self.scores, self.lost_files = between_imports(run, lambda: _read_results(run))
        self.logged_parts = logged_parts(outcomes, self.scores)
        if self.logged_parts:
            names = {part.task: name for name, part in self.logged_parts.items()}
            outcomes["task"] = outcomes["task"].cat.rename_categories(names)
        self.groups: dict[str, list[str]] = {}
        for name, task in self.state.evaluation.evaluated.items():
            if task.group:
                self.groups.setdefault(task.group, []).append(name)
        self.groups |= self.state.imported.groups if self.state.imported else {}
        logged = set(outcomes["task"].unique()) if len(outcomes) else set()
        self.groups = unnamed_groups({*logged, *self.scores.get("task", ())}) | self.groups
        self.ungraded = outcomes.loc[outcomes["correct"].isna(), "task"].value_counts() if len(outcomes) else {}
        judge, swept = self.state.judge, self.state.evaluation.sweep.steps
        judged = bool(len(outcomes) and judge.model and (not judge.optional or outcomes["judge"].notna().any()))
        wholes = {name: part.task for name, part in self.logged_parts.items()}
        self.grids: list[Grid] = [
            replace(
                grid, group=wholes.get(grid.task, grid.group), is_partial=self._is_partial(grid.task, grid.problems)
            )
            for grid in (grids(outcomes, swept, self.groups, judged) if len(outcomes) else ())
        ]
        unpooled = {name: members for name, members in self.groups.items() if not self.grid(name)}
        self.scores = with_pooled_scores(self.scores, unpooled)
        self._metric_names = metric_names(outcomes, self.scores)
        self.texts: list[ScoredTexts] = [
            replace(each, is_partial=self._is_partial(each.task, each.ids))
            for each in scored_texts(OutcomeStore(run, LIKELIHOODS).load(), run)
        ]
        self.base_samples: list[ScoredTexts] = list(scored_texts(OutcomeStore(run, DRIFT_LIKELIHOODS).load(), run))
        self.responses: list[Responses] = list(responses_by_step(OutcomeStore(run, DRIFT_RESPONSES).load()))
        if not (self.grids or self.texts or self.base_samples) and self.scores.empty:
            raise UserError(f"{run.path} has no outcomes yet. Run `tf-train eval` on it first.")

    def _is_partial(self, name: str, compared: Sized) -> bool:
        evaluated = self.state.evaluation.evaluated
        tasks = [evaluated[task] for task in self.groups.get(name, [name]) if task in evaluated]
        return any(task.scored for task in tasks) and len(compared) < sum(task.problems for task in tasks)

    @property
    def model(self) -> str | None:
        return self.state.model

    def checkpoint(self, step: int) -> tuple[str, bool]:
        """Its folder or hub id, which is empty where that is not known, and whether it has been deleted."""
        state, origin = self.state, self.state.training.origin
        if state.checkpoints:
            if not self._swept_path:
                return "", False
            path = self._swept_path(self.run, step)
            return path, not path or (Path(path).is_absolute() and not Path(path).exists())
        folder = step_folder(self.run, step)
        if origin and step in origin.steps and not folder.exists():
            folder = step_folder(RunFolder(origin.run), step)
        if folder.exists() or state.training.trained:
            return str(folder), not folder.exists()
        return "", False

    def grid(self, task: str) -> Grid | None:
        return next((grid for grid in self.grids if grid.task == task), None)

    def metric(self, task: str) -> str:
        """The tool's own name for it, where "accuracy" would hide which of several it is."""
        grid = self.grid(task)
        members = self.groups[task] if grid and grid.pooled else [task]
        names = {self._metric_names.get(member) for member in members}
        if len(names) == 1 and (name := names.pop()):
            return name
        return "mean score" if grid and grid.has_partial_credit else "accuracy"

    @cached_property
    def blend_weights(self) -> dict[int, float]:
        """For each step that this run blended, the share of the earlier model in it."""
        phases = (phase for phase in self.state.training.trained if phase.method == "blend")
        return {step: weight for phase in phases for step, weight in enumerate(phase.weights or (), phase.start + 1)}

    @cached_property
    def blend_steps(self) -> set[int]:
        every: list[Grid | ScoredTexts] = [*self.grids, *self.texts, *self.base_samples]
        kinds = {int(step): kind for each in every for step, kind in zip(each.steps, each.kinds, strict=True)}
        return {step for step, kind in kinds.items() if kind == "blend"}

    def step_name(self, step: int) -> str:
        """A blend's number is no amount of training, so its weight goes with it."""
        return f"step {step}" + (f" (blend {self.blend_weights[step]:g})" if step in self.blend_weights else "")

    def _with_weights(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(weight=table["step"].map(self.blend_weights)) if self.blend_weights else table

    @cached_property
    def main_tasks(self) -> list[str]:
        """Without the members of a group, for which the group stands."""
        with_outcomes, shown = {grid.task for grid in self.grids if not grid.group}, set(self.accuracy["task"])
        members = {task for name in shown & self.groups.keys() for task in self.groups[name]} - with_outcomes
        return [task for task in self.accuracy["task"].unique() if task not in members]

    def main_rows(self, table: pd.DataFrame) -> list[Any]:
        return list(table[table["task"].isin(self.main_tasks)].itertuples()) if len(table) else []

    @cached_property
    def group_of(self) -> dict[str, str]:
        """For each task that a group stands for."""
        shown = {name: members for name, members in self.groups.items() if name in self.main_tasks}
        return {task: name for name, members in shown.items() for task in members if task not in self.all_tasks}

    @cached_property
    def all_tasks(self) -> list[str]:
        """The main tasks, and those that have no accuracy."""
        members = {task for own in self.groups.values() for task in own} & set(self.accuracy["task"])
        others = (each.task for each in (*self.texts, *self.base_samples) if each.task not in members)
        return list(dict.fromkeys([*self.main_tasks, *others]))

    @cached_property
    def every_task(self) -> set[str]:
        """With the members of groups."""
        return {*self.accuracy["task"], *self.likelihood["task"], *self.drift["task"]}

    @cached_property
    def steps(self) -> set[int]:
        return {*self.accuracy["step"], *self.likelihood["step"], *self.drift["step"]}

    @cached_property
    def thinned(self) -> dict[str, tuple[int, int]]:
        """For tasks where forgetting and Temporal Sampling count only some checkpoints: how many, and of how many."""
        sizes = {g.task: (len(counted(g, self.settings.checkpoints)), len(g.line) - g.has_base) for g in self.grids}
        return {task: (some, every) for task, (some, every) in sizes.items() if some < every}

    @cached_property
    def accuracy(self) -> pd.DataFrame:
        own = joined(accuracy_table(grid) for grid in self.grids if grid.task not in self.logged_parts)
        table = _or_empty(joined([own, reported_accuracy(self.scores, own)]), ACCURACY_COLUMNS)
        table = table.sort_values(["task", "step"], ignore_index=True)
        parts = joined(logged_accuracy(grid) for grid in self.grids if grid.task in self.logged_parts)
        return self._with_weights(table.merge(parts, how="left", on=["task", "step"]) if len(parts) else table)

    @cached_property
    def likelihood(self) -> pd.DataFrame:
        return self._with_weights(likelihood_table(self.texts, self.settings.margin))

    @cached_property
    def drift(self) -> pd.DataFrame:
        return self._with_weights(drift_table(self.base_samples, self.responses))

    @cached_property
    def steps_taken_over(self) -> set[int]:
        return {each.step for each in self.responses if each.risen}

    @cached_property
    def margins(self) -> pd.DataFrame:
        return margin_table(self.grids)

    @cached_property
    def losses(self) -> list[Loss]:
        main = [grid for grid in self.grids if grid.task in self.main_tasks]
        fallen = falls(main, self.trained_phases, self.whole_run, self.turning_points)
        texts = responses_around(fallen, OutcomeStore(self.run))
        return [
            *takeover_losses(self.responses),
            *(accuracy_loss(fall, *pair) for fall, pair in zip(fallen, texts, strict=True)),
            *diversity_losses(main),
            *likelihood_losses(self.texts, self.likelihood),
        ]

    @cached_property
    def forgetting(self) -> pd.DataFrame:
        table = joined(forgetting_table(grid, self.settings.checkpoints) for grid in self.grids)
        if self.run.recheck.exists() and len(table):
            table["engine_noise"] = table["task"].map(_flips_in_recheck(self.run))
        return _or_empty(table, FORGETTING_COLUMNS)

    @cached_property
    def problems(self) -> pd.DataFrame:
        return joined(problem_table(grid, self.settings.checkpoints) for grid in self.grids if not grid.pooled)

    @cached_property
    def phases(self) -> pd.DataFrame:
        tasks, stated = {grid.task for grid in self.grids}, phases.as_lists(self.settings.trained_on)
        names = {span.name for grid in self.grids for span in phases.spans(grid)}
        for phase, own in stated.items():
            for task in set(own) - tasks:
                raise UserError(f"report.trained_on.{phase}={task}: there is no such task.{did_you_mean(task, tasks)}")
        guessed = {name: own for name in names if (own := [task for task in tasks if task.lower() == name.lower()])}
        known = {}
        for trained in self.state.training.trained:
            # The name of a file or a hub id that matches no task does not say what is in it.
            if (own := _tasks_trained_on(trained, tasks)) or trained.data.keys() <= DATA_SETS.keys():
                known[trained.name] = own
        return phases.phase_table(self.grids, self.settings.margin, known | stated, guessed)

    @cached_property
    def trained_phases(self) -> pd.DataFrame:
        """Without blends, which are a remedy beside the line of training, and no later part of it."""
        return self.phases[~self.phases["blend"]] if len(self.phases) else self.phases

    @property
    def one_phase(self) -> bool:
        return self.trained_phases["phase"].nunique() < 2

    @cached_property
    def selective(self) -> pd.DataFrame:
        return phases.selective_table(self.trained_phases)

    @cached_property
    def recovery(self) -> pd.DataFrame:
        return recovery_table(self.grids, self.phases, self.control.grids if self.control else ())

    @cached_property
    def trained_recovery(self) -> pd.DataFrame:
        table = self.recovery
        return table[table["recovery"].isin(self.trained_phases["phase"])] if len(table) else table

    @cached_property
    def turning_points(self) -> pd.DataFrame:
        return joined([turn_table(self.grids if self.one_phase else []), whole_turn_table(self._whole_scores)])

    @cached_property
    def whole_run(self) -> pd.DataFrame:
        """Each task's change from its first step to the last that was trained."""
        margin = self.settings.margin
        return joined([phases.whole_run_table(self.grids, margin), whole_change_table(self._whole_scores, margin)])

    @cached_property
    def _whole_scores(self) -> pd.DataFrame:
        """The curves of the tasks that have no outcomes."""
        curves = self.accuracy[~self.accuracy["task"].isin({grid.task for grid in self.grids})]
        tasks = curves["task"]
        return curves.assign(problems=tasks.map(problem_counts(self.scores)), group=tasks.map(self.group_of))

    @cached_property
    def _temporal(self) -> list[temporal.TemporalTables]:
        return [temporal.temporal_tables(grid, self.settings) for grid in self.grids]

    @cached_property
    def temporal_sampling(self) -> pd.DataFrame:
        return _or_empty(joined(each.mixed for each in self._temporal), temporal.COLUMNS)

    @cached_property
    def checkpoints_alone(self) -> pd.DataFrame:
        return joined(each.alone for each in self._temporal)

    @cached_property
    def keep(self) -> pd.DataFrame:
        return joined(keep_table(grid, self.settings.budget, self.settings.max_t) for grid in self.grids)

    @cached_property
    def target(self) -> str | None:
        """The user's, or else the one task that the first phase is known to have trained on, or its held-out rows."""
        trained, tasks = self.state.training.trained, {*self.main_tasks, *(each.task for each in self.texts)}
        named = _tasks_trained_on(replace(trained[0], holdout_tasks=[]), set(self.main_tasks)) if trained else []
        held_out = sorted(tasks.intersection(trained[0].holdout_tasks if trained else [HOLDOUT]))
        return self.settings.target or (named[0] if len(named) == 1 else next(iter(held_out), None))

    @cached_property
    def other_evidence(self) -> OtherEvidence:
        whole = self.accuracy[self.accuracy["task"].isin(set(self.main_tasks) - {grid.task for grid in self.grids})]
        return OtherEvidence(whole, self.texts, self.likelihood, self.drift)

    @cached_property
    def ship(self) -> pd.DataFrame:
        """Among this run's checkpoints alone."""
        if not self.target or not (self.grids or self.texts or self.base_samples):
            return pd.DataFrame()
        return ship_table(self.grids, self.target, self.settings.margin, self.other_evidence)

    @cached_property
    def undecided(self) -> set[str]:
        """The tasks and groups that `eval.until_decided` goes on with. A group's members are not waited for."""
        margin, main = self.settings.margin, [grid for grid in self.grids if not grid.group]
        members = {grid.task for grid in self.grids if grid.group}
        by_likelihood = undecided_likelihood(self.likelihood, margin) - members
        return undecided_accuracy(main, self.phases, self.ship, margin) | by_likelihood


def _read_results(run: RunFolder) -> tuple[RunState, pd.DataFrame, pd.DataFrame, dict[str, list[str]]]:
    """The state, the outcomes, the scores of whole tasks, and by source any imported files that are gone."""
    state, store = run.state, OutcomeStore(run)
    files = state.imported.files if state.imported else {}
    lost = {source: names for source, own in files.items() if (names := store.missing(own))}
    return state, load_compact(store), load_scores(run), lost


def _or_empty(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    return table if len(table) else pd.DataFrame(columns=columns)


def _tasks_trained_on(phase: PhaseRecord, tasks: set[str]) -> list[str]:
    """By name: sums for sums_train.csv, gsm8k for openai/gsm8k:main, and arc_easy for allenai/ai2_arc:ARC-Easy."""
    names = {data_name(Path(part)) for source in phase.data for part in source.split(":")[:2]}
    names = {name.lower().replace("-", "_") for name in names}
    names |= {name.removesuffix("_train") for name in names}
    names.update(phase.holdout_tasks)
    return sorted(task for task in tasks if task.lower().replace("-", "_") in names)


def _flips_in_recheck(run: RunFolder) -> pd.Series:
    same = ["task", "step", "problem_id", "sample", "weights", "protocol", "problem_content", "reference", "grader"]
    first, second = (
        OutcomeStore(each).load([*same, "rule_correct"]).dropna() for each in (run, RunFolder(run.recheck))
    )
    both = first.merge(second, on=same)
    return (both["rule_correct_x"] != both["rule_correct_y"]).groupby(both["task"]).mean()
