"""The workers as Ray actors: start them, ask them, hear from them, and replace one that is lost."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.errors import root_cause
from tf_train.evaluation.workers.worker import Update, Worker
from tf_train.runtime.machine import KEEP_FREED_MEMORY
from tf_train.runtime.preflight import preflight
from tf_train.runtime.ray_session import ray_session

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1"}
_ON_A_CPU = {"TORCHDYNAMO_DISABLE": "1", **KEEP_FREED_MEMORY}


@dataclass(eq=False)
class WorkerHandle:
    rank: int
    actor: Any
    call: Any = None  # the call that it has yet to answer
    called_at: float = 0.0
    is_ready: bool = False  # until then Ray may still be looking for a free GPU, or the worker importing
    has_room: bool = True


class WorkerPool:
    """Ray starts when a worker is first needed, and ends with the `with` block."""

    def __init__(self, resources: WorkerResources) -> None:
        self.resources = resources
        self.workers: list[WorkerHandle] = []
        self._ray = ExitStack()

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.workers = []
        self._ray.close()

    def start(self) -> None:
        if not self.workers:
            resources, machine = self.resources.checked(), self.resources.machine
            preflight(machine, resources.needs())
            environment = _ENVIRONMENT | ({} if resources.gpus else _ON_A_CPU)
            if resources.workers > 1:  # they would all write the same files at once. VERL turns it off likewise
                environment["VLLM_DISABLE_COMPILE_CACHE"] = os.environ.get("VLLM_DISABLE_COMPILE_CACHE", "1")
            environment["OMP_NUM_THREADS"] = str(machine.threads_each(resources.workers_a_node))
            gpus = resources.workers * resources.reserved
            self._ray.enter_context(ray_session(machine.address, 0, gpus, environment, echo_workers=False))
            self.workers = [self._start_worker(rank) for rank in range(resources.workers)]

    def ask(self, worker: WorkerHandle, spec: EngineSpec, log: Path, job: EngineJob | None, until_room: bool) -> None:
        worker.call, worker.called_at = worker.actor.advance.remote(spec, log, job, until_room), time.monotonic()

    def answers(self, wait_seconds: float, stall_seconds: float) -> Iterator[tuple[WorkerHandle, Update | str]]:
        """An update from each worker that has answered, or the cause of its loss."""
        import ray

        asked = {worker.call: worker for worker in self.workers if worker.call is not None}
        if not asked:
            time.sleep(wait_seconds)
            return
        ray.wait(list(asked), timeout=wait_seconds)
        ready, now = ray.wait(list(asked), num_returns=len(asked), timeout=0)[0], time.monotonic()
        for call, worker in asked.items():
            if call in ready:
                worker.call, worker.is_ready = None, True
                try:
                    answer = ray.get(call)
                except ray.exceptions.RayActorError:
                    answer = "its worker died, as happens when a node is lost or runs out of memory"
                except ray.exceptions.RayError as error:
                    answer = root_cause(error).rstrip(".")
                yield worker, answer
            elif worker.is_ready and now - worker.called_at > stall_seconds:
                yield worker, f"its worker gave no sign of life for eval.stall_minutes={stall_seconds / 60:g}"

    def replace(self, worker: WorkerHandle) -> None:
        import ray

        ray.kill(worker.actor)
        self.workers[worker.rank] = self._start_worker(worker.rank)
        # An idle worker may have gone with the same node, and must not spoil the second try.
        for idle in (each for each in self.workers if each.call is None):
            idle.call, idle.called_at = idle.actor.ping.remote(), time.monotonic()

    def _start_worker(self, rank: int) -> WorkerHandle:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # With no CPU reserved, no worker can be left waiting for one.
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": self.resources.reserved}
        if nodes := self.resources.machine.node_ids:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(nodes[rank % len(nodes)], soft=True)
        actor = ray.remote(Worker).options(**options).remote()
        # Before the first ping, so that slow imports are not taken for a hang.
        actor.warm_up.remote(self.resources.engine)
        return WorkerHandle(rank, actor, actor.ping.remote(), time.monotonic())
