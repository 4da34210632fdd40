"""Several runs at once, each on a share of the GPUs."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

import psutil

from tf_train.checkpoints.model_size import ModelSize
from tf_train.config.schema import Train
from tf_train.errors import UserError
from tf_train.runtime.machine import Machine, visible_gpus
from tf_train.runtime.preflight import gpu_memory
from tf_train.training import processes
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.memory import estimate_training
from tf_train.training.placement import check_can_start
from tf_train.training.plan import TrainingPlan
from tf_train.training.verl_config import expected_longest, sequences_per_step

_SHARE_OF_MEMORY = 0.85  # an estimate may be too low, and nobody has asked for so few GPUs
_HOST_BYTES_A_WEIGHT = 8  # a trainer loads the model in float32, and gathers another copy to save it


@dataclass(frozen=True)
class Demand:
    """What one run has left to train."""

    plans: Sequence[TrainingPlan]
    train: Train
    size: ModelSize | None
    resumes_with: int | None = None  # a saved state loads only into as many processes as wrote it
    longest: Mapping[str, int] = field(default_factory=dict)  # tokens in a row, for each phase whose data is known


@dataclass(frozen=True)
class Sharing:
    machine: Machine
    shares: list[Machine]  # for each run
    at_once: int = 1

    def gpus_of(self, run: int) -> int:
        return _gpus(self.shares[run]) * self.shares[run].nodes

    def describe(self) -> str:
        sizes = " or ".join(map(str, sorted({self.gpus_of(run) for run in range(len(self.shares))})))
        total = _gpus(self.machine) * self.machine.nodes
        each = f", on {sizes} of the {total} GPUs each" if total else ""
        return f"Up to {self.at_once} runs train side by side{each}."


def share_machine(demands: Sequence[Demand], machine: Machine, asked: int | None) -> Sharing:
    """Small shares waste least on communication, but none is so small that GPUs would idle for lack of runs."""
    runs = min(asked or len(demands), sum(bool(demand.plans) for demand in demands))
    whole = Sharing(machine, [machine] * len(demands))
    if len(demands) < 2 or not runs:
        return whole
    if not _gpus(machine) or (machine.gpus and any(demand.train.device == "cpu" for demand in demands)):
        lanes = runs if asked and not machine.address else 1
        return Sharing(machine, [replace(machine, cores=machine.threads_each(lanes))] * len(demands), lanes)
    # VERL's queue of rollouts has one name in the whole cluster.
    is_cluster = machine.address or machine.nodes > 1  # one that is only planned has no address
    if is_cluster and any(plan.method == "grpo" for demand in demands for plan in demand.plans):
        runs = 1
    elif not asked:
        runs = min(runs, _room_in_host_memory(demands, machine))
    sharing = Sharing(machine, [_share(demand, machine, runs, count_is_given=bool(asked)) for demand in demands])
    smallest = min(sharing.gpus_of(run) for run, demand in enumerate(demands) if demand.plans)
    return replace(sharing, at_once=min(runs, _gpus(machine) * machine.nodes // smallest))


def _gpus(machine: Machine) -> int:
    """On each node. Those of a cluster may be only logical."""
    return machine.gpus or machine.ray_gpus


def _room_in_host_memory(demands: Sequence[Demand], machine: Machine) -> int:
    weights = max((demand.size.weights for demand in demands if demand.size), default=0)
    if not weights or machine.address or machine.planned_gpu_bytes:
        return len(demands)
    return max(1, psutil.virtual_memory().total // (weights * _HOST_BYTES_A_WEIGHT))


def _share(demand: Demand, machine: Machine, runs: int, count_is_given: bool) -> Machine:
    a_node, asked = _gpus(machine), demand.train.processes
    if not demand.plans or (asked or 0) > a_node:
        return machine
    shapes = [(1, gpus) for gpus in range(1, a_node + 1) if gpus == asked or (not asked and a_node % gpus == 0)]
    shapes += [(nodes, asked or a_node) for nodes in range(2, machine.nodes + 1)]
    if size := demand.resumes_with:
        resumed = [(nodes, size // nodes) for nodes in range(1, machine.nodes + 1) if size % nodes == 0]
        shapes = [(nodes, gpus) for nodes, gpus in resumed if gpus <= a_node and asked in (None, gpus)]
        return _part(machine, *shapes[0]) if shapes else machine
    parts = [part for shape in shapes if _can_start(demand, part := _part(machine, *shape))]
    if not (count_is_given or (asked and machine.nodes == 1)):
        parts = [part for part in parts if _fits(demand, part)]
    enough = [part for part in parts if (a_node // _gpus(part)) * (machine.nodes // part.nodes) >= runs]
    if enough:
        return enough[-1]
    return parts[0] if parts else machine


def _part(machine: Machine, nodes: int, gpus: int) -> Machine:
    return replace(
        machine,
        nodes=nodes,
        gpus=gpus if machine.gpus else 0,
        ray_gpus=gpus if machine.ray_gpus else 0,
        cores=max(1, machine.cores * gpus // _gpus(machine)),
    )


def _placement(demand: Demand, part: Machine) -> Placement:
    device = "cuda" if part.gpus else "cpu"
    return Placement(device, _gpus(part), 1, part.nodes, part.address, demand.train.rollout, gpu_memory(part))


def _can_start(demand: Demand, part: Machine) -> bool:
    placement = _placement(demand, part)
    try:
        for plan in demand.plans:
            check_can_start(plan, placement, part)
    except UserError:
        return False
    return all(sequences_per_step(plan, placement.device) % placement.world_size == 0 for plan in demand.plans)


def _fits(demand: Demand, part: Machine) -> bool:
    """With rows as long as they may be. Where a size is unknown, only the whole machine is taken to be enough."""
    if not part.gpus:
        return True
    if not demand.size or not (gpu_bytes := gpu_memory(part)):
        return False
    room = int(_SHARE_OF_MEMORY * gpu_bytes)
    lengths = ((plan, demand.longest.get(plan.name) or expected_longest(plan)) for plan in demand.plans)
    jobs = (TrainerJob("", plan, _placement(demand, part), {}, "", plan.start, longest) for plan, longest in lengths)
    return all(estimate.fits for job in jobs for estimate in estimate_training(job, demand.size, room))


def train_side_by_side(sharing: Sharing, train: Callable[[int, list[str]], None]) -> None:
    """Call `train(run, gpu_ids)` for each run, as soon as its GPUs are free. On a cluster, Ray picks those."""
    machine, waiting = sharing.machine, list(range(len(sharing.shares)))
    if sharing.at_once == 1:
        for run in waiting:
            train(run, [])
        return
    names_gpus = bool(machine.gpus) and not machine.address
    free = visible_gpus(machine) if names_gpus else [""] * (_gpus(machine) * machine.nodes)
    running: dict[Future[None], list[str]] = {}
    processes.interrupted.clear()
    try:
        with ThreadPoolExecutor(sharing.at_once) as threads:
            try:
                while waiting or running:
                    for run in list(waiting):
                        if (size := sharing.gpus_of(run)) <= len(free) and len(running) < sharing.at_once:
                            taken, free = free[:size], free[size:]
                            running[threads.submit(train, run, taken if names_gpus else [])] = taken
                            waiting.remove(run)
                    for ended in wait(running, return_when=FIRST_COMPLETED).done:
                        free += running.pop(ended)
                        ended.result()
            except KeyboardInterrupt:
                processes.interrupted.set()
                raise
    finally:
        processes.interrupted.clear()
