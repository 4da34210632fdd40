"""How many workers a sweep has, on which GPUs, and with which engine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tf_train.checkpoints.model_size import ModelSize
from tf_train.config.schema import Eval
from tf_train.engines.memory import USABLE_SHARE, MemoryEstimate, gpus_to_serve, serving_bytes
from tf_train.engines.registry import check_engine, engine_kind
from tf_train.errors import UserError
from tf_train.runtime.diagnosis import Needs
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.terminal import number_of, say, warn


@dataclass(frozen=True)
class EngineDefaults:
    """What applies where the user names no engine or dtype. What is None here, the machine decides."""

    engine: str | None = None
    dtype: str | None = None

    def avoiding(self, vllm_obstacles: Iterable[str], settings: Eval, machine: Machine) -> "EngineDefaults":
        """With transformers, if vLLM would be chosen and something stands in its way.

        A run keeps the engine that it has, or its finished work would be done again. Obstacles are read lazily.
        """
        is_open = not (self.engine or settings.engine) and (settings.dtype or self.dtype) != "float32"
        if is_open and machine.gpus and (obstacle := next(iter(vllm_obstacles), None)):
            say(f"Scoring with transformers, which is slower than vLLM. {obstacle}.")
            return replace(self, engine="transformers")
        return self


@dataclass(frozen=True)
class WorkerResources:
    workers: int
    reserved: int  # Ray's GPUs for each worker, which on a cluster of CPUs are only logical
    machine: Machine
    engine: str
    dtype: str
    obstacle: str | None = None  # why this machine cannot start them. That matters only once there is work

    @classmethod
    def of(cls, settings: Eval, machine: Machine, defaults: EngineDefaults | None = None) -> "WorkerResources":
        """On a CPU, one worker with a node's cores does as much as several, in a fraction of the memory."""
        check_engine(settings.engine)
        defaults, gpus_per_node = defaults or EngineDefaults(), machine.gpus or machine.ray_gpus
        each = settings.gpus_per_worker
        if each is None:
            each = min(gpus_per_node, 1) if machine.gpus or not settings.workers else 0
        room = machine.nodes * (gpus_per_node // each if each else 1)
        workers, on_gpus = settings.workers or max(1, room), bool(each and machine.gpus)
        # Many CPUs have no bfloat16 instructions, and are several times faster in float32.
        dtype = settings.dtype or defaults.dtype or ("bfloat16" if on_gpus else "float32")
        if on_gpus and settings.engine == "vllm" and not settings.dtype:  # whatever a CPU once chose for this run
            dtype = "bfloat16"
        engine = settings.engine or _default_engine(defaults.engine, on_gpus, dtype, machine)
        obstacle = _engine_obstacle(engine, bool(settings.engine), on_gpus, machine)
        if each and workers > room:
            has = f"this machine has {gpus_per_node}"
            if machine.address:
                has = f"the cluster has {gpus_per_node} on each of {machine.nodes} nodes"
            obstacle = (
                f"eval.workers={workers} with eval.gpus_per_worker={each} needs {workers * each} GPUs, and {has}."
            )
        return cls(workers, each, machine, engine, dtype, obstacle)

    def checked(self) -> "WorkerResources":
        if self.obstacle:
            raise UserError(self.obstacle)
        return self

    @property
    def gpus(self) -> int:
        return self.reserved if self.machine.gpus else 0

    @property
    def workers_per_node(self) -> int:
        return math.ceil(self.workers / self.machine.nodes)

    @property
    def on_ray(self) -> bool:
        """One worker on this machine is a child process."""
        return self.workers > 1 or bool(self.machine.address)

    def needs(self) -> Needs:
        vllm = self.engine == "vllm"
        return Needs(
            gpus=self.workers_per_node * self.gpus,
            nccl=vllm and self.gpus > 1,
            bfloat16=self.dtype == "bfloat16",
            vllm_dtype=self.dtype if vllm else None,
            starts_ray=self.on_ray and not self.machine.address,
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
        cure = f"{key}={enough}"
        if enough > self.machine.gpus:
            cure = f"a node with {enough} such GPUs, and {cure}"
        needed = serving_bytes(size, longest, self.dtype, self.gpus)
        return MemoryEstimate("inference", needed, int(USABLE_SHARE * gpu_bytes), [cure])

    def left_for_training(self) -> Machine:
        machine, taken = self.machine, self.workers_per_node * self.reserved
        if taken >= (machine.gpus or machine.ray_gpus) > 0:
            raise UserError(f"eval.watch sets {taken} GPUs aside on a node, which leaves none for training.")
        return replace(machine, gpus=max(0, machine.gpus - taken), ray_gpus=max(0, machine.ray_gpus - taken))


def resources_for_study(
    settings: Eval, machine: Machine, defaults: EngineDefaults | None = None
) -> tuple[WorkerResources, WorkerResources | None]:
    """The workers after training, and those during it. `eval.workers` counts the second kind, where there is one."""
    if not settings.watch:
        return WorkerResources.of(settings, machine, defaults), None
    during = WorkerResources.of(replace(settings, workers=settings.workers or machine.nodes), machine, defaults)
    if not during.gpus:
        return during, during
    same = EngineDefaults(during.engine, during.dtype)
    return WorkerResources.of(replace(settings, workers=None), machine, same), during


def _is_installed(engine: str, machine: Machine) -> bool:
    """A machine that a dry run only imagines has everything."""
    return bool(machine.planned_gpu_bytes) or engine_kind(engine).is_installed


def _default_engine(decided: str | None, on_gpus: bool, dtype: str, machine: Machine) -> str:
    if dtype == "float32":  # vLLM has no float32 kernels for adapters
        return "transformers"
    if decided or not on_gpus:
        return decided or "transformers"
    if _is_installed("vllm", machine):
        return "vllm"
    warn("vLLM is not installed, so the slower transformers engine runs. Install tf-train with its [vllm] extra.")
    return "transformers"


def _engine_obstacle(engine: str, is_named: bool, on_gpus: bool, machine: Machine) -> str | None:
    installed, extra = _is_installed(engine, machine), engine_kind(engine).extra
    if is_named and not installed:
        return f"eval.engine={engine}, but that is not installed. Install tf-train with its [{extra}] extra."
    if not is_named and engine == "vllm" and not (installed and on_gpus):
        lack = "vLLM is not installed here" if on_gpus else "this machine has no GPU"
        return (
            f"some outcomes are missing, and the run is scored with vLLM on GPUs, but {lack}. Repeat the command on a "
            "GPU node. Or add eval.engine=transformers eval.dtype=float32, which scores everything again."
        )
    return None
