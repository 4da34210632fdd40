"""What `eval`, `check`, `run` and `grade` share: finding the machine and the tasks, a sweep, and what follows it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.config.per_task import refuse_absent_tasks
from tf_train.config.schema import HOLDOUT, Config, Eval
from tf_train.config.stages import GradingConfig, SweepConfig
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, UserError
from tf_train.evaluation.grades.regrading import Regrading
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.report import publish
from tf_train.pipeline.settings.remember import remember_evaluation, remember_scorers
from tf_train.pipeline.settings.settle import Settings, newly_set_tasks, stored_config
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.tasks.catalog import KNOWN_TASKS, HeldOut, distinct_sources, is_single_task, load_tasks
from tf_train.tasks.problem import Task
from tf_train.training.data.overlap_record import complete_overlaps, training_run

EarlyEnd = Callable[[Sweep, WorkerPool], bool]  # scores a part of a sweep first, and says whether to leave the rest
_NODE_GPUS, _GPU_GB = 8, 80


@dataclass(frozen=True)
class Scoring:
    """What the sweeps of all of a command's runs share."""

    tasks: Sequence[Task]
    scored_whole: Collection[str]  # despite eval.until_decided
    resources: WorkerResources
    scorers: Scorers
    guarded: Sequence[Task] = ()
    concurrent: WorkerResources | None = None  # the workers that score while a study trains

    def sweep(self, config: Config, run: RunFolder, model: ModelUnderTest, steps: Sequence[int] = ()) -> Sweep:
        """With `steps`, a look at only those while the run trains."""
        if steps:
            config = replace(config, eval=replace(config.eval, steps=list(steps), every=None, recheck=False))
        return Sweep(SweepConfig.of(config), run, self.tasks, model, self.resources, self.scored_whole)

    def complete(self, sweep: Sweep) -> None:
        """For a decision that needs all of its scores, with the judge's verdicts."""
        sweep.raise_if_incomplete()
        with sweep.folder.working("eval"):
            self.scorers.apply(sweep.folder)


def find_machine(settings: Settings, shared: Sequence[Path]) -> Machine:
    """Every node must see `shared`. A dry run asks no cluster, and may plan for a GPU node from elsewhere."""
    config, asked = settings.config, settings.config.plan
    if not config.dry_run:
        return survey(config.ray_address, settings.run.path, shared)
    here = replace(Machine.here(), is_only_planned_for=True)
    if not (asked.gpus or asked.gpu_gb or asked.nodes > 1 or (config.train.device == "cuda" and not here.gpus)):
        return here
    gpus = asked.gpus or here.gpus or max(_NODE_GPUS, config.train.processes or 0)
    each = int(asked.gpu_gb * 2**30) if asked.gpu_gb else gpu_memory(here) or _GPU_GB << 30
    return replace(here, gpus=gpus, nodes=asked.nodes, planned_gpu_bytes=each)


def find_tasks(settings: Settings, limits: Eval, held_out: HeldOut | None) -> list[Task]:
    """A dry run leaves out those that may need a download."""
    config = settings.config

    def is_on_disk(source: str) -> bool:
        if source == HOLDOUT:
            return held_out is not None
        return is_single_task(source) and bool(config.data_dir or source not in KNOWN_TASKS)

    sources = distinct_sources(config.tasks, limits)
    if config.dry_run and (on_disk := list(filter(is_on_disk, sources))) != sources:
        # The other tasks, and the members of their groups, may have settings of their own.
        return load_tasks(on_disk, config.data_dir, limits, limits.per_task, held_out or dict) if on_disk else []
    named = newly_set_tasks(settings.request, settings.run)
    tasks = load_tasks(sources, config.data_dir, limits, named, held_out or dict)
    refuse_absent_tasks(named, {name for task in tasks for name in (task.name, task.group) if name})
    return tasks


def make_scorers(settings: Settings, machine: Machine, has_work: bool) -> Scorers:
    """A run's own judge need not fit this machine as long as it has nothing to judge."""
    config, request = settings.config, settings.request
    judge_is_off = request.names("judge.model") and not config.judge.model
    scorers = Scorers(GradingConfig.of(config), machine, judge_is_off)
    if (has_work or request.names("judge", "reward")) and not config.dry_run:
        scorers.check()
    return scorers


def run_sweep(
    sweep: Sweep, config: Config, pool: WorkerPool, watching: Watching | None = None, ends_early: EarlyEnd | None = None
) -> bool:
    """False if it has ended early."""
    with sweep.folder.working("eval"):
        sweep.read_checkpoints(watching=bool(watching))
        base = sweep.model.base
        remember_evaluation(replace(config, model=base.name) if base else config, sweep.folder)
        _record_overlaps(sweep, config)
        sweep.begin(watching=bool(watching))
        if ends_early and ends_early(sweep, pool):
            return False
        sweep.run(pool, watching)
        if watching:  # phases may have begun since
            _record_overlaps(sweep, config)
    return True


def _record_overlaps(sweep: Sweep, config: Config) -> None:
    if trained_in := training_run(config.checkpoints, sweep.folder):
        data_dir = config.data_dir or stored_config(trained_in).data_dir
        complete_overlaps(sweep.folder, sweep.tasks, config.eval, trained_in, data_dir)


def finish_scoring(
    work: Mapping[RunFolder, Sweep | Regrading],
    scorers: Scorers,
    settings: Settings,
    show: ShowReport,
    checked_step: int | None = None,
) -> dict[str, Any]:
    """Apply the judge and the reward model, report what was scored, and fail for what was not. Returns the verdict."""
    report = partial(publish, settings.run, settings.config.report, settings.compared, show, checked_step)
    try:
        try:
            for run in work:
                with run.working("eval"):
                    remember_scorers(settings.config, run)
                    scorers.apply(run)
        except (UserError, RunError):
            with suppress(UserError):
                report()
            raise
        return report()
    finally:
        for each in work.values():
            each.raise_if_incomplete()
