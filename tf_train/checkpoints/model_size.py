"""How large a model is, for estimates of disk and memory: from its files, its config alone, or only its name."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train.checkpoints.weights import has_all_weights, tensor_shapes
from tf_train.data.json_file import read_json

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_LORA_SHARE_PER_RANK = 0.0004  # of all weights, in a 7B Llama or Qwen
_LARGE_VOCABULARY = 152_064  # Qwen's. Logits are the part that a guess must not understate


@dataclass(frozen=True)
class ModelSize:
    weights: int
    lora_weights_per_rank: int
    layers: int
    hidden: int
    intermediate: int  # the width of the feed-forward layers that one token passes through
    vocabulary: int
    key_width: int  # of one layer's keys, over all heads
    tied: bool = False  # the output layer is the embedding
    exact: bool = True

    @classmethod
    def of_folder(cls, folder: Path) -> "ModelSize":
        whole = read_json(folder / "config.json")
        config = whole | (whole.get("text_config") or {})
        shapes = tensor_shapes(folder) if has_all_weights(folder) else _built_shapes(folder)
        linear = (s for name, s in shapes.items() if len(s) == 2 and not re.search("embed|lm_head|wte|wpe", name))
        hidden = _first(config, "hidden_size", "n_embd", "d_model")
        heads = _first(config, "num_attention_heads", "n_head") or 1
        key_heads = _first(config, "num_key_value_heads") or heads
        experts = _first(config, "num_experts_per_tok") or 1
        return cls(
            weights=sum(map(math.prod, shapes.values())),
            lora_weights_per_rank=sum(map(sum, linear)),
            layers=_first(config, "num_hidden_layers", "n_layer", "num_layers") or 1,
            hidden=hidden,
            intermediate=experts * (_first(config, "moe_intermediate_size", "intermediate_size") or 4 * hidden),
            vocabulary=_first(config, "vocab_size"),
            key_width=key_heads * (_first(config, "head_dim") or hidden // heads),
            tied=not any(re.search("lm_head|embed_out", name) for name in shapes),
        )

    @classmethod
    def from_name(cls, model: str) -> "ModelSize | None":
        """A model of the usual proportions: a layer for each 128 of its width, and 13 squares of that in a layer."""
        if not (size := re.search(r"(?<![^\W_])(\d+(?:\.\d+)?)([bm])(?![^\W_])", Path(model).name.lower())):
            return None
        weights = round(float(size[1]) * {"m": 1e6, "b": 1e9}[size[2]])
        hidden = round((128 * weights / 13) ** (1 / 3))
        return cls(
            weights=weights,
            lora_weights_per_rank=round(weights * _LORA_SHARE_PER_RANK),
            layers=max(1, hidden // 128),
            hidden=hidden,
            intermediate=4 * hidden,
            vocabulary=_LARGE_VOCABULARY,
            key_width=min(hidden, 1024),
            exact=False,
        )

    def trained_weights(self, lora_rank: int) -> int:
        return self.lora_weights_per_rank * lora_rank if lora_rank else self.weights

    def cache_bytes(self, tokens: int, dtype: str) -> int:
        """Of the keys and values that generation keeps."""
        return 2 * self.layers * self.key_width * tokens * DTYPE_BYTES[dtype]


def count_experts(config: Mapping[str, Any]) -> int:
    """In each layer that has them, and 0 in a dense model."""
    return _first(config.get("text_config") or config, "num_experts", "num_local_experts", "n_routed_experts")


def _first(config: Mapping[str, Any], *names: str) -> int:
    return next((config[name] for name in names if type(config.get(name)) is int), 0)


def _built_shapes(folder: Path) -> dict[str, Sequence[int]]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    return {name: parameter.shape for name, parameter in model.named_parameters()}
