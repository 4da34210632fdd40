"""What this machine, or the user's Ray cluster, has to work with."""

import os
from dataclasses import dataclass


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

    @classmethod
    def here(cls) -> "Machine":
        import torch

        # torch counts the GPUs that CUDA_VISIBLE_DEVICES allows, and the cores that OMP_NUM_THREADS does.
        return cls(torch.cuda.device_count(), min(torch.get_num_threads(), len(os.sched_getaffinity(0))))

    def threads_each(self, processes_a_node: int) -> int:
        return max(1, self.cores // processes_a_node)
