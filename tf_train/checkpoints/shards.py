"""Weights that are spread over ranks: FSDP's, from Accelerate or `torch.distributed.checkpoint` (DCP), and ZeRO's.

DeepSpeed's converter runs whatever ZeRO's pickles say, so running it is left to the user.
"""

import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train.checkpoints.weights import has_weights, is_adapter, tensor_shapes
from tf_train.config.arguments import shell_word
from tf_train.errors import UserError, first_line

METADATA = ".metadata"
_ZERO_STATES = "*model_states.pt"
_RANK_FILE = re.compile(r"pytorch_model_fsdp_0_rank(\d+)\.bin")
_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "collections": ("OrderedDict",),
}


def fsdp_files(folder: Path) -> list[Path]:
    """Empty where it has none. A DCP folder's start with its metadata, which is written last."""
    for inner in (folder / "pytorch_model_fsdp_0", folder / "model", folder):
        if (inner / METADATA).exists() or any(inner.glob("*.distcp")):
            return [inner / METADATA, *sorted(inner.glob("*.distcp"))]
    ranks = {int(found[1]): path for path in folder.glob("*.bin") if (found := _RANK_FILE.fullmatch(path.name))}
    return [ranks[rank] for rank in sorted(ranks)] or list(folder.glob("pytorch_model_fsdp.bin"))


@dataclass(frozen=True)
class StoredTensor:
    """Read only when it is needed, so that the whole model is never in memory."""

    reader: Any
    key: str

    def read(self) -> Any:
        import torch
        import torch.distributed.checkpoint as dcp

        stored = self.reader.read_metadata().state_dict_metadata[self.key]
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
        try:
            with warnings.catch_warnings(action="ignore"):  # that this is one process
                dcp.load({self.key: tensor}, storage_reader=self.reader, no_dist=True)
        except dcp.CheckpointException as error:
            cause = first_line(error.failures[0][0]).rstrip(".")
            raise UserError(f"{self.reader.path} cannot be read: {cause}. Did every node write to it?") from None
        return tensor


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The model's, by their own names. The metadata at `path` may also list an optimiser's."""
    import torch.distributed.checkpoint as dcp

    with path.open("rb") as file:
        metadata = _RecordsOnly(file).load()

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            return metadata  # torch's own would run whatever the pickle says

    reader, parts = Reader(path.parent), defaultdict[tuple[str, ...], dict[str, StoredTensor]](dict)
    for key, stored in metadata.state_dict_metadata.items():
        *outer, name = (metadata.planner_data or {}).get(key, [key])
        if isinstance(stored, dcp.TensorStorageMetadata):
            parts[tuple(outer)][str(name)] = StoredTensor(reader, key)
    models = [part for part, own in parts.items() if any(name.endswith(".weight") for name in own)]
    if len(models := [part for part in models if part[-1:] == ("model",)] or models) != 1:
        raise ValueError(f"it holds {len(models)} models, and not one")
    return parts[models[0]]


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import torch

        if module.partition(".")[0] == "pathlib":  # where it was saved, which is not used
            return Path
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only tensors are loaded")
        return super().find_class(module, name)


def is_zero_tag_folder(folder: Path) -> bool:
    """One save's partitions. Trainer and Accelerate put it inside a checkpoint."""
    return any(folder.glob(_ZERO_STATES)) or any(folder.glob("*optim_states.pt"))


def zero_tag(folder: Path) -> str | None:
    """Where a checkpoint's partitions lie within it, if it has any."""
    places = folder, *sorted(folder.glob("*/"))
    tags = [str(path.relative_to(folder)) for path in places if any(path.glob(_ZERO_STATES))]
    if len(tags) > 1 and (folder / "latest").is_file():
        return next((tag for tag in tags if tag == (folder / "latest").read_text("utf-8", "replace").strip()), None)
    return next(iter(tags), None)


def zero_converted_files(folder: Path) -> list[Path]:
    """What the converter wrote beside weights that it did not replace."""
    return sorted(folder.glob("model*.safetensors" if is_adapter(folder) else "model-*.safetensors"))


def lacks_own_weights(folder: Path) -> bool:
    """Under ZeRO-3, save_pretrained writes no tensors, or empty ones, unless they were gathered first."""
    if not has_weights(folder):
        return not has_weights(folder, pickled=True)
    shapes = tensor_shapes(folder, may_be_empty=True)
    return not shapes or [0] in shapes.values()


def zero_conversion_advice(folders: Sequence[Path]) -> str:
    commands = (
        f"python -m deepspeed.utils.zero_to_fp32 {shell_word(each)} {shell_word(each)} "
        f"--tag {shell_word(zero_tag(each))} --safe_serialization"
        for each in folders
    )
    return (
        "DeepSpeed's converter runs the code in a checkpoint's pickles. If you trust them, run this where deepspeed is "
        f"installed: `{' && '.join(commands)}`"
    )
