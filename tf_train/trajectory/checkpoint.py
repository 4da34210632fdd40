"""`Checkpoint`, its manifest, and the trajectory of a run."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.run_folder import FORMAT_VERSION, RunFolder, check_format
from tf_train.trajectory.base_model import BaseModel
from tf_train.trajectory.weights import fingerprint_weights, is_adapter, read_json

MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    phase: str
    kind: str  # "base", "trained" or "blend"
    folder: Path
    adapter: bool
    weights: str  # a fingerprint; an adapter's covers its base


def step_folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step_{step}"


def write_manifest(folder: Path, fields: dict[str, Any]) -> None:
    atomic.write_text(folder / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2) + "\n")


def saved_steps(run: RunFolder) -> list[int]:
    """The steps that are whole, in order. A folder with no manifest does not count."""
    names = (re.fullmatch(r"step_([1-9]\d*)", path.parent.name) for path in run.checkpoints.glob(f"*/{MANIFEST}"))
    return sorted(int(name[1]) for name in names if name)


def read_trajectory(run: RunFolder, base: BaseModel) -> list[Checkpoint]:
    """The base model as step 0, then the run's checkpoints, each validated."""
    start = Checkpoint(0, "base", "base", base.folder, adapter=False, weights=base.fingerprint)
    return [start, *(_read_checkpoint(step_folder(run, step), step, base) for step in saved_steps(run))]


def _read_checkpoint(folder: Path, step: int, base: BaseModel) -> Checkpoint:
    manifest = read_json(folder / MANIFEST)
    check_format(manifest.get("format_version"), folder / MANIFEST)
    if manifest["base"]["fingerprint"] != base.fingerprint:
        raise UserError(f"{folder} descends from {manifest['base']['name']}, not from this run's {base.name}.")
    weights = fingerprint_weights(folder)
    if is_adapter(folder):
        weights = fingerprint(weights, base.fingerprint)
    return Checkpoint(step, manifest["phase"], manifest["kind"], folder, is_adapter(folder), weights)
