"""Where a branch leaves another run. The branch takes over the checkpoints up to there, so it stands alone."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tf_train import atomic
from tf_train.checkpoints.blends import blend_fault
from tf_train.checkpoints.checkpoint import MANIFEST, saved_steps, step_folder
from tf_train.checkpoints.weights import ADAPTER_CONFIG, fingerprint_weights, is_adapter
from tf_train.config.arguments import argument
from tf_train.config.checks import require
from tf_train.config.schema import Train
from tf_train.config.stages import TrainingConfig
from tf_train.data.json_file import read_json, read_json_if_present
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import BaseRecord, OriginRecord


@dataclass(frozen=True)
class Origin(OriginRecord):
    @classmethod
    def find(cls, branch_from: str | None, run: RunFolder) -> "Origin | None":
        if branch_from is None:
            return None
        folder, recorded = Path(branch_from).expanduser().resolve(), run.state.training.origin
        if recorded and folder == step_folder(RunFolder(recorded.run), recorded.step):
            # This run has its own copies, so the other may be gone, or have written its blends again.
            is_blend = read_json_if_present(step_folder(run, recorded.step) / MANIFEST).get("kind") == "blend"
            if is_blend or not folder.exists():
                return cls(**vars(recorded))
        if not re.fullmatch(r"step_\d+", folder.name) or not (folder / MANIFEST).exists():
            raise UserError(f"branch_from={branch_from} is not a checkpoint of a run, such as RUN/checkpoints/step_4.")
        if fault := blend_fault(folder):
            raise UserError(f"branch_from: {fault}")
        if (source := RunFolder.existing(folder.parents[1])).path == run.path:
            inside = argument("out", run.runs / "NAME")
            raise UserError(f"a branch is a run of its own. Set {inside}, and the report compares them.")
        step, training = int(folder.name.removeprefix("step_")), source.state.training
        manifests = {n: read_json(step_folder(source, n) / MANIFEST) for n in saved_steps(source) if n <= step}
        line = {n: manifest for n, manifest in manifests.items() if manifest["kind"] != "blend" or n == step}
        ends = {manifest["phase"]: n for n, manifest in line.items()}
        adapter = read_json(folder / ADAPTER_CONFIG) if is_adapter(folder) else {}
        return cls(
            run=str(source.path),
            step=step,
            weights=fingerprint_weights(folder),
            steps=list(line),
            phase_ends=ends,
            phases=[phase for phase in training.all_phases if phase.name in ends],
            base=BaseRecord(**manifests[step]["base"]),
            lora_rank=adapter.get("r", 0),
            lora_alpha=adapter.get("lora_alpha", 0),
        )

    def record(self) -> OriginRecord:
        return OriginRecord(**vars(self))

    def lora(self, train: Train) -> tuple[int, int]:
        """A branch goes on with the weights or the adapter that it starts from."""
        if train.lora_rank not in (0, self.lora_rank) or train.lora_alpha not in (None, self.lora_alpha):
            has = f"rank {self.lora_rank} and alpha {self.lora_alpha}" if self.lora_rank else "full weights"
            raise UserError(f"branch_from: step {self.step} has {has}, and a branch keeps them. Set train.lora_rank=0.")
        return self.lora_rank, self.lora_alpha

    def adopt(self, run: RunFolder) -> None:
        """Bring over the metrics and the checkpoints, the newest last. It can be repeated after a crash."""
        if max(saved_steps(run), default=0) >= self.step:
            return
        source = RunFolder(self.run)
        atomic.write_text(run.metrics, source.metrics_up_to(self.step).decode())
        run.checkpoints.mkdir(exist_ok=True)
        staging = run.trainer / "adopting"
        for step in sorted(set(self.steps) - set(saved_steps(run))):
            shutil.rmtree(staging, ignore_errors=True)
            shutil.copytree(step_folder(source, step), staging, copy_function=_link_or_copy)
            atomic.move(staging, step_folder(run, step))

    def bytes_to_copy(self, run: RunFolder) -> int:
        if Path(self.run).exists() and Path(self.run).stat().st_dev == run.nearest_existing().stat().st_dev:
            return 0
        folders = (step_folder(RunFolder(self.run), step) for step in set(self.steps) - set(saved_steps(run)))
        return sum(path.stat().st_size for folder in folders for path in folder.iterdir())


def model_and_rank(config: TrainingConfig, origin: Origin | None) -> tuple[str, int]:
    """What a run trains: its base model, and its adapter's rank. A branch has those of its origin."""
    model = require(config.model or (origin.base.name if origin else None), "model", "Qwen/Qwen2.5-7B")
    return model, origin.lora_rank if origin else config.train.lora_rank


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)
