"""Stored results that an earlier release may have computed wrongly. A sweep scores them again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_train.data.json_file import read_json_if_present
from tf_train.run_folder.folder import RunFolder

# Those that the transformers engine decoded with its own attention. Unlike today's list, this one never grows.
_ROUNDED_KINDS = (
    *("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
# transformers 5.10 computes another function for these. vLLM has its own code, but reads their configs through it.
_MISCOMPUTED_KINDS = (
    "bamba",
    "gemma2",
    "glm_moe_dsa",
    "granitemoehybrid",
    "mamba2",
    "nemotron_h",
    "olmo3",
    "vaultgemma",
    "zamba2",
)
_MISREAD_KINDS = ("gemma4", "gemma4_text", "granitemoehybrid", "olmo3")

# In a prompt, these show a template whose marks for thoughts were dropped from responses. It never grows either.
_SIGNS_OF_LOST_MARKS = ("<|start|>assistant", "<|turn>model", "<|message_model|>", "[MODEL_SETTINGS]", "[THINK]")


def lost_its_marks(prompt: str | None) -> bool:
    return any(sign in (prompt or "") for sign in _SIGNS_OF_LOST_MARKS)


def model_kind(folder: Path) -> str:
    return read_json_if_present(folder / "config.json").get("model_type", "")


def mended_identity(fingerprint: str, folder: Path) -> str:
    """A judge's or a reward model's fingerprint, which changes for a kind whose stored answers may be wrong."""
    return f"{fingerprint}-mended" if model_kind(folder) in (*_MISCOMPUTED_KINDS, *_MISREAD_KINDS) else fingerprint


def model_type_of_run(run: RunFolder) -> str:
    """Empty where its base model is not on this machine."""
    if not (base := run.state.base):
        return model_kind(run.tokenizer)
    if not base.revision:
        return model_kind(Path(base.name))
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(base.name.partition("@")[0], "config.json", revision=base.revision)
    return model_kind(Path(config).parent) if isinstance(config, str) else ""


def known_fault(record: Mapping[str, Any], kind: str) -> str | None:
    """Why results under this protocol may be wrong for this `model_type`, as a clause."""
    engine = record.get("engine")
    if record.get("decoding") and "marks" not in record and lost_its_marks(record.get("chat_template")):
        return "an earlier tf-train dropped the marks that part this model's thoughts from its answers"
    if record.get("mended") or not engine:
        return None
    if (
        engine == "transformers"
        and record.get("dtype") != "float32"
        and record.get("decoding")
        and kind in _ROUNDED_KINDS
    ):
        return "an earlier tf-train rounded attention scores to 16 bits while it generated"
    if engine == "vllm" and kind in ("gemma4", "gemma4_text"):
        return "an earlier tf-train let vLLM corrupt this model when it swapped weights"
    if kind in _MISREAD_KINDS or (engine == "transformers" and kind in _MISCOMPUTED_KINDS):
        return f"an earlier tf-train could take a model of type {kind} for another"
    return None
