"""VERL's vLLM servers without their HTTP port, where anyone who reached the node could use the model or alter it.

Rollouts and weights travel through Ray. VERL uses a server's address only as its name.
"""

from typing import Any
from unittest import mock

import ray
from verl.workers.rollout.replica import RolloutReplicaRegistry
from verl.workers.rollout.vllm_rollout import vllm_async_server

from tf_train.checkpoints.transformers_faults import mend_transformers


class VllmServerWithoutHttp(vllm_async_server.vLLMHttpServer):
    async def run_server(self, args: Any) -> None:
        async def listen_nowhere(*_: Any) -> tuple[int, None]:
            return self.replica_rank, None  # as the port, so that the servers of one node have different names

        with mock.patch.object(vllm_async_server, "run_uvicorn", listen_nowhere):
            await super().run_server(args)


class VllmReplica(vllm_async_server.vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(VllmServerWithoutHttp)


mend_transformers()  # a server's process imports this module, and then reads the model's config
RolloutReplicaRegistry.register("vllm", lambda: VllmReplica)
