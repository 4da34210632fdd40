"""How VERL's controller starts a CPU rollout server."""

import asyncio
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from tf_train.training.verl_config import CPU_ROLLOUT

_QUIET_SECONDS = 0.25

_MOST_ROLLOUTS_IN_FLIGHT = 100_000


class TransformersReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        # It stays out of `self.servers`, whose members VERL puts to sleep to free their GPU memory.
        server = ray.remote(BatchingServer).options(num_cpus=0, max_concurrency=_MOST_ROLLOUTS_IN_FLIGHT)
        self._server_handle = server.remote(self.workers[0])
        self._server_address = f"{CPU_ROLLOUT}-{self.replica_rank}"


RolloutReplicaRegistry.register(CPU_ROLLOUT, lambda: TransformersReplica)


class BatchingServer:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._waiting: list[tuple[list[int], dict[str, Any]]] = []
        self._batch: asyncio.Task[list[Any]] | None = None

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        place = len(self._waiting)
        self._waiting.append((prompt_ids, sampling_params))
        self._batch = self._batch or asyncio.create_task(self._run_once_quiet())
        return (await self._batch)[place]

    async def _run_once_quiet(self) -> list[Any]:
        seen = 0
        while len(self._waiting) > seen:
            seen = len(self._waiting)
            await asyncio.sleep(_QUIET_SECONDS)
        requests, self._waiting, self._batch = self._waiting, [], None
        return await self._worker.__ray_call__.remote(_generate_on, requests)


def _generate_on(process: Any, requests: list[Any]) -> list[Any]:
    (worker,) = (each for each in process.worker_dict.values() if hasattr(each, "rollout"))
    return worker.rollout.generate(requests)
