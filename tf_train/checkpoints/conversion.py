"""From FSDP shards and pickled weights to a folder that any engine loads.

VERL's own merger runs whatever a shard's pickle says, rounds to bfloat16, and fails on a LoRA-only save.
"""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tf_train.checkpoints.shards import METADATA, StoredTensor, stored_tensors
from tf_train.checkpoints.tensor_names import PEFT_PREFIX, with_text_prefix, without_wrappers
from tf_train.checkpoints.weights import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    copy_small_files,
    has_config,
    is_adapter,
    weight_files,
)
from tf_train.data.json_file import read_json
from tf_train.errors import UserError, first_line

_FILE_BYTES = 2 << 30
_ROWS_COMPARED = 4
# As a trainer's state has it, and PEFT's file does not.
_WITH_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default|\.modules_to_save\.default")

Pieces = dict[str, list[Any]]  # each tensor's pieces, mapped from their files and not yet read


@dataclass(frozen=True)
class Conversion:
    """A `WeightSource` on this machine."""

    name: str
    small_files: Path
    files: tuple[Path, ...]  # shards in the order of their ranks
    lora: Mapping[str, Any] | None = None  # r and lora_alpha, where an adapter is to be taken from among the tensors
    base: Path | None = None

    @cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files if path.exists())

    def write(self, folder: Path, dtype: str) -> None:
        pieces = read_pieces(self.files)
        copy_small_files(self.small_files, folder)
        if self.base and not self.lora and not has_config(folder):
            shutil.copyfile(self.base / "config.json", folder / "config.json")
        for index in folder.glob("*.index.json"):
            index.unlink()
        if self.lora and self.base:
            check_same_weights(pieces, self.base, self.name)
            self._extract_adapter(pieces, self.lora, folder)
        elif is_adapter(folder):
            config = read_json(folder / ADAPTER_CONFIG)
            if isinstance(targets := config.get("target_modules"), list):
                config["target_modules"] = [without_wrappers(name) for name in targets]
            self._write_adapter({_WITH_ADAPTER_NAME.sub(r"\1", k): each for k, each in pieces.items()}, config, folder)
        elif any(".lora_" in key for key in pieces):
            raise UserError(
                f"{self.name} holds an adapter, but no lora_train_meta.json says its scale. "
                'Add one there, such as {"r": 32, "lora_alpha": 64}, or the training\'s adapter_config.json.'
            )
        else:
            self._write_model(pieces, folder, dtype)

    def _extract_adapter(self, pieces: Pieces, lora: Mapping[str, Any], folder: Path) -> None:
        factors = {key.replace(".default.", "."): each for key, each in pieces.items() if ".lora_" in key}
        if not factors:
            raise UserError(f"{self.name} has a lora_train_meta.json, but no adapter among its tensors.")
        targets = sorted({key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in factors})
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": targets, **lora}
        self._write_adapter(factors, config, folder)

    def _write_adapter(self, pieces: Pieces, config: Mapping[str, Any], folder: Path) -> None:
        from safetensors.torch import save_file

        save_file({key: self._joined(each) for key, each in pieces.items()}, folder / ADAPTER_WEIGHTS)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))

    def _write_model(self, pieces: Pieces, folder: Path, dtype: str) -> None:
        import torch
        from safetensors.torch import save_file

        head, embedding = pieces.get("lm_head.weight"), pieces.get("model.embed_tokens.weight")
        tied = read_json(folder / "config.json").get("tie_word_embeddings")
        if tied and head and embedding and self._joined(head).equal(self._joined(embedding)):
            del pieces["lm_head.weight"]
        places: dict[str, str] = {}
        held = {}
        for number, (key, each) in enumerate(pieces.items(), 1):
            tensor = self._joined(each)
            held[key] = tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() and tensor.ndim > 1 else tensor
            if number == len(pieces) or sum(tensor.nbytes for tensor in held.values()) > _FILE_BYTES:
                save_file(held, path := folder / f"model-{number:05}.safetensors", {"format": "pt"})
                places, held = places | dict.fromkeys(held, path.name), {}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))

    def _joined(self, pieces: list[Any]) -> Any:
        import torch
        from torch.distributed.tensor import DTensor

        if isinstance(first := pieces[0], StoredTensor):
            return first.read()
        if not isinstance(first, DTensor):
            return first.clone(memory_format=torch.contiguous_format)  # every rank has all of it
        # With hybrid sharding, the first ranks hold one whole copy between them.
        *outer, inner = first.placements
        parts = [each._local_tensor for each in pieces[: first.device_mesh.shape[-1]]]
        whole = torch.cat(parts, inner.dim) if inner.is_shard() else parts[0].clone()
        if whole.shape != first.shape or inner.is_partial() or not all(each.is_replicate() for each in outer):
            raise UserError(
                f"{self.name}: its shards are not all there, or not plain FSDP's. Merge VERL's with its model_merger."
            )
        return whole.contiguous()


def read_pieces(files: Iterable[Path]) -> Pieces:
    import torch
    import torch.distributed.tensor  # tells the safe loader about sharded tensors
    from safetensors.torch import load_file

    pieces: Pieces = {}
    for path in (each for each in files if each.suffix != ".distcp"):  # which their metadata leads to
        try:
            if path.name == METADATA:
                tensors: Mapping[str, Any] = stored_tensors(path)
            elif path.suffix == ".safetensors":
                tensors = load_file(path)
            else:
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            if not tensors or not all(isinstance(each, torch.Tensor | StoredTensor) for each in tensors.values()):
                raise ValueError("it is not a dictionary of tensors")
        except Exception as error:  # unpickling fails in any way
            refused = re.search(r"GLOBAL (\S+)", str(error))
            cause = f"it asks to run {refused[1]}, and only tensors are loaded" if refused else first_line(error)
            raise UserError(f"{path} cannot be read: {cause.rstrip('.')}.") from None
        for key, tensor in tensors.items():
            pieces.setdefault(without_wrappers(key), []).append(tensor)
    return pieces


def check_same_weights(pieces: Pieces, base: Path, name: str) -> None:
    """VERL stores the frozen weights with an adapter, which shows whether it was trained over `base`."""
    theirs = {with_text_prefix(key, "model."): each for key, each in read_pieces(weight_files(base)).items()}
    for key, (first, *_) in pieces.items():
        plain = with_text_prefix(key.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."), "model.")
        if plain in theirs and theirs[plain][0].ndim > 1:
            local: Any = first.read() if isinstance(first, StoredTensor) else getattr(first, "_local_tensor", first)
            rows = local[:_ROWS_COMPARED].bfloat16()
            if not rows.equal(theirs[plain][0][: len(rows)].bfloat16()):
                raise UserError(f"{name}: its adapter was trained over other weights than model='s ({plain} differs).")
