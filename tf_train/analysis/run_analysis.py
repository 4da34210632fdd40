"""A run's analysis, as tables that are worked out when they are first asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.analysis.advice import Advice, advise
from tf_train.analysis.claims import selective_table
from tf_train.analysis.drift import drift_table
from tf_train.analysis.forgetting import COLUMNS as FORGETTING_COLUMNS
from tf_train.analysis.forgetting import forgetting_table, problem_table, training_problem_table
from tf_train.analysis.grid import counted, joined
from tf_train.analysis.likelihood import likelihood_table
from tf_train.analysis.losses import Loss, TaskSummary, find_losses, task_summaries
from tf_train.analysis.phases import (
    TrainedOn,
    TurningPoints,
    as_lists,
    continual_measures,
    phase_matrix,
    phase_table,
    recovery_table,
    training_targets,
    turns,
)
from tf_train.analysis.series import ACCURACY, TAKEOVER
from tf_train.analysis.stored_run import StoredRun
from tf_train.analysis.temporal import COLUMNS as TEMPORAL_COLUMNS
from tf_train.analysis.temporal import TemporalTables, average_table, keep_table, temporal_tables
from tf_train.checkpoints.checkpoint import step_folder
from tf_train.config.schema import ABILITY_TASKS, HOLDOUT, Report
from tf_train.data.sources import DATA_SETS
from tf_train.data.table import data_name
from tf_train.errors import UserError, did_you_mean
from tf_train.results.rollouts import RolloutStore, StepTally
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord


class RunAnalysis(StoredRun):
    def __init__(
        self, run: RunFolder, settings: Report, swept_path: Callable[[RunFolder, int], str] | None = None
    ) -> None:
        """`swept_path` finds a step of `checkpoints=`, which takes code that the analysis must do without."""
        super().__init__(run, settings.margin)
        self.settings, self._swept_path, self.model = settings, swept_path, self.state.model
        self.control: RunAnalysis | None = None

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

    @property
    def blend_steps(self) -> set[int]:
        return self.series.blend_steps

    def step_name(self, step: int) -> str:
        """A blend's number is no amount of training, so its weight goes with it."""
        if step in self.averages:
            return f"step {step} (average of {len(self.averages[step])})"
        return f"step {step}" + (f" (blend {self.blend_weights[step]:g})" if step in self.blend_weights else "")

    @cached_property
    def main_tasks(self) -> list[str]:
        return sorted(each.task for each in self.series.main(ACCURACY))

    def main_rows(self, table: pd.DataFrame) -> list[Any]:
        return list(table[table["task"].isin(self.main_tasks)].itertuples()) if len(table) else []

    @cached_property
    def all_tasks(self) -> list[str]:
        """The main tasks, and those that have no accuracy."""
        return list(dict.fromkeys([*self.main_tasks, *(e.task for e in self.series.series.values() if not e.group)]))

    @cached_property
    def every_task(self) -> set[str]:
        """With the members of groups."""
        return {task for task, _ in self.series.series}

    @cached_property
    def steps(self) -> set[int]:
        return {step for each in self.series.series.values() for step in each.steps}

    @cached_property
    def known_steps(self) -> set[int]:
        """Also those with too few results to be analysed, or none."""
        return {*self.stored_steps, *self.state.evaluation.sweep.steps, *self.state.evaluation.sweep.failed}

    @property
    def last_step(self) -> int:
        """The last that was trained."""
        return max(self.known_steps - self.blend_steps - {*self.blend_weights, *self.averages}, default=0)

    @cached_property
    def thinned(self) -> dict[str, tuple[int, int]]:
        """For tasks where forgetting and Temporal Sampling count only some checkpoints: how many, and of how many."""
        sizes = {g.task: (len(counted(g, self.settings.checkpoints)), len(g.trained)) for g in self.grids}
        return {task: (some, every) for task, (some, every) in sizes.items() if some < every}

    @cached_property
    def likelihood(self) -> pd.DataFrame:
        return self._with_weights(likelihood_table(self.series, self.texts))

    @cached_property
    def drift(self) -> pd.DataFrame:
        return self._with_weights(drift_table(self.series, self.responses))

    @cached_property
    def turns(self) -> list[TurningPoints]:
        return list(turns(self.series)) if self.one_phase else []

    @cached_property
    def losses(self) -> list[Loss]:
        return find_losses(self, self.turns)

    @cached_property
    def summaries(self) -> list[TaskSummary]:
        return task_summaries(self.series, self.losses, self.turns, self.target)

    @cached_property
    def forgetting(self) -> pd.DataFrame:
        table = joined((forgetting_table(grid, self.settings.checkpoints) for grid in self.grids), FORGETTING_COLUMNS)
        if self.run.recheck.exists() and len(table):
            table["engine_noise"] = table["task"].map(_flips_in_recheck(self.run))
        return table

    @cached_property
    def problems(self) -> pd.DataFrame:
        return joined(problem_table(grid, self.settings.checkpoints) for grid in self.grids if not grid.pooled)

    @cached_property
    def trained_on(self) -> tuple[TrainedOn, list[str]]:
        """Each phase's tasks, and the phases for which the user or the run's record says so."""
        tasks, stated = {each.task for each in self.series.of(ACCURACY)}, as_lists(self.settings.trained_on)
        for phase, own in stated.items():
            if (task := min(set(own) - tasks, default=None)) is not None and not self.series.put_off:
                raise UserError(f"report.trained_on.{phase}={task}: there is no such task.{did_you_mean(task, tasks)}")
        known = {}
        for trained in self.state.training.all_phases:
            # The name of a file or a hub id that matches no task does not say what is in it.
            if (own := _tasks_trained_on(trained, tasks)) or trained.data.keys() <= DATA_SETS.keys():
                known[trained.name] = own
        return training_targets(self.series, known | stated)

    @cached_property
    def phases(self) -> pd.DataFrame:
        return phase_table(self.series, *self.trained_on)

    @cached_property
    def trained_phases(self) -> pd.DataFrame:
        """Without blends, which are a remedy beside the line of training, and no later part of it."""
        return self.phases[~self.phases["blend"]] if len(self.phases) else self.phases

    @property
    def one_phase(self) -> bool:
        return sum(not phase.blend for phase in self.series.phases) < 2

    @cached_property
    def selective(self) -> pd.DataFrame:
        return selective_table(self.trained_phases)

    @cached_property
    def recovery(self) -> pd.DataFrame:
        return recovery_table(self.series, self.control.series if self.control else None)

    @cached_property
    def trained_recovery(self) -> pd.DataFrame:
        table = self.recovery
        return table[table["recovery"].isin(self.trained_phases["phase"])] if len(table) else table

    @cached_property
    def continual(self) -> dict[str, object] | None:
        is_repair = self.state.training.repaired_step  # which teaches nothing new
        return None if is_repair else continual_measures(phase_matrix(self.series), self.trained_on[0])

    @cached_property
    def _temporal(self) -> list[TemporalTables]:
        return [temporal_tables(grid, self.settings) for grid in self.grids]

    @cached_property
    def temporal_sampling(self) -> pd.DataFrame:
        return joined((each.mixed for each in self._temporal), TEMPORAL_COLUMNS)

    @cached_property
    def checkpoints_alone(self) -> pd.DataFrame:
        return joined(each.alone for each in self._temporal)

    @cached_property
    def average(self) -> pd.DataFrame:
        return joined(average_table(grid, self.averages, self.settings) for grid in self.grids)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        names = ["step", "phase", "loss", "reward", "entropy", "response_tokens"]
        return pd.DataFrame(self.run.read_metrics()[0], columns=names)

    @cached_property
    def tallies(self) -> dict[str, list[StepTally]]:
        """Of each RL phase."""
        steps = set(self.metrics["step"])
        phases = (phase.name for phase in self.state.training.trained if phase.method == "grpo")
        return {name: RolloutStore(self.run, name).tallies(steps) for name in phases}

    @cached_property
    def training_problems(self) -> pd.DataFrame:
        tables = {phase: training_problem_table(own) for phase, own in self.tallies.items()}
        return joined(
            table.assign(phase=phase).merge(RolloutStore(self.run, phase).problems(), "left")
            for phase, table in tables.items()
            if len(table)
        )

    @cached_property
    def keep(self) -> pd.DataFrame:
        return joined(keep_table(grid, self.settings.budget, self.settings.max_t) for grid in self.grids)

    @cached_property
    def target(self) -> str | None:
        """The user's, or the one task that the first phase is known to have trained on, or its held-out rows.

        Where training was done elsewhere and only one task is scored, it is that task.
        """
        if self.settings.target:
            return self.settings.target
        tasks = {each.task for each in self.series.checked if each.measure != TAKEOVER and not each.is_ability}
        if trained := self.state.training.trained:
            named = _tasks_trained_on(replace(trained[0], holdout_tasks=[]), set(self.main_tasks) - {*ABILITY_TASKS})
            return named[0] if len(named) == 1 else min(tasks.intersection(trained[0].holdout_tasks), default=None)
        if HOLDOUT in tasks:
            return HOLDOUT
        return tasks.pop() if len(tasks) == 1 and tasks <= set(self.main_tasks) and len(self.steps) > 1 else None

    @cached_property
    def advice(self) -> Advice | None:
        """Among this run's checkpoints alone."""
        return advise({".": self.series}, self.target) if self.target and not self.series.unreached else None


def _tasks_trained_on(phase: PhaseRecord, tasks: set[str]) -> list[str]:
    """By name: sums for sums_train.csv, gsm8k for openai/gsm8k:main, and arc_easy for allenai/ai2_arc:ARC-Easy."""
    names = {data_name(Path(part)) for source in phase.data for part in source.split(":")[:2]}
    names = {name.lower().replace("-", "_") for name in names}
    names |= {name.removesuffix("_train") for name in names}
    names.update(phase.holdout_tasks)
    return sorted(task for task in tasks if task.lower().replace("-", "_") in names)


def _flips_in_recheck(run: RunFolder) -> pd.Series:
    same = ["task", "step", "problem_id", "sample", "weights", "protocol", "problem_content", "reference", "grader"]
    stores = OutcomeStore(run), OutcomeStore(RunFolder(run.recheck))
    both = pd.merge(*(store.load([*same, "rule_correct"]).dropna() for store in stores), on=same)
    return (both["rule_correct_x"] != both["rule_correct_y"]).groupby(both["task"]).mean()
