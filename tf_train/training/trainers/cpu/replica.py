"""How VERL's controller starts a CPU rollout server."""

import ray
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from tf_train.training.trainers.cpu.server import BatchingServer
from tf_train.training.verl_config import CPU_ROLLOUT

_MOST_ROLLOUTS_IN_FLIGHT = 100_000


class TransformersReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        # It stays out of `self.servers`, whose members VERL puts to sleep to free their GPU memory.
        server = ray.remote(BatchingServer).options(num_cpus=0, max_concurrency=_MOST_ROLLOUTS_IN_FLIGHT)
        self._server_handle = server.remote(self.workers[0])
        self._server_address = f"{CPU_ROLLOUT}-{self.replica_rank}"


RolloutReplicaRegistry.register(CPU_ROLLOUT, lambda: TransformersReplica)
