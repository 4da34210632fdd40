"""`run` with `eval.watch`: a second process scores checkpoints, on GPUs of its own, while the study trains."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.config.schema import Config
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, first_line
from tf_train.evaluation import history
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import report
from tf_train.pipeline.scoring import Scoring, run_sweep
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.runtime.helper_process import HelperProcess
from tf_train.runtime.machine import visible_gpus
from tf_train.terminal import say, warn

_SECONDS_TO_STOP = 120
_stopped = threading.Event()


@contextmanager
def concurrent_eval(config: Config, model: ModelUnderTest, scoring: Scoring) -> Iterator[Callable[[], None]]:
    """What it has not scored by the end of the block is left to a sweep on all the GPUs.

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
