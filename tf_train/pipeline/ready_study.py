"""From a command to runs that are ready to train. Whatever can be refused in any of them is refused first."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import check_steps
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.per_task import unlimited
from tf_train.config.schema import Config
from tf_train.config.stages import SweepConfig, TrainingConfig
from tf_train.engines.resources import EngineDefaults, WorkerResources, resources_for_study
from tf_train.engines.vllm_limits import obstacles_after_training
from tf_train.errors import UserError
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.sweep import Sweep
from tf_train.pipeline import guard
from tf_train.pipeline.evaluate import engine_defaults, make_scorers
from tf_train.pipeline.replay import StudyReplay, check_not_replayed
from tf_train.pipeline.settings.remember import remember_other_runs
from tf_train.pipeline.settings.settle import settle_report, settle_study, stored_config, with_last_evaluation
from tf_train.pipeline.settings.trust import judge_risks, require_trust, task_risks, training_risks
from tf_train.pipeline.study_runs import StudyRun, held_out_by, study_runs
from tf_train.pipeline.until_decided import announce_scored_whole, tasks_scored_whole
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.runtime.extras import require_training
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import preflight
from tf_train.tasks.catalog import held_out_of, load_tasks
from tf_train.tasks.problem import Task
from tf_train.terminal import warn
from tf_train.training.data.study_data import StudyData
from tf_train.training.disk_space import check_free_space, peak_bytes
from tf_train.training.run_trainer import RunTrainer
from tf_train.training.side_by_side import Sharing, share_machine


@dataclass(frozen=True)
class Scoring:
    """What all runs of a study share."""

    tasks: Sequence[Task]
    guarded: Sequence[Task]
    scored_whole: Collection[str]  # despite eval.until_decided
    resources: WorkerResources
    concurrent: WorkerResources | None  # the workers that score while the study trains
    scorers: Scorers


@dataclass(frozen=True)
class ReadyRun:
    config: Config
    trainer: RunTrainer
    base: BaseModel
    sweep: Sweep | None


@dataclass(frozen=True)
class Wave:
    """Runs that are all trained, and then all scored by the same workers."""

    runs: Sequence[ReadyRun]
    sharing: Sharing
    scoring: Scoring | None
    is_one_of_several: bool


def settle(request: Request, evaluate: bool) -> Config:
    asked = request.config
    if asked.checkpoints:
        raise UserError("checkpoints= is for `tf-train eval`. To train on from a checkpoint, set branch_from=.")
    run = RunFolder((asked.out or "OUT") if asked.dry_run else require(asked.out, "out", "runs/first"))
    config = settle_study(request, run)
    if config.guard.tasks:
        config = replace(config, report=settle_report(request, run)[0])
    _check_holds_no_sweep(run)
    check_can_begin(config, run)
    risks = [*training_risks(config), *task_risks(config.tasks, config.eval)]
    require_trust([*risks, *judge_risks(config.judge)] if evaluate else risks, request, run)
    return config


def check_can_begin(config: Config, run: RunFolder) -> None:
    """Before any data is downloaded. Whether a run that has begun needs VERL is known only from its data."""
    if any(phase.method != "blend" for phase in config.phases.values()) and not run.state.training.trained:
        require_training()


def prepare(request: Request, config: Config, evaluate: bool) -> list[Wave]:
    """The quickest checks come first."""
    parts = study_runs(config)
    main_run = parts[0].folder

    @cache
    def test_tasks() -> list[Task]:
        if evaluate or config.tasks:
            # Whole, because a later command may raise eval.limit, and the overlap check should cover that.
            held_out = held_out_by(parts[0].config, main_run, data)
            return load_tasks(config.tasks, config.data_dir, unlimited(config.eval), held_out=held_out)
        return _earlier_tasks(request, main_run)

    data: StudyData = StudyData(config.data_dir, lambda: test_tasks() or None)
    trainers = [_trainer(part, data) for part in parts]
    _warn_of_twins(trainers)
    has_work = not all(trainer.is_done() for trainer in trainers)
    check_steps(config.eval.steps, [step for trainer in trainers for step in trainer.planned_steps()])
    tasks = test_tasks() if evaluate or config.tasks or has_work else []
    check_not_replayed(tasks, main_run)

    bases = {trainer: trainer.find_base() for trainer in trainers}
    shared = [base.folder for base in bases.values()]
    shared += [path for trainer in trainers for path in trainer.files_read_by_workers()]
    machine = for_training = survey(config.ray_address, main_run.path, shared)

    # Self-replay is drawn, and blends are rounded, as the run is scored, also by a command that names no tasks.
    goes_on = not config.tasks and stored_config(main_run).tasks
    as_scored = with_last_evaluation(request, config, main_run) if goes_on else config

    @cache
    def defaults() -> EngineDefaults:
        ranks = {(base.folder, trainer.lora_rank) for trainer, base in bases.items()}
        obstacles = (found for folder, rank in sorted(ranks) for found in obstacles_after_training(folder, rank))
        return engine_defaults(main_run, obstacles, as_scored, machine)

    scoring = None
    if evaluate:
        resources, concurrent = resources_for_study(config.eval, machine, defaults())
        scorers = make_scorers(request, config, machine, has_work)
        guarded = guard.guarded_tasks(config, tasks)
        announce_scored_whole(whole := tasks_scored_whole(config, tasks, guarded))
        scoring = Scoring(tasks, guarded, list(whole), resources, concurrent, scorers)
        if has_work:  # now, and not after days of training
            preflight(machine, resources.checked().needs())
            for_training = concurrent.checked().left_for_training() if concurrent else machine

    ready = [_ready(part, trainer, bases[trainer], scoring) for part, trainer in zip(parts, trainers, strict=True)]
    # A run that is scored while it trains has the machine to itself.
    together = 1 if scoring and (scoring.concurrent or scoring.guarded) else sum(part.is_repeat for part in parts)
    groups = [ready[:together], *([each] for each in ready[together:])]
    waves = [Wave(group, _sharing(group, for_training), scoring, len(ready) > 1) for group in groups]
    spaces = [trainer.disk_space(base, for_training) for trainer, base in bases.items()]
    needed = peak_bytes(spaces, waves[0].sharing.at_once) - sum(trainer.bytes_of_state() for trainer in trainers)
    check_free_space(needed, main_run)
    shares = {run.trainer: share for wave in waves for run, share in zip(wave.runs, wave.sharing.shares, strict=True)}

    @cache
    def scored_with() -> WorkerResources:
        return resources_for_study(as_scored.eval, machine, defaults())[0]

    for trainer, share in shares.items():
        trainer.place(share)
        trainer.sweep_dtype = lambda: scored_with().dtype
    replay = StudyReplay(main_run, tasks, as_scored.eval, scored_with)
    _tokenise(ready, shares, replay)
    # A study's runs train on the same rows.
    for warning in dict.fromkeys(warning for trainer in trainers for warning in trainer.find_overlaps(tasks)):
        warn(warning)
    if trainers[0].is_done():
        remember_other_runs(request, parts[0].config, main_run)
    return waves


def _trainer(part: StudyRun, data: StudyData) -> RunTrainer:
    config, run = part.config, part.folder
    try:
        return RunTrainer(TrainingConfig.of(config), run, data, part.same_base_as, guard.is_stopped(config, run))
    except UserError as error:
        if not (part.is_repeat and part.same_base_as) or str(run.path) in str(error):
            raise
        raise UserError(f"in the run {run.path.name}: {error}") from None


def _warn_of_twins(trainers: Sequence[RunTrainer]) -> None:
    first_with: dict[str, RunTrainer] = {}
    for trainer in trainers:
        training = repr((trainer.config.model, [each for each in trainer.records if each.method != "blend"]))
        if (twin := first_with.setdefault(training, trainer)) is not trainer and not trainer.is_done():
            warn(f"{trainer.run.path} trains just as {twin.run.path} does. To drop a variant: variants.NAME=null.")


def _ready(part: StudyRun, trainer: RunTrainer, base: BaseModel, scoring: Scoring | None) -> ReadyRun:
    config, sweep = replace(part.config, model=trainer.config.model), None
    if scoring:
        model = ModelUnderTest.of_base(base)
        sweep = Sweep(
            SweepConfig.of(config), trainer.run, scoring.tasks, model, scoring.resources, scoring.scored_whole
        )
        sweep.compare_prompts(trainer.records)
    return ReadyRun(config, trainer, base, sweep)


def _sharing(runs: Sequence[ReadyRun], machine: Machine) -> Sharing:
    return share_machine([run.trainer.demand(run.base) for run in runs], machine, runs[0].config.train.side_by_side)


def _tokenise(runs: Sequence[ReadyRun], shares: Mapping[RunTrainer, Machine], replay: StudyReplay) -> None:
    """Drawing responses takes GPU time, so the rows that need none are checked first. The largest draw serves all."""
    renderer_of = cache(Renderer)

    def order(run: ReadyRun) -> tuple[bool, int]:
        most = max((phase.plan.replayed_rows for phase in run.trainer.replaying_phases()), default=0)
        return most > 0, -most

    for run in sorted(runs, key=order):
        renderer = run.sweep.renderer if run.sweep else renderer_of(run.base.folder)
        rows = {phase.plan.name: replay.rows(phase, run.base, renderer) for phase in run.trainer.replaying_phases()}
        run.trainer.tokenise(run.base, renderer, shares[run.trainer], rows)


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
