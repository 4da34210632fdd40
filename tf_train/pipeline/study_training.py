"""Train a study's runs, each under its guard. One that fails does not stop the others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.errors import RunError, UserError, error_type
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import guard
from tf_train.pipeline.concurrent_eval import concurrent_eval
from tf_train.pipeline.prepared_study import BatchOfRuns, PreparedRun
from tf_train.pipeline.scoring import Scoring, run_sweep
from tf_train.pipeline.settings.remember import remember_training
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.terminal import say, warn
from tf_train.training.side_by_side import train_side_by_side


class Failures(dict[RunFolder, Exception]):
    def __init__(self, has_several_runs: bool) -> None:
        self.has_several_runs = has_several_runs

    @contextmanager
    def noting(self, run: RunFolder) -> Iterator[None]:
        try:
            yield
        except (UserError, RunError) as error:
            if not self.has_several_runs:
                raise
            warn(f"{run.path} failed, and the study's other runs go on: {error}")
            self.setdefault(run, error)

    def raise_if_any(self) -> None:
        if self:
            names, first = ", ".join(run.path.name for run in self), next(iter(self.values()))
            kind = error_type(self.values())
            raise kind(f"not every run of the study is done. These failed: {names}. The first: {first}")


def train_batch(batch: BatchOfRuns, scoring: Scoring | None, failures: Failures) -> None:
    def train(number: int, gpu_ids: list[str]) -> None:
        prepared = batch.runs[number]
        stop_request.honour()
        if failures.has_several_runs:
            say(f"Run {prepared.folder.path}: {prepared.base.name}")
        prepared.trainer.gpu_ids = gpu_ids
        with failures.noting(prepared.folder):
            _train(prepared, scoring)

    if batch.sharing.at_once > 1:
        say(batch.sharing.describe())
    train_side_by_side(batch.sharing, train)


def _train(prepared: PreparedRun, scoring: Scoring | None) -> None:
    run, trainer = prepared.folder, prepared.trainer
    with run.working("train") as lock, ExitStack() as beside:
        trainer.check_unchanged(prepared.base)
        remember_training(prepared.part.config, run, has_work=not trainer.is_done())
        if not trainer.is_done():
            run.save_guard_stop(None)
            if scoring:
                _score_while_training(prepared, scoring, beside)
        elif run.state.guard:
            guard.announce(run.state.guard, run)
        trainer.train(prepared.base, lock)


def _score_while_training(prepared: PreparedRun, scoring: Scoring, beside: ExitStack) -> None:
    config, trainer, resources = prepared.config, prepared.trainer, scoring.resources
    model, check_scoring = ModelUnderTest.of_base(prepared.base), None
    if scoring.concurrent:
        watching = concurrent_eval(config, model, replace(scoring, resources=scoring.concurrent))
        check_scoring = beside.enter_context(watching)
    if not scoring.guarded:
        return
    run_guard = guard.Guard(config, trainer.run, scoring.guarded, trainer.first_step, trainer.trained_steps())
    if check_scoring:
        trainer.supervisor = guard.ConcurrentSupervisor(run_guard, check_scoring)
        return
    looks = replace(config.eval, steps=[trainer.first_step, *run_guard.looks_at], every=None, recheck=False)
    sweep = scoring.sweep(replace(config, eval=looks), trainer.run, model)
    lasting = beside.enter_context(WorkerPool(resources))  # workers that hold no GPU can stay between checkpoints

    def score() -> None:
        with WorkerPool(resources) as passing:
            run_sweep(sweep, config, passing if resources.reserved else lasting)
        sweep.raise_if_incomplete()

    trainer.supervisor = guard.AlternatingSupervisor(run_guard, score, needs_the_gpus=resources.reserved > 0)
