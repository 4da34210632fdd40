"""`Checkpoint`, and how a run stores one."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from tf_train import atomic
from tf_train.checkpoints.weights import stamp, tensor_shapes
from tf_train.config.arguments import command
from tf_train.data.json_file import read_json_if_present
from tf_train.errors import UserError
from tf_train.prompting.renderer import PromptFormat
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.migration import FORMAT_VERSION, migrated_manifest

MANIFEST = "checkpoint.json"


class WeightSource(Protocol):
    """Weights that must be downloaded or converted before an engine can load them."""

    @property
    def size(self) -> int:
        """The most bytes that `write` needs."""

    def write(self, folder: Path, dtype: str) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    step: int
    phase: str
    kind: str  # "base", "trained" or "blend"
    name: str  # as the user knows it
    folder: Path  # with a `source`, it has only the config and the tokenizer
    weights: str  # a fingerprint; an adapter's covers its base
    rank: int = 0  # of an adapter
    source: WeightSource | None = None
    files: tuple[Path, ...] = ()  # those that were fingerprinted
    stamp: str = ""  # theirs, at that time
    commit: str | None = None  # on the hub
    doubts: tuple[str, ...] | None = None  # None where it was not examined
    overridden_base: str | None = None  # an adapter names this, and is applied to another
    own_format: PromptFormat | None = None

    @property
    def adapter(self) -> bool:
        return self.rank > 0

    @property
    def is_examined(self) -> bool:
        return self.doubts is not None

    def check_unchanged(self) -> None:
        """After loading, or other weights would be scored under this fingerprint."""
        if self.files and self.stamp != stamp(self.files):
            raise UserError(f"{self.name} was changed or deleted before it was scored.")

    def fetched(self, folder: Path, dtype: str) -> "Checkpoint":
        """With weights that load as they are. Any that must be downloaded or converted go to `folder`."""
        if not self.source:
            return self
        self.check_unchanged()
        self.source.write(folder, dtype)
        self.check_unchanged()
        try:
            tensor_shapes(folder)
        except UserError as error:
            raise UserError(str(error).replace(str(folder), self.name)) from None
        return replace(self, folder=folder, source=None, files=())


def step_folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step_{step}"


def write_manifest(folder: Path, fields: dict[str, Any]) -> None:
    atomic.write_text(folder / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2) + "\n")
    # safetensors makes its files private, whatever the umask says.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / MANIFEST, path)


def saved_steps(run: RunFolder) -> list[int]:
    """The steps that are whole, in order. A folder with no manifest does not count."""
    names = (re.fullmatch(r"step_([1-9]\d*)", path.parent.name) for path in run.checkpoints.glob(f"*/{MANIFEST}"))
    return sorted(int(name[1]) for name in names if name)


_COARSE_TO_FINE = ("bfloat16", "float16", "float32")


def coarser(one: str, other: str) -> str:
    return min(one, other, key=_COARSE_TO_FINE.index)


def dtypes_served(trained: str, blended: str) -> list[str]:
    """Those in which weights that were saved as `trained` load just as they did when they were blended."""
    return [dtype for dtype in _COARSE_TO_FINE if coarser(trained, dtype) == blended]


def is_misstated(manifest: Mapping[str, Any], dtype: str | None) -> bool:
    """Whether a blend loses its stated weight to rounding when it is loaded in `dtype`, or with None as stored."""
    if (manifest.get("kind"), manifest.get("weights")) != ("blend", "full"):
        return False
    return (dtype or manifest["dtype"]) not in migrated_manifest(manifest)["serves"]


def blend_fault(folder: Path, dtype: str | None = None) -> str | None:
    """Why a checkpoint must not be presented as the blend that it says it is, with the way out."""
    if not is_misstated(manifest := read_json_if_present(folder / MANIFEST), dtype):
        return None
    run = RunFolder(folder.resolve().parent.parent)
    if (origin := run.state_file.read()[1].training.origin) and origin.step == manifest["step"]:
        return None  # a branch has trained on from these very weights, and states no share of them
    again = command("run", *[f"eval.dtype={dtype}"] * bool(dtype), out=run.path)
    stated = "average" if manifest.get("averaged") else f"blend of {manifest['weight']:g}"
    return (
        f"{folder} is not the {stated} that it says{f' in {dtype}' if dtype else ''}, because "
        f"rounding changes how much of the update it keeps. {again} writes it again."
    )
