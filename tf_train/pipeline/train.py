"""Train the study and save its checkpoints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import check_steps
from tf_train.config.checks import require
from tf_train.config.per_task import unlimited
from tf_train.config.schema import Config
from tf_train.engines.resources import WorkerResources, engine_that_adapts, resources_for_study
from tf_train.errors import UserError
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.history import default_engine
from tf_train.evaluation.sweep import Sweep
from tf_train.pipeline import dry_run
from tf_train.pipeline.settings import continue_from, with_stored_scorers
from tf_train.pipeline.study_runs import study_runs
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.runtime.preflight import preflight
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.problem import Task
from tf_train.terminal import say, step_list, warn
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
    study: RunTrainer
    base: BaseModel
    scoring: Scoring | None


def main(config: Config, given: set[str]) -> None:
    if config.dry_run:
        return dry_run.main(config, given, train=True, evaluate=bool(config.tasks))
    for ready in prepare(config, given, evaluate=False):
        ready.study.train(ready.base)
        say(f"Saved in {ready.study.run.checkpoints}: steps {step_list(saved_steps(ready.study.run))}")
    return None


def prepare(config: Config, given: set[str], evaluate: bool) -> Iterator[ReadyRun]:
    """The study's runs. Whatever can be refused in any of them is refused first, the quickest checks first."""
    if config.checkpoints:
        raise UserError("checkpoints= is for `tf-train eval`. To train on from a checkpoint, set branch_from=.")
    config = with_stored_scorers(RunFolder(require(config.out, "out", "runs/first")).record(), config, given)
    studies = [RunTrainer(part) for part in study_runs(config, given)]
    main_run = studies[0].run
    if swept := main_run.record().get("checkpoints") or [*main_run.record().get("imported", {}).get("contents", ())]:
        raise UserError(f"{main_run.path} holds a sweep of {swept}, and a run is one lineage. Choose another out=.")
    check_steps(config.eval.steps, [step for study in studies for step in study.planned_steps()])
    # Whole, because a later command may raise eval.limit, and the overlap check should cover that.
    tasks = load_tasks(config.tasks, config.data_dir, unlimited(config.eval)) if evaluate or config.tasks else []
    tasks = tasks or _earlier_tasks(main_run)
    bases = [study.find_base() for study in studies]
    shared = [*(base.folder for base in bases), *(path for study in studies for path in study.files_read_by_workers())]
    machine = survey(config.ray_address, main_run.path, shared)
    adapted = [base.folder for study, base in zip(studies, bases, strict=True) if study.lora_rank]
    engine = default_engine(main_run.record()) or engine_that_adapts(adapted)
    resources, concurrent = resources_for_study(config.eval, machine, engine) if evaluate else (None, None)
    if resources and not all(study.is_done() for study in studies):  # now, and not after days of training
        preflight(machine, resources.needs())
    scorers = Scorers(config, given, machine) if evaluate else None
    machine = concurrent.left_for_training() if concurrent else machine
    disk_spaces = [study.disk_space(base, machine) for study, base in zip(studies, bases, strict=True)]
    check_free_space(peak_bytes(disk_spaces) - sum(study.bytes_of_state() for study in studies), main_run)
    ready = []
    for study, base in zip(studies, bases, strict=True):
        scoring = None
        if resources and scorers:
            sweep = Sweep(study.config, study.run, tasks, ModelUnderTest.of_base(base), resources)
            sweep.compare_prompts(study.records)
            scoring = Scoring(sweep, tasks, resources, concurrent, scorers)
        study.prepare(base, scoring.sweep.renderer if scoring else Renderer(base.folder), machine)
        ready.append(ReadyRun(study, base, scoring))
    # A study's controls and other models train on the same rows.
    for warning in dict.fromkeys(warning for study in studies for warning in study.find_overlaps(tasks)):
        warn(warning)
    for each in ready:
        if len(ready) > 1:
            say(f"Run {each.study.run.path}: {each.base.name}")
        yield each


def _earlier_tasks(run: RunFolder) -> list[Task]:
    """`train` with no tasks of its own still checks its data against those that the run has."""
    record = run.record()
    try:
        settings = unlimited(continue_from(record, Config(), set()).eval)
        return load_tasks(record["tasks"], record["data_dir"], settings) if record.get("tasks") else []
    except UserError as error:
        warn(f"overlap with the run's tasks is not checked: {error}")
        return []
