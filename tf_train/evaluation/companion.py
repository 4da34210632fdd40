"""`run` with `eval.watch`: a second process scores checkpoints, on GPUs of its own, while the study trains."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from tf_train.config.schema import Config
from tf_train.errors import first_line
from tf_train.evaluation.subject import Subject
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.crew import Crew
from tf_train.evaluation.workers.staffing import Staffing
from tf_train.run_folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.runtime.helper_process import HelperProcess
from tf_train.tasks.problem import Task
from tf_train.terminal import say, warn

_SECONDS_TO_STOP = 120
_stopped = threading.Event()


@contextmanager
def scoring_alongside(
    config: Config, tasks: Sequence[Task], subject: Subject, staffing: Staffing, report: Callable[[RunFolder], None]
) -> Iterator[None]:
    """What it has not scored by the end of the block is left to a sweep on all the GPUs."""
    helper, log = HelperProcess(_stop), RunFolder(str(config.out)).log("watch.log")
    say(f"Scoring checkpoints as they appear. Log: {log}")
    watching = helper.submit(_watch, config, tasks, subject, staffing, report)
    try:
        yield
        if watching.done() and (error := watching.exception()):
            warn(f"scoring stopped during training: {first_line(error)}")
    finally:
        helper.end()


def last_gpus(staffing: Staffing) -> str:
    """The trainer takes the first ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(staffing.machine.gpus)))).split(",")
    return ",".join(visible[staffing.machine.gpus - staffing.workers * staffing.gpus : staffing.machine.gpus])


def _watch(
    config: Config, tasks: Sequence[Task], subject: Subject, staffing: Staffing, report: Callable[[RunFolder], None]
) -> None:
    try:
        run = RunFolder(str(config.out))
        with run.log("watch.log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if staffing.gpus and not staffing.machine.address:
            os.environ["CUDA_VISIBLE_DEVICES"] = last_gpus(staffing)
        with suppress(stop_request.Stopped), Crew(staffing) as crew:
            Sweep(config, run, tasks, subject, staffing).run(crew, Watching(report, ends_itself=False))
    finally:
        _stopped.set()


def _stop() -> None:
    stop_request.received.set()
    _stopped.wait(_SECONDS_TO_STOP)
