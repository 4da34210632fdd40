"""How rollouts reach the trainer's processes on a CPU: a step's all at once, with no server in between."""

import asyncio
import math
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from tf_train.training.verl_config import CPU_ROLLOUT

# Only where several processes run VERL's agent loop does one get fewer requests than a step has.
_SECONDS_TO_WAIT_FOR_MORE = 1.0


class TransformersReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        # It stays out of `self.servers`, whose members VERL puts to sleep to free their GPU memory.
        self._server_handle = self.workers[0]
        self._server_address = f"{CPU_ROLLOUT}-{self.replica_rank}"


RolloutReplicaRegistry.register(CPU_ROLLOUT, lambda: TransformersReplica)


class BatchingClient:
    """In the place of VERL's client, which makes three of Ray's calls for each rollout."""

    def __init__(self, workers: Sequence[Any], rollouts_a_step: int) -> None:
        self._workers, self._rollouts_a_step = workers, rollouts_a_step
        self._waiting: list[tuple[list[int], dict[str, Any]]] = []
        self._batch: asyncio.Task[list[Any]] | None = None
        self._deadline = 0.0

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        place, self._deadline = len(self._waiting), time.monotonic() + _SECONDS_TO_WAIT_FOR_MORE
        self._waiting.append((prompt_ids, sampling_params))
        self._batch = self._batch or asyncio.create_task(self._run_once_all_have_come())
        return (await self._batch)[place]

    async def _run_once_all_have_come(self) -> list[Any]:
        while len(self._waiting) < self._rollouts_a_step and time.monotonic() < self._deadline:
            await asyncio.sleep(0.01)
        requests, self._waiting, self._batch = self._waiting, [], None
        size = math.ceil(len(requests) / len(self._workers))
        shares = zip(self._workers, range(0, len(requests), size), strict=False)
        calls = (worker.roll_out.remote(requests[start : start + size]) for worker, start in shares)
        return list(chain.from_iterable(await asyncio.gather(*calls)))
