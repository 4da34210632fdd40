"""Ray workers, and which of them takes which shard."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train import stop_request
from tf_train.config.schema import Eval
from tf_train.engines.interface import EngineSpec
from tf_train.errors import RunError, UserError, root_cause
from tf_train.evaluation.plan import Shard
from tf_train.evaluation.worker import Worker
from tf_train.machine import Machine
from tf_train.ray_session import ray_session


@dataclass(frozen=True)
class Crew:
    workers: int
    gpus_each: int
    machine: Machine

    @classmethod
    def of(cls, settings: Eval, machine: Machine) -> "Crew":
        """On a CPU, one worker with a node's cores does as much as several, in a fraction of the memory."""
        gpus = min(machine.gpus, 1) if settings.gpus_per_worker is None else settings.gpus_per_worker
        room = machine.nodes * (machine.gpus // gpus if gpus else 1)
        workers = settings.workers or max(1, room)
        if gpus and workers > room:
            has = f"the cluster has {machine.gpus} on each of {machine.nodes} nodes" if machine.address else None
            raise UserError(
                f"eval.workers={workers} with eval.gpus_per_worker={gpus} needs {workers * gpus} GPUs, "
                f"and {has or f'this machine has {machine.gpus}'}."
            )
        return cls(workers, gpus, machine)

    def run(
        self,
        shards: Sequence[Shard],
        engine: EngineSpec,
        log: Path,
        on_replies: Callable[[Shard, list[Any]], None],
    ) -> None:
        workers = min(self.workers, len(shards))
        threads = self.machine.threads_each(math.ceil(workers / self.machine.nodes))
        environment = {"OMP_NUM_THREADS": str(threads), "HF_HUB_OFFLINE": "1"}
        with ray_session(self.machine.address, workers, workers * self.gpus_each, environment, echo_workers=False):
            import ray

            # With no CPU reserved, no worker can be left waiting for one.
            actor = ray.remote(Worker).options(num_cpus=0, num_gpus=self.gpus_each, scheduling_strategy="SPREAD")
            queue, running = ShardQueue(shards), {}

            def assign(worker: Any) -> None:
                if shard := queue.take(worker):
                    requests = shard.exam.requests(shard.checkpoint, shard.slots)
                    reply = worker.answer.remote(shard.checkpoint, requests, shard.exam.protocol.decoding)
                    running[reply] = worker, shard

            for _ in range(workers):
                assign(actor.remote(engine, log))
            while running:
                stop_request.honour()
                if not (ready := ray.wait(list(running), timeout=1)[0]):
                    continue
                worker, shard = running.pop(reply := ready[0])
                try:
                    replies = ray.get(reply)
                except ray.exceptions.RayError as error:
                    raise _failure(error, shard, log) from None
                assign(worker)  # first, so that it computes while we grade
                on_replies(shard, replies)


class ShardQueue:
    """A worker stays with its checkpoint while that has work, because switching moves weights."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._by_step: dict[int, deque[Shard]] = {}
        self._step_of: dict[object, int] = {}
        for shard in shards:
            self._by_step.setdefault(shard.checkpoint.step, deque()).append(shard)

    def take(self, worker: object) -> Shard | None:
        if not self._by_step:
            return None
        if self._step_of.get(worker) not in self._by_step:
            busy = Counter(self._step_of.values())
            # The earliest checkpoint that nobody has, or else the one with the most work for each worker.
            self._step_of[worker] = min(self._by_step, key=lambda step: (busy[step] / len(self._by_step[step]), step))
        step = self._step_of[worker]
        shard = self._by_step[step].popleft()
        if not self._by_step[step]:
            del self._by_step[step]
        return shard


def _failure(error: BaseException, shard: Shard, log: Path) -> Exception:
    if isinstance(cause := getattr(error, "cause", None), UserError):
        return cause
    return RunError(
        f"scoring step {shard.checkpoint.step} on {shard.exam.task.name} failed: {root_cause(error).rstrip('.')}. "
        f"Finished results are kept. Log: {log}"
    )
