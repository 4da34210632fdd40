"""Where a branch leaves another run or trainer. It takes over the checkpoints up to there, so it stands alone."""

import os
import re
import shutil
from dataclasses import dataclass, fields
from pathlib import Path

from tf_train import atomic
from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import MANIFEST, Checkpoint, blend_fault, saved_steps, step_folder
from tf_train.checkpoints.lineage import named_base
from tf_train.checkpoints.locations import Location, locate_named
from tf_train.checkpoints.model_size import DTYPE_BYTES, ModelSize
from tf_train.checkpoints.weights import ADAPTER_CONFIG, fingerprint_of, fingerprint_weights, is_adapter
from tf_train.config.arguments import argument
from tf_train.config.schema import Train
from tf_train.config.stages import TrainingConfig
from tf_train.data.json_file import read_json, read_json_if_present
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import BaseRecord, OriginRecord
from tf_train.training.outside_checkpoint import PHASE, examined, stays_an_adapter, write_as_ours


@dataclass(frozen=True)
class Origin(OriginRecord):
    allow_pickle: bool = False

    @classmethod
    def find(cls, config: TrainingConfig, run: RunFolder, located: Location | None = None) -> "Origin | None":
        """Where a sweep has `located` the checkpoint, it keeps that step."""
        if (branch_from := config.branch_from) is None:
            return None
        folder, recorded = Path(branch_from).expanduser().resolve(), run.state.training.origin
        is_pinned = located and located.pin and recorded and recorded.checkpoint == str(located)
        if recorded and (is_pinned or recorded.checkpoint in (str(folder), branch_from)):
            # This run has its own copies, so the other may be gone, or have written its blends again.
            copied = read_json_if_present(step_folder(run, recorded.step) / MANIFEST)
            if copied.get("kind") == "blend" or not folder.exists():
                return cls(**vars(recorded), allow_pickle=config.eval.allow_pickle)
        if not re.fullmatch(r"step_\d+", folder.name) or not (folder / MANIFEST).exists():
            return cls._outside(config, located or _only_checkpoint(branch_from, run, recorded))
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

    @classmethod
    def _outside(cls, config: TrainingConfig, location: Location) -> "Origin":
        given, allow_pickle = str(config.branch_from), config.eval.allow_pickle
        layout = location.layout(allow_pickle)
        if not (base := BaseRecord(config.model) if config.model else named_base(layout)):
            raise UserError(f"branch_from={given} does not say which model it was trained from. Set model=.")
        step, as_adapter = location.step or 1, stays_an_adapter(layout)
        return cls(
            run=str(location.place.resolve() if isinstance(location.place, Path) else given),
            step=step,
            weights=fingerprint_of(layout.config, layout.digests()),
            steps=[step],
            phase_ends={PHASE: step},
            phases=[],
            base=base,
            lora_rank=layout.rank * as_adapter,
            lora_alpha=int(layout.config["lora_alpha"]) if as_adapter else 0,
            is_outside=True,
            allow_pickle=allow_pickle,
        )

    def record(self) -> OriginRecord:
        return OriginRecord(**{each.name: getattr(self, each.name) for each in fields(OriginRecord)})

    def check_fits(self, base: BaseModel, run: RunFolder) -> Checkpoint | None:
        """Returns another trainer's checkpoint, if that is still to be adopted."""
        if not self.is_outside or max(saved_steps(run), default=0) >= self.step:
            return None
        (location,) = locate_named({self.step: self.run}, run).values()
        return examined(location, base, self.allow_pickle)

    def lora(self, train: Train) -> tuple[int, int]:
        """A branch goes on with the weights or the adapter that it starts from."""
        if train.lora_rank not in (0, self.lora_rank) or train.lora_alpha not in (None, self.lora_alpha):
            has = f"rank {self.lora_rank} and alpha {self.lora_alpha}" if self.lora_rank else "full weights"
            raise UserError(f"branch_from: step {self.step} has {has}, and a branch keeps them. Set train.lora_rank=0.")
        return self.lora_rank, self.lora_alpha

    def adopt(self, run: RunFolder, base: BaseModel) -> None:
        """Bring over the metrics and the checkpoints, the newest last. It can be repeated after a crash."""
        if max(saved_steps(run), default=0) >= self.step:
            return
        source, staging = RunFolder(self.run), run.trainer / "adopting"
        run.checkpoints.mkdir(exist_ok=True)
        if outside := self.check_fits(base, run):
            shutil.rmtree(staging, ignore_errors=True)
            write_as_ours(outside, base, self.lora_rank > 0, staging)
            atomic.move(staging, step_folder(run, self.step))
            return
        atomic.write_text(run.metrics, source.metrics_up_to(self.step).decode())
        for step in sorted(set(self.steps) - set(saved_steps(run))):
            shutil.rmtree(staging, ignore_errors=True)
            shutil.copytree(step_folder(source, step), staging, copy_function=_link_or_copy)
            atomic.move(staging, step_folder(run, step))

    def bytes_to_copy(self, run: RunFolder, size: ModelSize) -> int:
        if self.is_outside:
            return DTYPE_BYTES["float32"] * size.trained_weights(self.lora_rank) * (self.step not in saved_steps(run))
        if Path(self.run).exists() and Path(self.run).stat().st_dev == run.nearest_existing().stat().st_dev:
            return 0
        folders = (step_folder(RunFolder(self.run), step) for step in set(self.steps) - set(saved_steps(run)))
        return sum(path.stat().st_size for folder in folders for path in folder.iterdir())


def _only_checkpoint(given: str, run: RunFolder, recorded: OriginRecord | None) -> Location:
    folder = Path(given).expanduser().resolve()
    if recorded and recorded.checkpoint == str(folder):
        return Location(recorded.step, folder)
    try:
        *others, last = locate_named(given, run).values()
    except UserError as error:
        raise UserError(f"branch_from={given} is not a checkpoint: {error}") from None
    if last.place.resolve() != folder if isinstance(last.place, Path) else others:
        raise UserError(f"branch_from={given} is not a checkpoint. Name one in it, such as {last}.")
    return last


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)
