"""The quick checks, just before work starts. A command that has nothing left to compute never gets here."""

import os
import shutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tf_train.config.schema import Train
from tf_train.errors import UserError
from tf_train.runtime.diagnosis import Needs, Severity, check_nodes
from tf_train.runtime.machine import Machine
from tf_train.runtime.node_facts import Gpu, NodeFacts, gather
from tf_train.terminal import warn

SKIP_VARIABLE = "TF_TRAIN_SKIP_CHECKS"


def preflight(machine: Machine, needs: Needs) -> None:
    """Refuse a GPU job that would certainly fail, and warn of what may. Warn a CPU job that leaves GPUs idle."""
    if machine.is_only_planned_for or os.environ.get(SKIP_VARIABLE) == "1":
        return
    may_miss_gpus = not needs.cpu_chosen and not machine.gpus and (machine.facts or shutil.which("nvidia-smi"))
    if not needs.gpus and not may_miss_gpus:
        return
    # The job's own check of the disk knows how much it writes, and where.
    found = [each for each in check_nodes(machine.facts or [_facts_here()], needs) if each.check != "disk"]
    if not needs.gpus:
        found = [each for each in found if each.check == "GPUs"]
    if fatal := [each.message for each in found if each.severity == Severity.FATAL]:
        raise UserError(f"{' Also, '.join(fatal)} `tf-train doctor` checks more, and {SKIP_VARIABLE}=1 tries anyway.")
    for each in found:
        if each.severity > Severity.OK:
            _warn_once(each.message)


def training_needs(machine: Machine, train: Train, method: str, verl_keys: Mapping[str, Any]) -> Needs:
    on_gpus = machine.gpus > 0 and train.device != "cpu"
    gpus = (train.processes or machine.gpus) if on_gpus else 0
    rolls_out_on_vllm = method == "grpo" and (on_gpus or train.rollout == "vllm")
    return Needs(
        gpus=gpus,
        cpu_chosen=train.device == "cpu",
        trainer=True,
        nccl=gpus * machine.nodes > 1,
        bfloat16=on_gpus,
        vllm_dtype=verl_keys.get("actor_rollout_ref.rollout.dtype", "bfloat16") if rolls_out_on_vllm else None,
        starts_ray=method == "grpo" and not machine.address,
    )


def gpu_memory(machine: Machine) -> int | None:
    """The bytes of its smallest GPU. None where nothing says, as under MIG or on other makers' GPUs."""
    if machine.planned_gpu_bytes or not machine.gpus:
        return machine.planned_gpu_bytes
    return min((gpu.total_memory << 20 for gpu in _usable_gpus(machine) if gpu.total_memory), default=None)


def gpu_names(machine: Machine) -> list[str]:
    return sorted({gpu.name for gpu in _usable_gpus(machine)})


def _usable_gpus(machine: Machine) -> Iterator[Gpu]:
    for node in machine.facts or [_facts_here()]:
        yield from [gpu for gpu in node.gpus if node.torch and gpu.uuid in node.torch.uuids] or node.gpus


@cache
def _facts_here() -> NodeFacts:
    """Once, before any work: later, our own processes would seem to fill the GPUs."""
    return gather(Path())


@cache
def _warn_once(message: str) -> None:
    warn(message)
