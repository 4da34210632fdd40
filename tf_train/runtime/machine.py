"""What this machine, or the user's Ray cluster, has to work with."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from tf_train.runtime.node_facts import NodeFacts

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of WSL
# For torch on a CPU. glibc would hand each large tensor back to the kernel, and fault its pages in again for the next.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass(frozen=True)
class Machine:
    """Counts are for each node."""

    gpus: int
    cores: int
    nodes: int = 1
    address: str | None = None  # of an existing Ray cluster
    # What that cluster's Ray may hand out. Nodes with no GPU can declare logical ones, to train on their CPUs.
    ray_gpus: int = 0
    ray_cpus: int = 0
    node_ids: tuple[str, ...] = ()
    facts: tuple[NodeFacts, ...] = ()  # of those nodes
    planned_gpu_bytes: int | None = None  # of each GPU, on a machine that a dry run only imagines
    is_only_planned_for: bool = False  # by a dry run, which asks nothing of its GPUs

    @classmethod
    def here(cls) -> "Machine":
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
        asked = os.environ.get("OMP_NUM_THREADS", "")
        return cls(_count_gpus(), min(int(asked), len(os.sched_getaffinity(0))) if asked.isdigit() else cores)

    def threads_each(self, processes_a_node: int) -> int:
        return max(1, self.cores // processes_a_node)


def visible_gpus(machine: Machine) -> list[str]:
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(machine.gpus)))).split(",")[: machine.gpus]


def available_memory() -> int:
    """In bytes. Slurm and containers set a limit below the host's, through this process's cgroup or one above it."""
    own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    group = Path(own[1] if own else "")
    files = (Path("/sys/fs/cgroup", each, "memory.max") for each in (group, *group.parents))
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    used = psutil.Process().memory_info()
    return min([psutil.virtual_memory().available, *(limit - (used.rss - used.shared) for limit in limits)])


def _count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES allows. torch takes seconds to import, so it is asked only if any can exist."""
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return 0
    import torch

    return torch.cuda.device_count()
