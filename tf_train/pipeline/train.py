"""`train`: train the study's runs and save their checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import check_steps
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.per_task import unlimited
from tf_train.config.schema import Config
from tf_train.config.stages import SweepConfig, TrainingConfig
from tf_train.engines.resources import WorkerResources, resources_for_study
from tf_train.engines.vllm_limits import obstacles_after_training
from tf_train.errors import UserError
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.sweep import Sweep
from tf_train.pipeline import dry_run
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.evaluate import engine_defaults, make_scorers
from tf_train.pipeline.settings.remember import remember_training
from tf_train.pipeline.settings.settle import settle_study, stored_config
from tf_train.pipeline.settings.trust import judge_risks, require_trust, task_risks, training_risks
from tf_train.pipeline.study_runs import held_out_by, study_runs
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.runtime.preflight import preflight
from tf_train.tasks.catalog import held_out_of, load_tasks
from tf_train.tasks.problem import Task
from tf_train.terminal import say, step_list, warn
from tf_train.training.data.study_data import StudyData
from tf_train.training.disk_space import check_free_space, peak_bytes
from tf_train.training.run_trainer import RunTrainer


@dataclass(frozen=True)
class Scoring:
    sweep: Sweep
    tasks: Sequence[Task]
    resources: WorkerResources
    concurrent: WorkerResources | None  # the workers that score while the study trains
    scorers: Scorers


@dataclass(frozen=True)
class ReadyRun:
    config: Config
    trainer: RunTrainer
    base: BaseModel
    scoring: Scoring | None

    def train(self, alongside: AbstractContextManager[None]) -> None:
        run = self.trainer.run
        with run.working("train") as lock:
            self.trainer.check_unchanged(self.base)
            remember_training(self.config, run, has_work=not self.trainer.is_done())
            with alongside:
                self.trainer.train(self.base, lock)


def main(request: Request, show: ShowReport) -> None:
    config = settle(request, evaluate=False)
    if config.dry_run:
        return dry_run.show_study(config, evaluate=bool(config.tasks))
    for ready in prepare(request, config, evaluate=False):
        ready.train(nullcontext())
        run = ready.trainer.run
        say(f"Saved in {run.checkpoints}: steps {step_list(saved_steps(run))}")
    return None


def settle(request: Request, evaluate: bool) -> Config:
    asked = request.config
    if asked.checkpoints:
        raise UserError("checkpoints= is for `tf-train eval`. To train on from a checkpoint, set branch_from=.")
    run = RunFolder(asked.out or "OUT" if asked.dry_run else require(asked.out, "out", "runs/first"))
    config = settle_study(request, run)
    _check_holds_no_sweep(run)
    risks = [*training_risks(config), *task_risks(config.tasks, config.eval)]
    require_trust([*risks, *judge_risks(config.judge)] if evaluate else risks, request, run)
    return config


def prepare(request: Request, config: Config, evaluate: bool) -> Iterator[ReadyRun]:
    """The study's runs. Whatever can be refused in any of them is refused first, the quickest checks first."""
    parts = study_runs(config)

    @cache
    def test_tasks() -> list[Task]:
        if evaluate or config.tasks:
            # Whole, because a later command may raise eval.limit, and the overlap check should cover that.
            held_out = held_out_by(parts[0].config, parts[0].folder, data)
            return load_tasks(config.tasks, config.data_dir, unlimited(config.eval), held_out=held_out)
        return _earlier_tasks(request, parts[0].folder)

    data: StudyData = StudyData(config.data_dir, lambda: test_tasks() or None)
    trainers = [RunTrainer(TrainingConfig.of(part.config), part.folder, data, part.same_base_as) for part in parts]
    main_run, has_work = trainers[0].run, not all(trainer.is_done() for trainer in trainers)
    check_steps(config.eval.steps, [step for trainer in trainers for step in trainer.planned_steps()])
    tasks = test_tasks() if evaluate or config.tasks or has_work else []

    bases = [trainer.find_base() for trainer in trainers]
    shared = [base.folder for base in bases] + [path for each in trainers for path in each.files_read_by_workers()]
    machine = survey(config.ray_address, main_run.path, shared)
    if evaluate:
        to_train = zip(trainers, bases, strict=True)
        obstacles = (
            found for each, base in to_train for found in obstacles_after_training(base.folder, each.lora_rank)
        )
        defaults = engine_defaults(main_run, obstacles, config, machine)
        resources, concurrent = resources_for_study(config.eval, machine, defaults)
        scorers = make_scorers(request, config, machine, has_work)
        if has_work:  # now, and not after days of training
            preflight(machine, resources.checked().needs())
            machine = concurrent.checked().left_for_training() if concurrent else machine
    needed = peak_bytes([trainer.disk_space(base, machine) for trainer, base in zip(trainers, bases, strict=True)])
    check_free_space(needed - sum(trainer.bytes_of_state() for trainer in trainers), main_run)

    ready = []
    for part, trainer, base in zip(parts, trainers, bases, strict=True):
        own, scoring = replace(part.config, model=trainer.config.model), None
        if evaluate:
            sweep = Sweep(SweepConfig.of(own), trainer.run, tasks, ModelUnderTest.of_base(base), resources)
            sweep.compare_prompts(trainer.records)
            scoring = Scoring(sweep, tasks, resources, concurrent, scorers)
        trainer.prepare(base, scoring.sweep.renderer if scoring else Renderer(base.folder), machine)
        ready.append(ReadyRun(own, trainer, base, scoring))
    # A study's controls and other models train on the same rows.
    for warning in dict.fromkeys(warning for trainer in trainers for warning in trainer.find_overlaps(tasks)):
        warn(warning)
    for each in ready:
        if len(ready) > 1:
            say(f"Run {each.trainer.run.path}: {each.base.name}")
        yield each


def _check_holds_no_sweep(run: RunFolder) -> None:
    state = run.state
    if swept := state.checkpoints or (state.imported and list(state.imported.contents)):
        raise UserError(f"{run.path} holds a sweep of {swept}, and a run is one lineage. Choose another out=.")


def _earlier_tasks(request: Request, run: RunFolder) -> list[Task]:
    """`train` with no tasks of its own still checks its data against those that the run has."""
    stored = stored_config(run)
    if not stored.tasks:
        return []
    try:
        require_trust(task_risks(stored.tasks, stored.eval), request, run)
        return load_tasks(stored.tasks, stored.data_dir, unlimited(stored.eval), held_out=held_out_of(run))
    except UserError as error:
        warn(f"overlap with the run's tasks is not checked: {error}")
        return []
