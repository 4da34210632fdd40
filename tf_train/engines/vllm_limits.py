"""What transformers can serve and vLLM cannot, known before either is imported. Each is a clause for a message."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tf_train.checkpoints.layouts import Layout
from tf_train.checkpoints.model_size import count_experts
from tf_train.checkpoints.tensor_names import has_vision_variant, is_tower, text_prefix
from tf_train.checkpoints.tokenizer_files import adds_tokens
from tf_train.checkpoints.weights import PROCESSOR_FILES, beyond_plain_lora
from tf_train.data.json_file import read_json

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_NO_ADAPTERS = ("bloom", "falcon", "gpt2", "gpt_neox", "gptj", "mamba", "mpt", "stablelm", "starcoder2")
_ONLY_IN_A_WRAPPER = ("qwen3_5_text", "qwen3_5_moe_text")
_ATTENTION = re.compile(r"(.*\.)?(q|k|v|o|qkv)_proj")


def vllm_adapts(base: Path) -> bool:
    return read_json(base / "config.json").get("model_type") not in _NO_ADAPTERS


def adapter_obstacle(base: Path, config: Mapping[str, Any], names: Iterable[str]) -> str | None:
    model, names = read_json(base / "config.json"), list(names)
    if not vllm_adapts(base):
        return "vLLM applies no adapters to this architecture"
    if feature := beyond_plain_lora(config, names) or (config["r"] > RANKS[-1] and "its rank"):
        return f"vLLM cannot apply all of this adapter ({feature})"
    if names and has_vision_variant(model):
        served = "model.language_model." if model.get("text_config") else "model."
        if odd := next(filter(is_tower, names), None) or (text_prefix(names) != served and names[0]):
            return f"vLLM would ignore some of this adapter's tensors (first: {odd})"
    return None


def obstacles_to_scoring(base: Path, layouts: Iterable[Layout]) -> Iterator[str]:
    """`base` has the config of step 0, or else of the first checkpoint."""
    model = read_json(base / "config.json")
    if obstacle := _model_obstacle(base):
        yield f"{base}: {obstacle}"
    for layout in layouts:
        if obstacle := _adapter_layout_obstacle(layout, base) if layout.rank else _full_obstacle(layout, model):
            yield f"{layout.name}: {obstacle}"


def obstacles_after_training(base: Path, lora_rank: int) -> Iterator[str]:
    yield from obstacles_to_scoring(base, ())
    if lora_rank and (obstacle := adapter_obstacle(base, {"r": lora_rank}, ())):
        yield f"{base}: {obstacle}"
    if lora_rank and count_experts(read_json(base / "config.json")):
        yield f"{base}: LoRA trains its experts, and vLLM cannot apply such an adapter"


def _model_obstacle(folder: Path) -> str | None:
    model = read_json(folder / "config.json")
    if model.get("model_type") in _ONLY_IN_A_WRAPPER:
        return "vLLM serves this model only inside its vision wrapper"
    if model.get("vision_config") and not any((folder / name).exists() for name in PROCESSOR_FILES):
        return f"vLLM needs a vision model's {PROCESSOR_FILES[0]}"
    return None


def _full_obstacle(layout: Layout, model: Mapping[str, Any]) -> str | None:
    if layout.config and layout.config.get("model_type") != model.get("model_type"):
        return "it and its base are not both saved with, or both without, their vision wrapper"
    if count_experts(model):
        names = layout.tensor_names()
        # Shards hold what transformers has in memory.
        fused = layout.needs_conversion if names is None else any(n.endswith(".experts.gate_up_proj") for n in names)
        if fused and not model.get("text_config"):
            return "vLLM does not load experts that are saved as one tensor"
    return _model_obstacle(layout.folder) if layout.config else None


def _adapter_layout_obstacle(layout: Layout, base: Path) -> str | None:
    if (names := layout.tensor_names()) is not None:
        return adapter_obstacle(base, layout.config, names)
    # Its tensors are yet to be downloaded or merged, so the config must rule out all that vLLM lacks.
    model, targets = read_json(base / "config.json"), layout.config.get("target_modules")
    listed = targets if isinstance(targets, list) else []
    only_attention = bool(listed) and all(map(_ATTENTION.fullmatch, listed))
    if has_vision_variant(model) or (count_experts(model) and not only_attention):
        return "vLLM applies only some adapters to this architecture"
    if any(re.search("embed|lm_head", name) for name in listed) or adds_tokens(layout.tokenizer, base):
        return "vLLM cannot apply an adapter's embeddings"
    return adapter_obstacle(base, layout.config, ())
