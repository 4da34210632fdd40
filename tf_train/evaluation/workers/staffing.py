"""How many workers a sweep has, on which GPUs, and with which engine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from tf_train.config.schema import Eval
from tf_train.engines.interface import vllm_adapts
from tf_train.errors import UserError
from tf_train.runtime.diagnosis import Needs
from tf_train.runtime.machine import Machine
from tf_train.terminal import warn


@dataclass(frozen=True)
class Staffing:
    workers: int
    reserved: int  # Ray's GPUs for each worker, which on a cluster of CPUs are only logical
    machine: Machine
    engine: str
    dtype: str

    @classmethod
    def of(cls, settings: Eval, machine: Machine, default_engine: str | None = None) -> "Staffing":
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
        return cls(workers, each, machine, _engine(settings.engine or default_engine, on_gpus, dtype), dtype)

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

    def left_for_training(self) -> Machine:
        machine, taken = self.machine, self.workers_a_node * self.reserved
        if taken >= (machine.gpus or machine.ray_gpus) > 0:
            raise UserError(f"eval.watch sets {taken} GPUs aside on a node, which leaves none for training.")
        return replace(machine, gpus=max(0, machine.gpus - taken), ray_gpus=max(0, machine.ray_gpus - taken))


def engine_that_adapts(bases: Iterable[Path]) -> str | None:
    """The default for a sweep of adapters over these, where it cannot be vLLM."""
    return None if all(map(vllm_adapts, bases)) else "transformers"


def _engine(asked: str | None, on_gpus: bool, dtype: str) -> str:
    installed = find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise UserError("eval.engine=vllm, but vLLM is not installed. Install tf-train with its [vllm] extra.")
    if asked or not on_gpus or dtype == "float32":  # vLLM has no float32 kernels for adapters
        return asked or "transformers"
    if not installed:
        warn("vLLM is not installed, so the slower transformers engine runs. Install tf-train with its [vllm] extra.")
    return "vllm" if installed else "transformers"
