"""Train the study and save its checkpoints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf_train.commands import dry_run
from tf_train.config.checks import require
from tf_train.config.per_task import unlimited
from tf_train.config.runs import study_runs
from tf_train.config.schema import Config
from tf_train.config.stored import continue_from, with_stored_scorers
from tf_train.errors import UserError
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.history import default_engine
from tf_train.evaluation.subject import Subject
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.staffing import Staffing, engine_that_adapts, staff_study
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.runtime.preflight import preflight
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.problem import Task
from tf_train.terminal import say, step_list, warn
from tf_train.training.footprint import check_free_space, peak_bytes
from tf_train.training.study import Study
from tf_train.trajectory.base_model import BaseModel
from tf_train.trajectory.checkpoint import saved_steps
from tf_train.trajectory.trajectory import check_steps


@dataclass(frozen=True)
class Scoring:
    sweep: Sweep
    tasks: Sequence[Task]
    staffing: Staffing
    aside: Staffing | None  # the workers that score while the study trains
    scorers: Scorers


@dataclass(frozen=True)
class ReadyRun:
    study: Study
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
    studies = [Study(part) for part in study_runs(config, given)]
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
    staffing, aside = staff_study(config.eval, machine, engine) if evaluate else (None, None)
    if staffing and not all(study.is_done() for study in studies):  # now, and not after days of training
        preflight(machine, staffing.needs())
    scorers = Scorers(config, given, machine) if evaluate else None
    machine = aside.left_for_training() if aside else machine
    footprints = [study.footprint(base, machine) for study, base in zip(studies, bases, strict=True)]
    check_free_space(peak_bytes(footprints) - sum(study.bytes_of_state() for study in studies), main_run)
    ready = []
    for study, base in zip(studies, bases, strict=True):
        scoring = None
        if staffing and scorers:
            sweep = Sweep(study.config, study.run, tasks, Subject.of_base(base), staffing)
            sweep.compare_prompts(study.records)
            scoring = Scoring(sweep, tasks, staffing, aside, scorers)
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
