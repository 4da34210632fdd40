"""Where a phase trains, and on how many processes."""

import math
from dataclasses import replace
from importlib.util import find_spec
from itertools import count

from tf_train.config.schema import Train
from tf_train.errors import UserError
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.terminal import warn
from tf_train.training.algorithms import MINI_BATCH, ROLLOUT
from tf_train.training.job import Placement
from tf_train.training.plan import TrainingPlan
from tf_train.training.verl_config import grpo_cpus, rollouts_a_prompt, sequences_per_step, uses_flash_attention

_TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"


def place(plan: TrainingPlan, machine: Machine, train: Train) -> Placement:
    """Every GPU, if the batch divides among them. VERL would round the batch down without a word."""
    if machine.address and not machine.ray_gpus:
        warn("the Ray cluster declares no GPUs, real or logical, so this machine trains alone.")
        machine = Machine.here()
    if train.device == "cuda" and not machine.gpus:
        raise UserError("train.device=cuda, but there is no GPU here.")
    if train.device == "cpu":
        machine = replace(machine, gpus=0)
    device, slots, asked = "cuda" if machine.gpus else "cpu", machine.gpus or machine.ray_gpus, train.processes
    if asked and asked > slots > 0:
        raise UserError(f"train.processes={asked}, but a node has {slots} GPUs.")
    sequences, wanted = sequences_per_step(plan, device), (machine.nodes, asked or slots or 1)
    shapes = [(n, p) for n in range(1, wanted[0] + 1) for p in range(1, wanted[1] + 1) if sequences % (n * p) == 0]
    nodes, processes = max(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]))
    if (nodes, processes) != wanted:
        uneven = f"train.batch_size={plan.batch_size} gives {sequences} sequences a step, which {wanted[0] * wanted[1]}"
        way_out = _batch_for(wanted[0] * wanted[1], plan, device)
        if asked:
            raise UserError(f"{uneven} processes cannot share equally. Change it, or train.processes. {way_out}")
        warn(f"{uneven} GPUs cannot share equally, so {nodes * processes} of them train. {way_out}")
    threads = machine.threads_each(processes)
    return Placement(device, processes, threads, nodes, machine.address, train.rollout, gpu_memory(machine))


def _batch_for(processes: int, plan: TrainingPlan, device: str) -> str:
    """The nearest that uses them all."""
    if MINI_BATCH in plan.verl:
        group, step = rollouts_a_prompt(plan, device), sequences_per_step(plan, device)
        unit = processes // math.gcd(processes, group)
        prompts = max(1, round(step / group / unit)) * unit
        batch = plan.batch_size * group // step * prompts
        return f"train.batch_size={batch} train.verl.grpo.{MINI_BATCH}={prompts} would use them all."
    sizes = (plan.batch_size + sign * distance for distance in count(1) for sign in (1, -1))
    fitting = (n for n in sizes if n > 1 and sequences_per_step(replace(plan, batch_size=n), device) % processes == 0)
    return f"train.batch_size={next(fitting)} would use them all."


def check_can_start(plan: TrainingPlan, placement: Placement, machine: Machine) -> None:
    if plan.method == "grpo" and placement.rolls_out_on_vllm:
        if placement.rollout == "transformers":
            raise UserError("train.rollout=transformers is for a CPU. On GPUs, rollouts run on vLLM: leave it out.")
        if not (machine.planned_gpu_bytes or find_spec("vllm")):
            raise UserError("GRPO needs vLLM for its rollouts here. Install tf-train with its [vllm] extra.")
        each = plan.verl.get(_TENSOR_PARALLEL, 1)
        if type(each) is not int or each < 1 or placement.world_size % each:
            raise UserError(
                f"train.verl.grpo.{_TENSOR_PARALLEL}={each} must divide the {placement.describe()} that train."
            )
    has_flash_attention = machine.planned_gpu_bytes or uses_flash_attention(placement)
    for key, size in plan.verl.items():
        # VERL exchanges the parts of a sequence inside flash-attn's call only. Each part would attend to itself alone.
        if key.endswith("ulysses_sequence_parallel_size") and size != 1 and not has_flash_attention:
            raise UserError(f"train.verl.{plan.method}.{key}={size} needs GPUs and flash-attn. Install it, or set 1.")
    cpus = grpo_cpus(plan, placement) if plan.method == "grpo" else placement.processes
    if placement.address and cpus > machine.ray_cpus:  # Ray would wait for them for ever
        raise UserError(
            f"phase {plan.name} reserves {cpus} of Ray's CPUs on each node, and a node has {machine.ray_cpus}. "
            f"Start Ray with --num-cpus={cpus}: most of them only wait."
        )
