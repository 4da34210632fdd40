"""What a folder of weights holds, and a fingerprint of it."""

import hashlib
import math
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.data.json_file import read_json
from tf_train.digest import fingerprint
from tf_train.errors import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_HALF_DTYPES = {"BF16": "bfloat16", "F16": "float16"}
# A folder's config and tokenizer. No code and no pickles.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# These say who wrote the folder and where, not what it computes.
_PROVENANCE = {"_name_or_path", "transformers_version", "base_model_name_or_path", "revision", "peft_version"}
# Any other option of PEFT's, where it is set, may change what the adapter computes.
_PLAIN_OPTIONS = {
    *("r", "lora_alpha", "use_rslora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "bias"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "init_lora_weights"),
    "fan_in_fan_out",
}
# Embeddings, experts and their router are no linear layers.
_PLAIN_TENSOR = re.compile(r"base_model\.model\.(?!.*(embed|lm_head|wte|\.experts\.|\.gate\.)).+\.lora_[AB]\.weight")
# These took a part out of the base's weights, by chance or from data, and loading the adapter cannot do so again.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def has_config(folder: Path) -> bool:
    return is_adapter(folder) or (folder / "config.json").exists()


def weight_files(folder: Path, pickled: bool = False) -> list[Path]:
    """Where the weights are, or should be."""
    if is_adapter(folder):
        return [folder / ("adapter_model.bin" if pickled else ADAPTER_WEIGHTS)]
    whole = folder / ("pytorch_model.bin" if pickled else "model.safetensors")
    index = folder / f"{whole.name}.index.json"
    if index.exists() and not whole.exists():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))] or [whole]
    return [whole]


def has_weights(folder: Path, pickled: bool = False) -> bool:
    """Whether their first file is there. A missing later one is named when it is read."""
    return weight_files(folder, pickled)[0].exists()


def has_all_weights(folder: Path, pickled: bool = False) -> bool:
    return all(path.exists() for path in weight_files(folder, pickled))


def copy_small_files(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in SMALL_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, target / path.name)


def stamp(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files does. It leaves out the device, which differs between nodes."""
    stats = []
    for path in sorted(paths):
        with suppress(FileNotFoundError):
            stats.append((str(path), (stat := path.stat()).st_size, stat.st_mtime_ns))
    return fingerprint(stats)


def tensor_shapes(folder: Path, may_be_empty: bool = False) -> dict[str, list[int]]:
    shapes = {name: tensor.get_shape() for name, tensor in _headers(folder)}
    if not shapes and not may_be_empty:
        raise UserError(f"{folder}: its weights file holds no tensors.")
    return shapes


def stored_dtype(folder: Path) -> str:
    """That of most of its weights. Some trainers save float32 under a config that says bfloat16."""
    counts: Counter[str] = Counter()
    for _, tensor in _headers(folder):
        counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return _HALF_DTYPES.get(counts.most_common(1)[0][0], "float32")


def _headers(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each tensor, unread. Opening a file also shows whether it was cut short."""
    from safetensors import SafetensorError, safe_open

    for path in weight_files(folder):
        if not path.exists():
            hint = " Weights must be safetensors, and save_pretrained converts pickled ones."
            raise UserError(f"{folder} has no {path.name}.{hint if any(folder.glob('*.bin')) else ''}")
        try:
            with safe_open(path, "numpy") as file:
                yield from ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {first_line(error)}.") from None


def fingerprint_weights(folder: Path) -> str:
    """Validate the folder, and fingerprint its tensors and the config that gives them meaning."""
    config = read_config(folder, str(folder))
    tensor_shapes(folder)
    return fingerprint_of(config, [sha256(path) for path in weight_files(folder)])


def fingerprint_of(config: dict[str, Any], digests: Sequence[str]) -> str:
    return fingerprint({key: value for key, value in config.items() if key not in _PROVENANCE}, digests)


def read_config(folder: Path, name: str) -> dict[str, Any]:
    if not is_adapter(folder):
        return read_json(folder / "config.json")
    return checked_adapter_config(read_json(folder / ADAPTER_CONFIG), name)


def checked_adapter_config(config: dict[str, Any], name: str) -> dict[str, Any]:
    if config.get("peft_type", "LORA") != "LORA":
        raise UserError(f"{name}: only LoRA adapters are scored, and this is {config['peft_type']}. Merge it first.")
    if not config.get("lora_alpha"):
        raise UserError(f"{name}: the adapter's lora_alpha is 0, so it would score as the base model.")
    if not isinstance(config["lora_alpha"], int | float) or not isinstance(config.get("r"), int) or config["r"] < 1:
        raise UserError(f"{name}: the adapter's r and lora_alpha must be positive numbers.")
    if (init := str(config.get("init_lora_weights"))).lower().startswith(_UNREPEATABLE_INITS):
        convert = "Convert it to plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        other = "set init_lora_weights to true in its config, and model= to the changed base"
        way_out = f"Save the changed base, then {other}" if init == "loftq" else f"{convert}. Or {other}"
        raise UserError(
            f"{name}: init_lora_weights={init} changed the base's weights in a way that cannot be repeated, so its "
            f"scores would be wrong. {way_out}."
        )
    return config


def beyond_plain_lora(config: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """What makes an adapter with these tensors more than W + scale * BA on linear layers, if anything does."""
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return f"init_lora_weights={config['init_lora_weights']}"  # PiSSA and its kin also change the base
    options = [key for key, value in config.items() if value and key not in _PLAIN_OPTIONS]
    return next(iter(options + [name for name in names if not _PLAIN_TENSOR.fullmatch(name)]), None)


def sha256(path: Path) -> str:
    """Remembered beside the hub's cache for as long as the file is untouched, since it can be many gigabytes."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    stat = path.stat()
    key = fingerprint(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo = Path(HF_ASSETS_CACHE, "tf_train", "sha256", key)
    with suppress(OSError):
        return memo.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):  # a cluster's shared cache may be read-only
        atomic.write_text(memo, digest)
    return digest
