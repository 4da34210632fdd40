"""The workers: start them, ask them, hear from them, and replace one that is lost."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.errors import root_cause
from tf_train.evaluation.workers.child_worker import ChildWorker
from tf_train.evaluation.workers.worker import Update, Worker
from tf_train.runtime.machine import KEEP_FREED_MEMORY, visible_gpus
from tf_train.runtime.preflight import preflight
from tf_train.runtime.ray_session import PRIVATE_ENVIRONMENT, ray_session
from tf_train.terminal import warn

_ON_A_CPU = {"TORCHDYNAMO_DISABLE": "1", **KEEP_FREED_MEMORY}


class WorkerProcess(Protocol):
    """A `Worker` in another process."""

    @property
    def deaths(self) -> tuple[type[Exception], ...]:
        """What a call raises once the process is gone."""

    def call(self, *message: Any) -> Future[Update | str]:
        """Of `Worker.answer`."""

    def kill(self) -> None: ...


class RayWorker:
    """For two or more workers, and for clusters."""

    def __init__(self, resources: WorkerResources, rank: int) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # With no CPU reserved, no worker can be left waiting for one.
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": resources.reserved}
        if nodes := resources.machine.node_ids:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(nodes[rank % len(nodes)], soft=True)
        self._actor = ray.remote(Worker).options(**options).remote()
        self.deaths = (ray.exceptions.RayActorError,)

    def call(self, *message: Any) -> Future[Update | str]:
        return self._actor.answer.remote(*message).future()

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)


@dataclass(eq=False)
class WorkerHandle:
    rank: int
    process: WorkerProcess
    call: Future[Update | str] | None = None  # the call that it has yet to answer
    called_at: float = 0.0
    is_ready: bool = False  # until then Ray may still be looking for a free GPU, or the worker importing
    has_room: bool = True

    def ask(self, method: str, *arguments: Any) -> None:
        self.call, self.called_at = self.process.call(method, *arguments), time.monotonic()


class WorkerPool:
    """The workers start when one is first needed, and end with the `with` block."""

    def __init__(self, resources: WorkerResources, meanwhile: Callable[[], object] | None = None) -> None:
        """`meanwhile` is called once, while the first engine starts."""
        self.resources, self._meanwhile = resources, meanwhile
        self.workers: list[WorkerHandle] = []
        self._given_up: dict[str, Any] = {}  # what a probe has failed on stays off for all later work
        self._warned: set[str] = set()
        self._ray = ExitStack()

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._ray:
            while self.workers:
                self.workers.pop().process.kill()

    def start(self) -> None:
        if not self.workers:
            resources, machine = self.resources.checked(), self.resources.machine
            preflight(machine, resources.needs())
            if resources.on_ray:
                gpus = resources.workers * resources.reserved
                self._ray.enter_context(ray_session(machine.address, 0, gpus, self._environment(), echo_workers=False))
            self.workers = [self._start_worker(rank) for rank in range(resources.workers)]

    def ask(self, worker: WorkerHandle, spec: EngineSpec, log: Path, job: EngineJob | None, until_room: bool) -> None:
        spec = replace(spec, workers_per_node=self.resources.workers_per_node, **self._given_up)
        worker.ask("advance", spec, log, job, until_room)
        if meanwhile := self._meanwhile:
            self._meanwhile = None
            meanwhile()

    def answers(self, wait_seconds: float, stall_seconds: float) -> Iterator[tuple[WorkerHandle, Update | str]]:
        """An update from each worker that has answered, or the cause of its loss."""
        asked = {worker.call: worker for worker in self.workers if worker.call is not None}
        if not asked:
            time.sleep(wait_seconds)
            return
        ready, now = wait(asked, wait_seconds, FIRST_COMPLETED).done, time.monotonic()
        for call, worker in asked.items():
            if call in ready:
                worker.call, worker.is_ready = None, True
                yield worker, self._answer(worker, call)
            elif worker.is_ready and now - worker.called_at > stall_seconds:
                yield worker, f"its worker gave no sign of life for eval.stall_minutes={stall_seconds / 60:g}"

    def replace(self, worker: WorkerHandle) -> None:
        worker.process.kill()
        self.workers[worker.rank] = self._start_worker(worker.rank)
        # An idle worker may have gone with the same node, and must not spoil the second try.
        for idle in (each for each in self.workers if each.call is None):
            idle.ask("ping")

    def _answer(self, worker: WorkerHandle, call: Future[Update | str]) -> Update | str:
        if isinstance(error := call.exception(), worker.process.deaths):
            return "its worker died, as happens when a node is lost or runs out of memory"
        if isinstance(answer := root_cause(error).rstrip(".") if error else call.result(), Update):
            self._heed(answer)
        return answer

    def _heed(self, update: Update) -> None:
        if update.give_up:
            self._given_up[update.give_up] = False
        for warning in update.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)

    def _environment(self) -> dict[str, str]:
        resources = self.resources
        environment = {"HF_HUB_OFFLINE": "1"} | ({} if resources.gpus else _ON_A_CPU)
        if resources.workers > 1:  # they would all write the same files at once. VERL turns it off likewise
            environment["VLLM_DISABLE_COMPILE_CACHE"] = os.environ.get("VLLM_DISABLE_COMPILE_CACHE", "1")
        return environment | {"OMP_NUM_THREADS": str(resources.machine.threads_each(resources.workers_per_node))}

    def _start_worker(self, rank: int) -> WorkerHandle:
        worker = WorkerHandle(rank, self._start_process(rank))
        # Before the first ping, so that slow imports are not taken for a hang.
        worker.process.call("warm_up", self.resources.engine)
        worker.ask("ping")
        return worker

    def _start_process(self, rank: int) -> WorkerProcess:
        if self.resources.on_ray:
            return RayWorker(self.resources, rank)
        gpus = ",".join(visible_gpus(self.resources.machine)[: self.resources.gpus])
        # vLLM takes an empty list to mean that GPUs will come later.
        return ChildWorker(PRIVATE_ENVIRONMENT | self._environment() | {"CUDA_VISIBLE_DEVICES": gpus or "-1"})
