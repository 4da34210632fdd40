"""Stored results that an earlier release may have computed wrongly. A sweep scores them again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_train.checkpoints.misread import MISREAD_KINDS
from tf_train.data.json_file import read_json_if_present

# Those that the transformers engine decoded with its own attention. Unlike today's list, this one never grows.
_ROUNDED_KINDS = (
    *("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_SPOILED_BY_RELOADS = ("gemma4", "gemma4_text")


def model_kind(folder: Path) -> str:
    return read_json_if_present(folder / "config.json").get("model_type", "")


def known_fault(record: Mapping[str, Any], kind: str) -> str | None:
    """Why results under this protocol may be wrong for this `model_type`, as a clause."""
    engine = record.get("engine")
    if record.get("mended") or not engine:
        return None
    if (
        engine == "transformers"
        and record.get("dtype") != "float32"
        and record.get("decoding")
        and kind in _ROUNDED_KINDS
    ):
        return "an earlier tf-train rounded attention scores to 16 bits while it generated"
    if kind in MISREAD_KINDS:
        return f"an earlier tf-train could take a model of type {kind} for another"
    if engine == "vllm" and kind in _SPOILED_BY_RELOADS:
        return "an earlier tf-train let vLLM corrupt this model when it swapped weights"
    return None
