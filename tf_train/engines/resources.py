"""How many workers a sweep has, on which GPUs, and with which engine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from tf_train.checkpoints.model_size import ModelSize
from tf_train.config.schema import Eval
from tf_train.engines.interface import vllm_adapts
from tf_train.engines.memory import USABLE_SHARE, MemoryEstimate, gpus_to_serve, serving_bytes
from tf_train.errors import UserError
from tf_train.runtime.diagnosis import Needs
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.terminal import number_of, warn


@dataclass(frozen=True)
class WorkerResources:
    workers: int
    reserved: int  # Ray's GPUs for each worker, which on a cluster of CPUs are only logical
    machine: Machine
    engine: str
    dtype: str

    @classmethod
    def of(cls, settings: Eval, machine: Machine, default_engine: str | None = None) -> "WorkerResources":
        """On a CPU, one worker with a node's cores does as much as several, in a fraction of the memory."""
        has, each = machine.gpus or machine.ray_gpus, settings.gpus_per_worker
        if each is None:
            each = min(has, 1) if machine.gpus or not settings.workers else 0
        room = machine.nodes * (has // each if each else 1)
        workers = settings.workers or max(1, room)
        if each and workers > room:
            there = f"the cluster has {has} on each of {machine.nodes} nodes" if machine.address else None
            raise UserError(
                f"eval.workers={workers} with eval.gpus_per_worker={each} needs {workers * each} GPUs, "
                f"and {there or f'this machine has {has}'}."
            )
        on_gpus = bool(each and machine.gpus)
        # Many CPUs have no bfloat16 instructions, and are several times faster in float32.
        dtype = settings.dtype or ("bfloat16" if on_gpus else "float32")
        has_vllm = bool(machine.planned_gpu_bytes or find_spec("vllm"))
        return cls(workers, each, machine, _engine(settings.engine or default_engine, on_gpus, dtype, has_vllm), dtype)

    @property
    def gpus(self) -> int:
        return self.reserved if self.machine.gpus else 0

    @property
    def workers_a_node(self) -> int:
        return math.ceil(self.workers / self.machine.nodes)

    def needs(self, on_ray: bool = True) -> Needs:
        vllm = self.engine == "vllm"
        return Needs(
            gpus=self.workers_a_node * self.gpus,
            nccl=vllm and self.gpus > 1,
            bfloat16=self.dtype == "bfloat16",
            vllm_dtype=self.dtype if vllm else None,
            starts_ray=on_ray and not self.machine.address,
        )

    def describe_devices(self) -> str:
        if not self.gpus:
            return number_of(self.workers, "CPU worker")
        total = number_of(self.workers * self.gpus, "GPU")
        return f"{total}, {self.gpus} for each copy" if self.gpus > 1 else total

    def describe(self) -> str:
        return f"{self.describe_devices()}{',' if self.gpus > 1 else ''} with {self.engine} in {self.dtype}"

    def estimate(self, size: ModelSize | None, longest: int, key: str) -> MemoryEstimate | None:
        """For one worker's GPUs, whose number `key` sets. None on a CPU, or where a size is unknown."""
        if not self.gpus or not size or not (gpu_bytes := gpu_memory(self.machine)):
            return None
        enough = gpus_to_serve(size, longest, self.dtype, gpu_bytes)
        cure = (
            f"{key}={enough}" if enough <= self.machine.gpus else f"a node with {enough} such GPUs, and {key}={enough}"
        )
        needed = serving_bytes(size, longest, self.dtype, self.gpus)
        return MemoryEstimate("inference", needed, int(USABLE_SHARE * gpu_bytes), [cure])

    def left_for_training(self) -> Machine:
        machine, taken = self.machine, self.workers_a_node * self.reserved
        if taken >= (machine.gpus or machine.ray_gpus) > 0:
            raise UserError(f"eval.watch sets {taken} GPUs aside on a node, which leaves none for training.")
        return replace(machine, gpus=max(0, machine.gpus - taken), ray_gpus=max(0, machine.ray_gpus - taken))


def resources_for_study(
    settings: Eval, machine: Machine, engine: str | None
) -> tuple[WorkerResources, WorkerResources | None]:
    """The workers after training, and those during it. `eval.workers` counts the second kind, where there is one."""
    if not settings.watch:
        return WorkerResources.of(settings, machine, engine), None
    concurrent = WorkerResources.of(replace(settings, workers=settings.workers or machine.nodes), machine, engine)
    return WorkerResources.of(
        replace(settings, workers=None), machine, concurrent.engine
    ) if concurrent.gpus else concurrent, concurrent


def engine_that_adapts(bases: Iterable[Path]) -> str | None:
    """The default for a sweep of adapters over these, where it cannot be vLLM."""
    return None if all(map(vllm_adapts, bases)) else "transformers"


def _engine(asked: str | None, on_gpus: bool, dtype: str, installed: bool) -> str:
    if asked == "vllm" and not installed:
        raise UserError("eval.engine=vllm, but vLLM is not installed. Install tf-train with its [vllm] extra.")
    if asked or not on_gpus or dtype == "float32":  # vLLM has no float32 kernels for adapters
        return asked or "transformers"
    if not installed:
        warn("vLLM is not installed, so the slower transformers engine runs. Install tf-train with its [vllm] extra.")
    return "vllm" if installed else "transformers"
