"""One worker in a trainer's own process, which computes with the model that is being trained."""

from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.evaluation.workers.pool import WorkerHandle, WorkerPool
from tf_train.evaluation.workers.worker import Update, Worker

if TYPE_CHECKING:
    from tf_train.engines.hf.live import LiveModel


class LivePool(WorkerPool):
    """Its engine must not outlast a `with` block, since the weights change under it once training goes on."""

    def __init__(self, resources: WorkerResources, live: "LiveModel") -> None:
        super().__init__(resources)
        self._live = live

    def start(self) -> None:
        """With no check of the machine, on which the trainer runs already."""
        self.workers = self.workers or [self._start_worker(0)]

    def ask(self, worker: WorkerHandle, spec: EngineSpec, log: Path, job: EngineJob | None, until_room: bool) -> None:
        super().ask(worker, replace(spec, live=self._live), log, job, until_room)

    def _start_worker(self, rank: int) -> WorkerHandle:
        return WorkerHandle(rank, _InProcessWorker(), is_ready=True)


class _InProcessWorker(Worker):
    deaths = ()

    def call(self, *message: Any) -> Future[Update | str]:
        call = Future[Update | str]()
        call.set_result(self.answer(*message))
        return call

    def kill(self) -> None:
        self._engine = None

    def _write_to(self, log: Path) -> None:
        """Standard output stays the trainer's."""
        self._log = log

    def _print(self, text: str) -> None:
        assert self._log
        with self._log.open("a", encoding="utf-8") as file:
            print(text, file=file)
