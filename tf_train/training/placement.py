"""How many processes train a phase."""

from importlib.util import find_spec

from tf_train.errors import UserError
from tf_train.machine import Machine
from tf_train.terminal import warn
from tf_train.training.job import Placement
from tf_train.training.plan import PhasePlan
from tf_train.training.verl_config import sequences_per_step


def place(plan: PhasePlan, machine: Machine, asked: int | None) -> Placement:
    """Every GPU, if the batch divides among them. VERL would round the batch down without a word."""
    if machine.gpus and plan.method == "grpo" and not find_spec("vllm"):
        raise UserError("GRPO on GPUs needs vLLM for its rollouts. Install tf-train with its [vllm] extra.")
    if asked and asked > machine.gpus > 0:
        raise UserError(f"train.processes={asked}, but this machine has {machine.gpus} GPUs.")
    sequences, wanted = sequences_per_step(plan, machine.device), asked or machine.gpus or 1
    processes = max(count for count in range(1, wanted + 1) if sequences % count == 0)
    if processes < wanted:
        uneven = f"train.batch_size={plan.batch_size} gives {sequences} sequences a step, which {wanted}"
        if asked:
            raise UserError(f"{uneven} processes cannot share equally. Change it, or train.processes.")
        warn(f"{uneven} GPUs cannot share equally, so {processes} of them train.")
    return Placement(machine.device, processes, machine.threads_each(processes))
