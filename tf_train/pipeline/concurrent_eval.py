"""`run` with `eval.watch`: a second process scores checkpoints, on GPUs of its own, while the study trains."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.config.schema import Config
from tf_train.config.stages import SweepConfig
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, first_line
from tf_train.evaluation import history
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import report
from tf_train.pipeline.evaluate import run_sweep
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.runtime.helper_process import HelperProcess
from tf_train.runtime.machine import visible_gpus
from tf_train.tasks.problem import Task
from tf_train.terminal import say, warn

_SECONDS_TO_STOP = 120
_stopped = threading.Event()


@contextmanager
def concurrent_eval(
    config: Config,
    tasks: Sequence[Task],
    model: ModelUnderTest,
    resources: WorkerResources,
    scored_whole: Collection[str],
) -> Iterator[Callable[[], None]]:
    """What it has not scored by the end of the block is left to a sweep on all the GPUs.

    Yields a check that it still works, for a guard that depends on it.
    """
    run = RunFolder(str(config.out))
    helper, log = HelperProcess(_stop), run.log("watch.log")
    history.forget_failures(run)
    say(f"Scoring checkpoints as they appear. Log: {log}")
    watching = helper.submit(_watch, config, tasks, model, resources, scored_whole)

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


def _watch(
    config: Config,
    tasks: Sequence[Task],
    model: ModelUnderTest,
    resources: WorkerResources,
    scored_whole: Collection[str],
) -> None:
    try:
        run = RunFolder(str(config.out))
        with run.log("watch.log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if resources.gpus and not resources.machine.address:
            os.environ["CUDA_VISIBLE_DEVICES"] = last_gpus(resources)
        with suppress(stop_request.Stopped), WorkerPool(resources) as pool:
            sweep = Sweep(SweepConfig.of(config), run, tasks, model, resources, scored_whole)
            run_sweep(sweep, config, pool, Watching(report.refresh, ends_itself=False))
    finally:
        _stopped.set()


def _stop() -> None:
    stop_request.received.set()
    _stopped.wait(_SECONDS_TO_STOP)
