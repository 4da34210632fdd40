"""Whether a checkpoint's tensors fit its model. The libraries at most warn, and then score other weights."""

import json
import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tf_train.checkpoints.weights import ADAPTER_CONFIG, tensor_shapes, weight_files
from tf_train.data.json_file import read_json
from tf_train.errors import UserError, first_line

# Any other option of PEFT's, where it is set, may change what the adapter computes.
_PLAIN_OPTIONS = {
    *("r", "lora_alpha", "use_rslora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "bias"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "init_lora_weights"),
    "fan_in_fan_out",
}
_PLAIN_TENSOR = re.compile(r"base_model\.model\.((?!.*(?:embed|lm_head|wte)).+)\.lora_[AB]\.weight")
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "architectures"}


def architecture(folder: Path) -> dict[str, Any]:
    """Where this is equal for two folders, one's tensors can be copied over the other's."""
    read_json(folder / "config.json")  # names a folder that has gone
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    return {key: value for key, value in config.items() if key not in _INCIDENTAL and not key.endswith("_token_id")}


def check_complete(folder: Path, base: Path, name: str) -> dict[str, list[int]]:
    """Refuse full weights that lack a tensor, and return the shapes of all that are not tied to another."""
    model = _empty_model(folder)
    needed = dict(model.named_parameters())
    tied = model.state_dict().keys() - needed.keys() - dict(model.named_buffers()).keys()
    stored = {key: shape for key, shape in tensor_shapes(folder).items() if key not in tied}
    # Some architectures have other names on disk than in memory, and only the base shows those.
    on_disk = tensor_shapes(base).keys() - tied if weight_files(base)[0].exists() else set()
    for names in (needed.keys(), on_disk):
        if stored.keys() < names and (missing := sorted(key for key in names - stored.keys() if _is_learned(key))):
            raise UserError(f"{name}: {len(missing)} of the model's tensors are missing (first: {missing[0]}).")
    return {key: shape for key, shape in stored.items() if _is_learned(key)}


def _is_learned(key: str) -> bool:
    """Old checkpoints also store constants."""
    return not key.endswith((".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias"))


def check_adapter_fits(base: Path, folder: Path, name: str) -> None:
    config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": None, "init_lora_weights": False}
    try:
        needed, frozen = _tensors_needed(base, json.dumps(config, sort_keys=True))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{name}: the adapter does not fit its base model: {first_line(error).rstrip('.')}. "
            "Was it trained on another base? Set model=."
        ) from None
    stored = tensor_shapes(folder)
    odd = [
        key for key, shape in stored.items() if needed.get(key, frozen.get(key.replace(".base_layer.", "."))) != shape
    ]
    if odd := sorted(odd) or sorted(needed.keys() - stored.keys()):
        raise UserError(
            f"{name}: {len(odd)} of the adapter's tensors are missing or do not match the modules of its base model "
            f"(first: {odd[0]}). Was it trained on another base? Set model=."
        )


def beyond_plain_lora(folder: Path) -> str | None:
    """What makes this adapter more than W + scale * BA on linear layers, if anything does."""
    config = read_json(folder / ADAPTER_CONFIG)
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return f"init_lora_weights={config['init_lora_weights']}"  # PiSSA and its kin also change the base
    options = [key for key, value in config.items() if value and key not in _PLAIN_OPTIONS]
    return next(iter(options + [key for key in tensor_shapes(folder) if not _PLAIN_TENSOR.fullmatch(key)]), None)


@lru_cache(maxsize=8)
def _tensors_needed(base: Path, config: str) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """Those that PEFT would save, and the base's, which it may save too. A trajectory has one config."""
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = _empty_model(base)
        frozen = {f"base_model.model.{key}": list(tensor.shape) for key, tensor in model.state_dict().items()}
        adapted = get_peft_model(model, LoraConfig.from_peft_type(**json.loads(config)))
        tensors = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    return {key: list(tensor.shape) for key, tensor in tensors.items()}, frozen


def _empty_model(folder: Path) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
