"""Where each trainer keeps a checkpoint's weights, and what they are. Nothing is loaded or converted yet."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.checkpoint import WeightSource
from tf_train.checkpoints.conversion import Conversion
from tf_train.checkpoints.hub import Download, HubName, look_up
from tf_train.checkpoints.shards import (
    fsdp_files,
    lacks_own_weights,
    zero_conversion_advice,
    zero_converted_files,
    zero_tag,
)
from tf_train.checkpoints.tensor_names import first_wrapped, without_wrappers
from tf_train.checkpoints.tokenizer_files import has_tokenizer
from tf_train.checkpoints.weights import (
    checked_adapter_config,
    has_config,
    has_weights,
    is_adapter,
    read_config,
    sha256,
    tensor_shapes,
    weight_files,
)
from tf_train.config.arguments import argument
from tf_train.data.json_file import read_json
from tf_train.errors import UserError

_SHARD = re.compile(r"model_world_size_(\d+)_rank_\d+\.pt")
_LORA_META = "lora_train_meta.json"
# Preference training and PPO save these beside the model that they train.
_NOT_THE_POLICY = re.compile(r"(ref|reference|value|critic|reward)([-_](model|adapter|policy))?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    name: str
    folder: Path  # has the config
    config: dict[str, Any]  # empty where a trainer's state has none, and the base's serves
    files: tuple[Path, ...] = ()
    download: Download | None = None
    needs_conversion: bool = False
    pickled: bool = False  # in a file that only eval.allow_pickle opens
    frozen: Path | None = None  # the base's weights, where they lie beside an adapter
    outer: Path | None = None  # the checkpoint's folder, where the model lies in a subfolder
    commit: str | None = None  # on the hub

    @property
    def tokenizer(self) -> Path:
        """The folder that has it, if any does."""
        return self.outer if self.outer and not has_tokenizer(self.folder) else self.folder

    def tensor_names(self) -> list[str] | None:
        """As an engine will see them. None where only a download or a conversion would tell."""
        readable = self.files and all(path.suffix == ".safetensors" for path in self.files)
        if not readable or list(self.files) != weight_files(self.folder) or (self.rank and not is_adapter(self.folder)):
            return None
        return [without_wrappers(name) for name in tensor_shapes(self.folder)]

    @property
    def rank(self) -> int:
        return self.config["r"] if "lora_alpha" in self.config else 0

    def digests(self) -> list[str]:
        return list(self.download.digests) if self.download else [sha256(path) for path in self.files]

    def source(self, base: Path | None) -> WeightSource | None:
        if not self.needs_conversion:
            return self.download
        lora = self.config if self.rank and not is_adapter(self.folder) else None
        return Conversion(self.name, self.folder, self.files, lora, base)


def read_layout(place: Path | HubName, allow_pickle: bool, commit: str | None = None) -> Layout:
    """On the hub, `commit` takes the place of whatever the revision now means."""
    name = str(place)
    layout = _in_folder(place, name) if isinstance(place, Path) else _on_the_hub(place, name, commit)
    if layout.pickled and not allow_pickle:
        raise UserError(f"{name} has only pickled weights. eval.allow_pickle=true reads them with torch's safe loader.")
    return layout


def models_inside(folder: Path) -> list[Path]:
    """PEFT saves each adapter that has a name in a subfolder."""
    return sorted(path for path in folder.glob("*/") if has_config(path))


def awaits_conversion(folder: Path) -> bool:
    """Only DeepSpeed can read its weights."""
    if not zero_tag(folder) or models_inside(folder):
        return False
    return lacks_own_weights(folder) and not zero_converted_files(folder)


def _on_the_hub(hub: HubName, name: str, commit: str | None) -> Layout:
    folder, download = look_up(HubName(hub.repo, commit or hub.revision))
    if not download:
        return replace(_in_folder(folder, name), commit=folder.name)
    config = read_config(folder, name)
    return Layout(name, folder, config, download=download, pickled=download.pickled, commit=folder.name)


def _in_folder(folder: Path, name: str) -> Layout:
    if not folder.is_dir():
        raise UserError(f"{name}: no such folder.")
    folder = folder / "actor" if (folder / "actor").is_dir() else folder
    if (folder / "lora_adapter").is_dir():  # VERL's merger leaves the weights beside it unmerged
        frozen = folder if has_weights(folder) else None
        return replace(_plain(folder / "lora_adapter", name), frozen=frozen, outer=folder)
    if (folder / "huggingface").is_dir() or any(folder.glob("model_world_size_*.pt")):
        return _verl(folder, name)
    if (folder / "dist_ckpt").is_dir():
        raise UserError(f"{name} is a Megatron checkpoint. Convert it with VERL's model_merger.")
    if (zero_tag(folder) or fsdp_files(folder)) and (layout := _from_trainer_state(folder, name)):
        return layout
    if not has_config(folder) and (inside := models_inside(folder)):
        return replace(_plain(_policy(inside, name), name), outer=folder)
    return _plain(folder, name)


def _from_trainer_state(folder: Path, name: str) -> Layout | None:
    """None where the trainer has also saved a plain model."""
    if awaits_conversion(folder):
        advice = zero_conversion_advice([folder])
        raise UserError(f"{name} has its weights only in DeepSpeed ZeRO's partitions. {advice}")
    if models_inside(folder) or (has_config(folder) and not lacks_own_weights(folder)):
        return None
    if lacks_own_weights(folder):
        files = fsdp_files(folder) or zero_converted_files(folder)
    else:
        files = weight_files(folder, pickled=not has_weights(folder))
    if not files[0].exists():
        raise UserError(f"{name} lacks {files[0].relative_to(folder)}, which is written last. Was its save cut short?")
    pickled = files[0].suffix == ".bin" and "_rank" not in files[0].name
    if _lora_meta(folder):
        return replace(_with_adapter(name, folder, folder, files), pickled=pickled)
    config = read_config(folder, name) if has_config(folder) else {}
    return Layout(name, folder, config, tuple(files), needs_conversion=True, pickled=pickled)


def _policy(folders: list[Path], name: str) -> Path:
    trained = [each for each in folders if not _NOT_THE_POLICY.fullmatch(each.name)]
    if len(trained) != 1:
        raise UserError(
            f"{name} holds {', '.join(each.name for each in folders)}, and nothing says which was trained. Name it "
            f"for each step: {argument('checkpoints', {10: folders[0], 20: 'NEXT'})}."
        )
    return trained[0]


def _plain(folder: Path, name: str) -> Layout:
    config = read_config(folder, name)
    if not has_weights(folder) and has_weights(folder, pickled=True):
        files = tuple(weight_files(folder, pickled=True))
        return Layout(name, folder, config, files, needs_conversion=True, pickled=True)
    if not is_adapter(folder) and _has_peft_names(folder):
        return _with_adapter(name, folder, folder.parent, weight_files(folder))
    is_wrapped = first_wrapped(tensor_shapes(folder)) is not None
    return Layout(name, folder, config, tuple(weight_files(folder)), needs_conversion=is_wrapped)


def _verl(folder: Path, name: str) -> Layout:
    exported = folder / "huggingface" if (folder / "huggingface").is_dir() else folder
    has_export = has_weights(exported)
    if has_export and not _has_peft_names(exported) and not _lora_meta(folder):
        return _plain(exported, name)
    sizes = {int(found[1]) for path in folder.iterdir() if (found := _SHARD.fullmatch(path.name))}
    if not sizes and has_export:
        return _with_adapter(name, exported, folder, weight_files(exported))
    if len(sizes) != 1:
        raise UserError(f"{name} has {'shards of several world sizes' if sizes else 'no weights and no FSDP shards'}.")
    size = sizes.pop()
    files = []
    for rank in range(size):
        files.append(shard := folder / f"model_world_size_{size}_rank_{rank}.pt")
        if not shard.exists():
            raise UserError(f"{name} lacks the shard {shard.name}. Did every node write to this folder?")
    if _lora_meta(folder):
        return _with_adapter(name, exported, folder, files)
    return Layout(name, exported, read_config(exported, name), tuple(files), needs_conversion=True)


def _with_adapter(name: str, folder: Path, saved_in: Path, files: list[Path]) -> Layout:
    """The adapter's tensors are among the model's. transformers would make a random model of them."""
    if not (path := _lora_meta(saved_in)):
        raise UserError(f"{name} has an adapter's tensors among its own, and no {_LORA_META} says their scale.")
    meta = checked_adapter_config(read_json(path), name)
    return Layout(name, folder, {key: meta[key] for key in ("r", "lora_alpha")}, tuple(files), needs_conversion=True)


def _lora_meta(folder: Path) -> Path | None:
    places = [folder, folder.parent] if folder.name == "actor" else [folder]
    return next((each / _LORA_META for each in places if (each / _LORA_META).exists()), None)


def _has_peft_names(folder: Path) -> bool:
    return any(".lora_" in key for key in tensor_shapes(folder))
