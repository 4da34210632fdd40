"""From a command to runs that are ready to train. Whatever can be refused in any of them is refused first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel, folder_without_download, size_without_download
from tf_train.checkpoints.locations import Location
from tf_train.checkpoints.model_size import ModelSize
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import has_tokenizer
from tf_train.checkpoints.trajectory import check_steps
from tf_train.config.compose import Request
from tf_train.config.per_task import unlimited
from tf_train.config.schema import Config
from tf_train.config.stages import TrainingConfig
from tf_train.engines.resources import EngineDefaults, WorkerResources, resources_for_study
from tf_train.engines.vllm_limits import obstacles_after_training
from tf_train.errors import UserError
from tf_train.evaluation.sweep import Sweep
from tf_train.grading.custom import FunctionGrader
from tf_train.grading.user_function import absolute_function
from tf_train.pipeline import guard
from tf_train.pipeline.replay import StudyReplay, check_not_replayed
from tf_train.pipeline.scoring import Scoring, find_machine, find_tasks, make_scorers
from tf_train.pipeline.settings.settle import Settings, decided_engine_and_dtype, run_folder, settle_study
from tf_train.pipeline.settings.trust import judge_risks, require_trust, task_risks, training_risks
from tf_train.pipeline.study_runs import StudyRun, held_out_by, study_runs
from tf_train.pipeline.until_decided import tasks_scored_whole
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.extras import require_training
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import preflight
from tf_train.tasks.catalog import HeldOut, distinct_sources
from tf_train.tasks.problem import Task
from tf_train.terminal import warn
from tf_train.training.data.study_data import StudyData
from tf_train.training.disk_space import check_free_space, peak_bytes
from tf_train.training.run_trainer import RunTrainer, check_trainable
from tf_train.training.side_by_side import Sharing, share_machine


@dataclass(frozen=True)
class StudySettings(Settings):
    """`config` says how the study is scored, and `study` how it trains."""

    study: Config
    scores: bool


def settle_study_command(request: Request, scores: bool) -> StudySettings:
    """A study with a guard or a search `scores` in any case."""
    if request.config.checkpoints:
        raise UserError(
            "checkpoints= is for `tf-train eval` and `repair`. To train on from a checkpoint, set branch_from=."
        )
    run = run_folder(request.config)
    (study, config), state = settle_study(request, run, needs_tasks=scores), run.state
    if swept := state.checkpoints or (state.imported and list(state.imported.contents)):
        raise UserError(f"{run.path} holds a sweep of {swept}, and a run is one lineage. Choose another out=.")
    if any(phase.trains for phase in study.phases.values()) and not state.training.trained:
        require_training()  # before any download. Whether a run that has begun needs VERL is known only from its data
    searches = any(
        each.search and not each.weights for part in study_runs(study) for each in part.config.phases.values()
    )
    scores = scores or bool(study.guard.tasks) or searches
    risks = [*training_risks(study), *task_risks(config.tasks, config.eval)]
    require_trust([*risks, *judge_risks(config.judge)] if scores else risks, request, run)
    return StudySettings(**vars(Settings.of(request, run, config)), study=study, scores=scores)


@dataclass(frozen=True)
class Repaired:
    """The checkpoint that a repair starts from. The repair reuses its run's outcomes, and its held-out rows."""

    run: RunFolder
    location: Location
    held_out: HeldOut


@dataclass
class PreparedRun:
    part: StudyRun
    config: Config  # as it is scored
    trainer: RunTrainer
    base: BaseModel
    size: ModelSize | None  # unknown only in a dry run
    sweep: Sweep | None = None

    @property
    def folder(self) -> RunFolder:
        return self.part.folder


@dataclass(frozen=True)
class BatchOfRuns:
    """Runs that are all trained, and then all scored by the same workers."""

    runs: Sequence[PreparedRun]
    sharing: Sharing

    def has_work(self) -> bool:
        return not all(run.trainer.is_done() for run in self.runs)


class PreparedStudy:
    """Building one makes the checks, the quickest first. A dry run makes those that need no download and no GPU."""

    def __init__(self, settings: StudySettings, repaired: Repaired | None = None) -> None:
        self.settings, self._repaired, config = settings, repaired, settings.config
        parts = study_runs(settings.study)
        self._parts = [replace(part, same_base_as=repaired.run) for part in parts] if repaired else parts
        self.data = StudyData(config.data_dir, lambda: self._tasks if config.tasks else None, not config.dry_run)
        trainers = [self._trainer(part) for part in self._parts]
        _warn_of_twins(trainers)
        has_work = not all(trainer.is_done() for trainer in trainers)
        check_steps(settings.study.eval.steps, [step for trainer in trainers for step in trainer.planned_steps()])
        self.tasks = self._tasks if settings.scores or settings.study.tasks or (has_work and config.tasks) else []
        check_not_replayed(self.tasks, settings.run)

        self.runs = [self._with_base(part, trainer) for part, trainer in zip(self._parts, trainers, strict=True)]
        shared = [path for run in self.runs for path in (run.base.folder, *run.trainer.files_read_by_workers())]
        self.machine = find_machine(settings, shared)
        self.scoring = self._scoring(has_work) if settings.scores else None
        concurrent = self.scoring.concurrent if self.scoring and has_work else None
        for_training = concurrent.checked().left_for_training() if concurrent else self.machine
        self.batches = self._batches(for_training)
        self.disk_spaces = [run.trainer.disk_space(run.size, for_training) for run in self.runs if run.size]
        self.peak_bytes = peak_bytes(self.disk_spaces, self.batches[0].sharing.at_once)
        self.peak_bytes -= sum(trainer.bytes_of_state() for trainer in trainers)
        functions = {task.name: task.grader.function for task in self.tasks if isinstance(task.grader, FunctionGrader)}
        for run, share in self.shares():
            run.trainer.place(share)
            run.trainer.sweep_dtype = lambda: self._workers[0].dtype
            run.trainer.graders = {task: absolute_function(function.name) for task, function in functions.items()}
        if not config.dry_run:
            check_free_space(self.peak_bytes, settings.run)
            self._tokenise()
        # A study's runs train on the same rows.
        for warning in dict.fromkeys(warning for each in trainers for warning in each.find_overlaps(self.tasks)):
            warn(warning)

    def shares(self) -> list[tuple[PreparedRun, Machine]]:
        return [pair for batch in self.batches for pair in zip(batch.runs, batch.sharing.shares, strict=True)]

    def _tokenise(self) -> None:
        """Drawing responses takes GPU time, so rows that need none are checked first. The largest draw serves all."""
        settings, renderer_of = self.settings, cache(Renderer)
        replay = StudyReplay(settings.run, self.tasks, settings.config.eval, lambda: self._workers[0])

        def order(pair: tuple[PreparedRun, Machine]) -> tuple[bool, int]:
            plans = [phase.plan for phase in pair[0].trainer.drawing_phases()]
            most = max((plan.replay_responses + plan.anchor_responses for plan in plans), default=0)
            return most > 0, -most

        for run, share in sorted(self.shares(), key=order):
            renderer = run.sweep.renderer if run.sweep else renderer_of(run.base.folder)
            rows = {phase.plan.name: replay.rows(phase, run.base, renderer) for phase in run.trainer.drawing_phases()}
            run.trainer.tokenise(run.base, renderer, share, rows)

    @cached_property
    def _tasks(self) -> list[Task]:
        """Whole, because a later command may raise eval.limit, and the overlap check should cover that."""
        held_out = self._repaired.held_out if self._repaired else held_out_by(self._parts[0], self.data)
        return find_tasks(self.settings, unlimited(self.settings.config.eval), held_out)

    @cached_property
    def _workers(self) -> tuple[WorkerResources, WorkerResources | None]:
        """Those after training, and those during it."""
        config, decided = self.settings.config, EngineDefaults(*decided_engine_and_dtype(self.settings.run))
        defaults = decided.avoiding(self._vllm_obstacles(), config.eval, self.machine)
        return resources_for_study(config.eval, self.machine, defaults)

    def _vllm_obstacles(self) -> Iterator[str]:
        for folder, rank in sorted({(run.base.folder, run.trainer.highest_rank) for run in self.runs}):
            if folder.exists():
                yield from obstacles_after_training(folder, rank)

    def _trainer(self, part: StudyRun) -> RunTrainer:
        run, is_stopped = part.folder, guard.is_stopped(self.settings.config, part.folder)
        try:
            config, repaired = TrainingConfig.of(part.config), self._repaired.location if self._repaired else None
            return RunTrainer(config, run, self.data, part.same_base_as, is_stopped, repaired)
        except UserError as error:
            if not (part.is_repeat and part.same_base_as) or str(run.path) in str(error):
                raise
            raise UserError(f"in the run {run.path.name}: {error}") from None

    def _with_base(self, part: StudyRun, trainer: RunTrainer) -> PreparedRun:
        name, scored = str(trainer.config.model), self.settings.config
        part = replace(part, config=replace(part.config, model=name))
        config = replace(part.config, tasks=scored.tasks, eval=scored.eval, seed=scored.seed, report=scored.report)
        if not config.dry_run:
            base = trainer.find_base()
            return PreparedRun(part, config, trainer, base, ModelSize.of_folder(base.folder))
        folder = folder_without_download(name)
        unread = BaseModel(name, None, "", folder or Path(name))
        if folder:
            check_trainable(unread)
        return PreparedRun(part, config, trainer, unread, size_without_download(name))

    def _scoring(self, has_work: bool) -> Scoring:
        config, tasks, (resources, concurrent) = self.settings.config, self.tasks, self._workers
        scorers = make_scorers(self.settings, self.machine, has_work)
        lacks_tasks = config.dry_run and {*distinct_sources(config.tasks, config.eval)} - {t.source for t in tasks}
        guarded = [] if lacks_tasks else guard.guarded_tasks(config, tasks)
        scoring = Scoring(tasks, tasks_scored_whole(config, tasks, guarded), resources, scorers, guarded, concurrent)
        if has_work and not config.dry_run:  # now, and not after days of training
            preflight(self.machine, resources.checked().needs())
        for run in self.runs:
            if not config.dry_run or has_tokenizer(run.base.folder):
                run.sweep = scoring.sweep(run.config, run.folder, ModelUnderTest.of_base(run.base))
                run.sweep.compare_prompts(run.trainer.records)
        return scoring

    def _batches(self, machine: Machine) -> list[BatchOfRuns]:
        """A run that is scored while it trains has the machine to itself."""
        runs, study = self.runs, self.settings.study
        is_watched = self.scoring and (self.scoring.concurrent or study.guard.tasks)
        together = 1 if is_watched else sum(run.part.is_repeat for run in runs)
        batches = []
        for group in (runs[:together], *([each] for each in runs[together:])):
            demands = [run.trainer.demand(run.size) for run in group]
            batches.append(BatchOfRuns(group, share_machine(demands, machine, study.train.side_by_side)))
        return batches


def _warn_of_twins(trainers: Sequence[RunTrainer]) -> None:
    first_with: dict[str, RunTrainer] = {}
    for trainer in trainers:
        training = repr((trainer.config.model, [each for each in trainer.records if each.method != "blend"]))
        if (twin := first_with.setdefault(training, trainer)) is not trainer and not trainer.is_done():
            warn(f"{trainer.run.path} trains just as {twin.run.path} does. To drop a variant: variants.NAME=null.")
