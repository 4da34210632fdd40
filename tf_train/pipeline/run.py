"""`run` trains a study, scores it and writes the report. `train` stops once the checkpoints are saved."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tf_train.analysis.early_stopping import keeps_gain, next_weight
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.config.compose import Request
from tf_train.config.keys import TRAINING_ALONE, TRAINING_WITH_TASKS, refuse_unread_keys
from tf_train.errors import RunError, UserError, error_type
from tf_train.evaluation.sweep import Sweep, level_engine_versions
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, guard, report
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.prepared_study import (
    BatchOfRuns,
    PreparedRun,
    PreparedStudy,
    StudySettings,
    settle_study_command,
)
from tf_train.pipeline.scoring import Scoring, finish_scoring, run_sweep
from tf_train.pipeline.settings.remember import remember_other_runs, remember_training
from tf_train.pipeline.until_decided import score_until_decided
from tf_train.pipeline.while_training import scoring_while_training
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.terminal import say, step_list, warn
from tf_train.training.side_by_side import train_side_by_side


def main(request: Request, show: ShowReport) -> None:
    run_study(settle_study_command(request, scores=True), show)


def train(request: Request, show: ShowReport) -> None:
    settings = settle_study_command(request, scores=False)
    if settings.scores:
        say("A guard or a search for blends needs scores, so this command goes on as `tf-train run`.")
    elif settings.study.tasks:
        refuse_unread_keys("train", request.given, TRAINING_WITH_TASKS, "without a guard")
    else:
        refuse_unread_keys("train", request.given, TRAINING_ALONE, "without a guard or tasks=")
    run_study(settings, show)


def run_study(settings: StudySettings, show: ShowReport) -> None:
    study = PreparedStudy(settings)
    if settings.config.dry_run:
        dry_run.show_study(study)
        return
    if (main_run := study.runs[0]).trainer.is_done():
        remember_other_runs(settings.request, main_run.part.config, main_run.folder)
    runner = StudyRunner(study)
    try:
        if study.scoring:
            finish_scoring(runner.train_and_score(study.scoring), study.scoring.scorers, settings, show)
        else:
            runner.train()
    except (UserError, RunError):
        runner.raise_if_failed()  # the likelier cause
        raise
    runner.raise_if_failed()


class StudyRunner:
    """Works through a study's runs, batch by batch. One that fails does not stop the others."""

    def __init__(self, study: PreparedStudy) -> None:
        self._study = study
        self._sweeps: dict[RunFolder, Sweep] = {}
        self._failures: dict[RunFolder, Exception] = {}

    def train(self) -> None:
        for batch in self._study.batches:
            self._train_batch(batch)
            for folder in (run.folder for run in batch.runs if run.folder not in self._failures):
                say(f"Saved in {folder.checkpoints}: steps {step_list(saved_steps(folder))}")

    def train_and_score(self, scoring: Scoring) -> dict[RunFolder, Sweep]:
        for batch in self._study.batches:
            if self._sweeps and batch.has_work():  # the other runs may take days
                report.refresh(list(self._sweeps)[-1])
            has_more = True
            while has_more:
                with WorkerPool(scoring.resources) as pool:
                    if batch.has_work() and _workers_can_start_early(batch, scoring):
                        pool.start()
                    self._train_batch(batch)
                    has_more = self._score_batch(batch, scoring, pool)
        return self._sweeps

    def raise_if_failed(self) -> None:
        if errors := list(self._failures.values()):
            names = ", ".join(run.path.name for run in self._failures)
            raise error_type(errors)(
                f"not every run of the study is done. These failed: {names}. The first: {errors[0]}"
            )

    @contextmanager
    def _noting_failure(self, run: RunFolder) -> Iterator[None]:
        try:
            yield
        except (UserError, RunError) as error:
            if len(self._study.runs) == 1:
                raise
            warn(f"{run.path} failed, and the study's other runs go on: {error}")
            self._failures.setdefault(run, error)

    def _train_batch(self, batch: BatchOfRuns) -> None:
        if batch.sharing.at_once > 1:
            say(batch.sharing.describe())
        train_side_by_side(batch.sharing, lambda number, gpu_ids: self._train_run(batch.runs[number], gpu_ids))

    def _train_run(self, run: PreparedRun, gpu_ids: list[str]) -> None:
        folder, trainer, scoring = run.folder, run.trainer, self._study.scoring
        stop_request.honour()
        if len(self._study.runs) > 1:
            say(f"Run {folder.path}: {run.base.name}")
        trainer.gpu_ids = gpu_ids
        with self._noting_failure(folder), folder.working("train") as lock, ExitStack() as beside:
            trainer.check_unchanged(run.base)
            remember_training(run.part.config, folder, has_work=not trainer.is_done())
            if not trainer.is_done():
                folder.save_guard_stop(None)
                if scoring:
                    trainer.supervisor = scoring_while_training(run, scoring, beside)
            elif folder.state.guard:
                guard.announce(folder.state.guard, folder)
            trainer.train(run.base, lock)

    def _score_batch(self, batch: BatchOfRuns, scoring: Scoring, pool: WorkerPool) -> bool:
        """Returns whether a run has more to train, after a search for blends."""
        main_run, has_more = self._study.runs[0].folder, False
        # A run that failed has the checkpoints up to there, and the main run has the base's scores for the others.
        for run in (each for each in batch.runs if each.folder is main_run or saved_steps(each.folder)):
            assert run.sweep
            if len(batch.runs) > 1:
                say(f"Run {run.folder.path}: {run.base.name}")
            with self._noting_failure(run.folder):
                if run.folder not in self._failures and _search_blends(run, scoring, pool):
                    has_more |= not run.trainer.is_done()
                run_sweep(run.sweep, run.config, pool)
                self._sweeps[run.folder] = run.sweep
            if run.folder not in self._sweeps:
                pool.close()  # its workers may still hold that run's work
        with self._noting_failure(main_run):
            score_until_decided(self._sweeps.values(), pool, self._study.settings.config.report)
            level_engine_versions(self._sweeps.values(), pool)
        return has_more


def _workers_can_start_early(batch: BatchOfRuns, scoring: Scoring) -> bool:
    """They then import their libraries while the trainer imports its own. With GPUs, they would hold them too."""
    uses_grpo = any(phase.method == "grpo" for run in batch.runs for phase in run.trainer.records)
    shares_ray = scoring.guarded or scoring.concurrent or scoring.resources.machine.address or uses_grpo
    return not (shares_ray or scoring.resources.reserved)


def _search_blends(prepared: PreparedRun, scoring: Scoring, pool: WorkerPool) -> bool:
    """Write a blend, score it, and let the result choose the next. False if the run is at no such phase."""
    trainer, config, run = prepared.trainer, prepared.config, prepared.folder
    if not (plan := trainer.open_search()):
        return False
    sweep = scoring.sweep(config, run, ModelUnderTest.of_base(prepared.base), [plan.parent, *plan.saved_steps])
    with run.working("train"):
        while plan := trainer.open_search():
            run_sweep(sweep, config, pool)
            sweep.raise_if_incomplete()
            if config.judge.model:
                with run.working("eval"):
                    pool.close()  # the judge needs its GPUs
                    scoring.scorers.apply(run)
            analysis = RunAnalysis(run, replace(config.report, trained_on={}))
            tried = dict(zip(plan.saved_steps, plan.weights, strict=False))
            if step := max(tried, default=None):
                gain = "keeps" if keeps_gain(analysis.series, analysis.target, plan.parent, step) else "loses some of"
                say(f"The checks of step {step}: {analysis.series.checks(step).status}. It {gain} the gain.")
            weight = next_weight(analysis.series, analysis.target, plan.parent, tried)
            trainer.continue_search(weight if len(tried) < plan.steps else None, prepared.base)
    return True
