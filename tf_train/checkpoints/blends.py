"""In which dtypes a blend of full weights has its stated weight. Rounding it again, as it is loaded, can lose that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_train.checkpoints.checkpoint import MANIFEST
from tf_train.config.arguments import command
from tf_train.data.json_file import read_json_if_present
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.migration import migrated_manifest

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
