"""Train a study's runs, each under its guard. One that fails does not stop the others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tf_train.config.stages import SweepConfig
from tf_train.errors import RunError, UserError, error_type
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import guard
from tf_train.pipeline.concurrent_eval import concurrent_eval
from tf_train.pipeline.evaluate import run_sweep
from tf_train.pipeline.ready_study import ReadyRun, Scoring, Wave
from tf_train.pipeline.settings.remember import remember_training
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.terminal import say, warn
from tf_train.training.side_by_side import train_side_by_side


class Failures(dict[RunFolder, Exception]):
    @contextmanager
    def noting(self, run: RunFolder, goes_on: bool) -> Iterator[None]:
        try:
            yield
        except (UserError, RunError) as error:
            if not goes_on:
                raise
            warn(f"{run.path} failed, and the study's other runs go on: {error}")
            self.setdefault(run, error)

    def raise_if_any(self) -> None:
        if self:
            names, first = ", ".join(run.path.name for run in self), next(iter(self.values()))
            kind = error_type(self.values())
            raise kind(f"not every run of the study is done. These failed: {names}. The first: {first}")


def train_wave(wave: Wave, failures: Failures) -> None:
    def train(number: int, gpu_ids: list[str]) -> None:
        ready = wave.runs[number]
        stop_request.honour()
        if wave.is_one_of_several:
            say(f"Run {ready.trainer.run.path}: {ready.base.name}")
        ready.trainer.gpu_ids = gpu_ids
        with failures.noting(ready.trainer.run, goes_on=wave.is_one_of_several):
            _train(ready, wave.scoring)

    if wave.sharing.at_once > 1:
        say(wave.sharing.describe())
    train_side_by_side(wave.sharing, train)


def _train(ready: ReadyRun, scoring: Scoring | None) -> None:
    run, trainer = ready.trainer.run, ready.trainer
    with run.working("train") as lock, ExitStack() as beside:
        trainer.check_unchanged(ready.base)
        remember_training(ready.config, run, has_work=not trainer.is_done())
        if not trainer.is_done():
            run.save_guard_stop(None)
            if scoring:
                _score_while_training(ready, scoring, beside)
        elif run.state.guard:
            guard.announce(run.state.guard, run)
        trainer.train(ready.base, lock)


def _score_while_training(ready: ReadyRun, scoring: Scoring, beside: ExitStack) -> None:
    config, trainer, resources = ready.config, ready.trainer, scoring.resources
    assert ready.sweep
    model, check_scoring = ready.sweep.model, None
    if scoring.concurrent:
        watching = concurrent_eval(config, scoring.tasks, model, scoring.concurrent, scoring.scored_whole)
        check_scoring = beside.enter_context(watching)
    if not scoring.guarded:
        return
    run_guard = guard.Guard(config, trainer.run, scoring.guarded, trainer.first_step, trainer.trained_steps())
    if check_scoring:
        trainer.supervisor = guard.ConcurrentSupervisor(run_guard, check_scoring)
        return
    looks = replace(config.eval, steps=[trainer.first_step, *run_guard.looks_at], every=None, recheck=False)
    settings = replace(SweepConfig.of(config), eval=looks)
    sweep = Sweep(settings, trainer.run, scoring.tasks, model, resources, scoring.scored_whole)
    lasting = beside.enter_context(WorkerPool(resources))  # workers that hold no GPU can stay between checkpoints

    def score() -> None:
        with WorkerPool(resources) as passing:
            run_sweep(sweep, config, passing if resources.reserved else lasting)
        sweep.raise_if_incomplete()

    trainer.supervisor = guard.AlternatingSupervisor(run_guard, score, needs_the_gpus=resources.reserved > 0)
