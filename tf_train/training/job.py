"""What a trainer's processes need to know beside VERL's own config."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.checkpoints.checkpoint import step_folder
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import KEEP_FREED_MEMORY
from tf_train.training.plan import TrainingPlan


@dataclass(frozen=True)
class Placement:
    device: str
    processes: int  # on each node
    threads: int  # for each process
    nodes: int = 1
    address: str | None = None  # of an existing Ray cluster
    rollout: str | None = None  # GRPO's engine, where it is not the device's usual one
    gpu_bytes: int | None = None  # of the smallest GPU, where that is known

    @property
    def rolls_out_on_vllm(self) -> bool:
        return self.rollout == "vllm" or self.device == "cuda"

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes

    def describe(self) -> str:
        one, many = ("GPU", "GPUs") if self.device == "cuda" else ("CPU process", "CPU processes")
        where = f" of {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.world_size} {many if self.world_size > 1 else one}{where}"


@dataclass(frozen=True)
class TrainerJob:
    out: str
    plan: TrainingPlan
    placement: Placement
    base: dict[str, Any]  # as the run records it
    base_folder: str
    resume_step: int  # plan.start when the phase is new
    longest_row: int
    chat: bool = False
    stop_tokens: list[int] = field(default_factory=list)
    state_minutes: float = math.inf
    has_large_state: bool = False
    loggers: list[str] = field(default_factory=list)
    working_folder: str = "."
    lease_token: str | None = None
    gpu_ids: list[str] = field(default_factory=list)  # where other runs train on the node's other GPUs
    waits_at: list[int] = field(default_factory=list)  # checkpoints after which the guard has its say
    reward_grades: list[str] = field(default_factory=list)  # the tasks whose grader is the phase's reward

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.out)

    @property
    def folder(self) -> Path:
        return self.run.trainer / self.plan.name

    @property
    def save_request(self) -> Path:
        """The command makes this file to ask for a save, and the trainer removes it once that is committed."""
        return self.folder / "save_now"

    @property
    def waiting(self) -> Path:
        """The trainer makes this file at each step of `waits_at`, and goes on once the command has removed it."""
        return self.folder / "waiting"

    @property
    def rollout_error(self) -> Path:
        """VERL only logs why a rollout failed, so the rollout leaves its cause here."""
        return self.folder / "rollout_error.txt"

    @property
    def save_dtype(self) -> str:
        return self.plan.saved_dtype(self.placement.device)

    @property
    def start_folder(self) -> str | None:
        """The checkpoint that the phase starts from, unless that is the base model."""
        return str(step_folder(self.run, self.plan.parent)) if self.plan.parent else None

    @property
    def resume_folder(self) -> str | None:
        return str(self.state_folder(self.resume_step)) if self.resume_step > self.plan.start else None

    @property
    def longest_sequence(self) -> int:
        return self.longest_row + (self.plan.max_tokens if self.plan.method == "grpo" else 0)

    def worker_environment(self) -> dict[str, str]:
        """For every process of the trainer, on any node."""
        environment = {
            "OMP_NUM_THREADS": str(self.placement.threads),
            "HF_HUB_OFFLINE": "1",
            # VERL resumes with weights_only=False, and a run folder may come from someone else.
            "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
        }
        if self.placement.device == "cpu":
            plugin = {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "tf_train.training.trainers.cpu.platform"}
            environment |= plugin | KEEP_FREED_MEMORY | {"TQ_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
        return environment

    def state_folder(self, step: int) -> Path:
        """VERL counts each phase's steps from 0."""
        return self.folder / f"global_step_{step - self.plan.start}"

    def write(self) -> None:
        atomic.write_text(self.folder / "job.json", json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, folder: str | Path) -> "TrainerJob":
        fields = json.loads(Path(folder, "job.json").read_bytes())
        return cls(**fields | {"plan": TrainingPlan(**fields["plan"]), "placement": Placement(**fields["placement"])})
