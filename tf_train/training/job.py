"""What a trainer's processes need to know beside VERL's own config."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.run_folder import RunFolder
from tf_train.training.plan import PhasePlan


@dataclass(frozen=True)
class Placement:
    device: str
    processes: int
    threads: int  # for each process


@dataclass(frozen=True)
class Job:
    out: str
    plan: PhasePlan
    placement: Placement
    base: dict[str, Any]  # as the run records it
    base_folder: str
    chat: bool
    stop_tokens: list[int]
    longest_row: int
    resume_step: int  # plan.start when the phase is new

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.out)

    @property
    def folder(self) -> Path:
        return self.run.trainer / self.plan.name

    @property
    def save_dtype(self) -> str:
        full_on_gpus = self.placement.device == "cuda" and not self.plan.lora_rank
        return self.plan.save_dtype or ("bfloat16" if full_on_gpus else "float32")

    def state_folder(self, step: int) -> Path:
        """VERL counts each phase's steps from 0."""
        return self.folder / f"global_step_{step - self.plan.start}"

    def write(self) -> None:
        atomic.write_text(self.folder / "job.json", json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, folder: str | Path) -> "Job":
        fields = json.loads(Path(folder, "job.json").read_bytes())
        return cls(**fields | {"plan": PhasePlan(**fields["plan"]), "placement": Placement(**fields["placement"])})
