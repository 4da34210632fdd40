"""A worker that is a Ray actor, for two or more workers and for clusters."""

from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tf_train.engines.resources import WorkerResources
from tf_train.errors import root_cause
from tf_train.evaluation.workers.worker import DIED, Update, Worker


class RayWorker:
    def __init__(self, resources: WorkerResources, rank: int) -> None:
        # With no CPU reserved, no worker can be left waiting for one.
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": resources.reserved}
        if nodes := resources.machine.node_ids:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(nodes[rank % len(nodes)], soft=True)
        self._actor = ray.remote(Worker).options(**options).remote()

    def call(self, method: str, *arguments: Any) -> Future[Update | str]:
        return getattr(self._actor, method).remote(*arguments).future()

    def answer(self, call: Future[Update | str]) -> Update | str:
        try:
            return call.result()
        except ray.exceptions.RayActorError:
            return DIED
        except ray.exceptions.RayError as error:
            return root_cause(error).rstrip(".")

    def kill(self) -> None:
        ray.kill(self._actor)
