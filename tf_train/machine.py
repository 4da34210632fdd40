"""What this machine has to work with."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    gpus: int
    cores: int

    @classmethod
    def detect(cls) -> "Machine":
        import torch

        # torch counts the GPUs that CUDA_VISIBLE_DEVICES allows, and the cores that OMP_NUM_THREADS does.
        return cls(torch.cuda.device_count(), min(torch.get_num_threads(), len(os.sched_getaffinity(0))))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def threads_each(self, processes: int) -> int:
        return max(1, self.cores // processes)
