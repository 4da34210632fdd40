"""Score checkpoints while a run trains: in turns with it for a guard, or in a second process for `eval.watch`."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.config.schema import Config
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, first_line
from tf_train.evaluation import history
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import report
from tf_train.pipeline.guard import AlternatingSupervisor, ConcurrentSupervisor, Guard
from tf_train.pipeline.prepared_study import PreparedRun
from tf_train.pipeline.scoring import Scoring, run_sweep
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.runtime.helper_process import HelperProcess
from tf_train.runtime.machine import visible_gpus
from tf_train.terminal import say, warn
from tf_train.training.phase import Supervisor

_SECONDS_TO_STOP = 120
_stopped = threading.Event()


def scoring_while_training(run: PreparedRun, scoring: Scoring, beside: ExitStack) -> Supervisor | None:
    """What it starts ends with `beside`. Returns what stops the trainer, if there is a guard."""
    config, trainer, resources = run.config, run.trainer, scoring.resources
    model, check_scoring = ModelUnderTest.of_base(run.base), None
    if scoring.concurrent:
        watching = _second_process(config, model, replace(scoring, resources=scoring.concurrent))
        check_scoring = beside.enter_context(watching)
    if not scoring.guarded:
        return None
    guard = Guard(config, run.folder, scoring.guarded, trainer.first_step, trainer.trained_steps())
    if check_scoring:
        return ConcurrentSupervisor(guard, check_scoring)
    sweep = scoring.sweep(config, run.folder, model, [trainer.first_step, *guard.looks_at])
    lasting = beside.enter_context(WorkerPool(resources))  # workers that hold no GPU can stay between checkpoints

    def score() -> None:
        with WorkerPool(resources) as passing:
            run_sweep(sweep, config, passing if resources.reserved else lasting)
        sweep.raise_if_incomplete()

    return AlternatingSupervisor(guard, score, needs_the_gpus=resources.reserved > 0)


@contextmanager
def _second_process(config: Config, model: ModelUnderTest, scoring: Scoring) -> Iterator[Callable[[], None]]:
    """On GPUs of its own. What it has not scored by the end of the block is left to a sweep on all the GPUs.

    Yields a check that it still works, for a guard that depends on it.
    """
    run = RunFolder(str(config.out))
    helper, log = HelperProcess(_stop), run.log("watch.log")
    history.forget_failures(run)
    say(f"Scoring checkpoints as they appear. Log: {log}")
    watching = helper.submit(_watch, config, model, scoring)

    def check() -> None:
        failed = run.state.evaluation.sweep.failed
        if failed or watching.done():
            cause = next(iter(failed.values()), None) or first_line(watching.exception() or RunError("it has ended"))
            raise RunError(f"training stops, since the guard gets no scores: {cause.rstrip('.')}. Log: {log}")

    try:
        yield check
        if watching.done() and (error := watching.exception()):
            warn(f"scoring stopped during training: {first_line(error)}")
    finally:
        helper.end()


def last_gpus(resources: WorkerResources) -> str:
    """The trainer takes the first ones."""
    return ",".join(visible_gpus(resources.machine)[resources.machine.gpus - resources.workers * resources.gpus :])


def _watch(config: Config, model: ModelUnderTest, scoring: Scoring) -> None:
    try:
        run, resources = RunFolder(str(config.out)), scoring.resources
        with run.log("watch.log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if resources.gpus and not resources.machine.address:
            os.environ["CUDA_VISIBLE_DEVICES"] = last_gpus(resources)
        with suppress(stop_request.Stopped), WorkerPool(resources) as pool:
            run_sweep(scoring.sweep(config, run, model), config, pool, Watching(report.refresh, ends_itself=False))
    finally:
        _stopped.set()


def _stop() -> None:
    stop_request.received.set()
    _stopped.wait(_SECONDS_TO_STOP)
