"""Run a model on one row of tokens from many sequences, with no padding. The caller says who attends to whom."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface

# From a layer's number, its queries, keys and values as (heads, tokens, size), and the scale of their scores, to
# (tokens, heads, size). Scores must never be rounded to 16 bits: with Qwen 2's key biases they are in the thousands.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]

# In these, tokens meet only in plain softmax attention. The tests compare each with its own forward pass.
PACKABLE = (
    *("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_NAME = "tf_train_packed"


def can_pack(model: Any, longest: int) -> bool:
    config = model.config
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in PACKABLE
        and longest <= (getattr(config, "sliding_window", None) or longest)
        and rope not in ("dynamic", "longrope")  # they depend on the longest sequence in the batch
    )


@torch.inference_mode()
def run_packed(
    model: Any, tokens: Sequence[int], positions: Sequence[int], wanted: Sequence[int], attend: Attend
) -> torch.Tensor:
    """The logits after each of the `wanted` tokens."""
    own, model.config._attn_implementation = model.config._attn_implementation, _NAME
    try:
        return (
            model(
                input_ids=torch.tensor([tokens], device=model.device),
                position_ids=torch.tensor([positions], device=model.device),
                logits_to_keep=torch.tensor(wanted),
                use_cache=False,
                attend=attend,
            )
            .logits[0]
            .to(model.device)
        )
    finally:
        model.config._attn_implementation = own


def _attention(
    module: Any, query: Any, key: Any, value: Any, _mask: None, *, scaling: float, attend: Attend, **_: Any
) -> tuple[torch.Tensor, None]:
    return attend(module.layer_idx, query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register(_NAME, _attention)
