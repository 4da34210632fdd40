"""A tiny model of each family that people fine-tune."""

from importlib import metadata

import torch
from tiny import make_model
from transformers import AutoConfig, AutoModelForImageTextToText

OLD_PEFT = metadata.version("peft").startswith("0.19.")
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TEXT_MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "qwen3_5_text": _QWEN_3_5,
    "gemma3_text": _GEMMA,
    "mistral": {},
    "phi3": {},
    "olmo2": {},
    "qwen3_moe": _EXPERTS,
    "mixtral": {"num_local_experts": 4},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_WRAPPERS = {
    "qwen3_5": {
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    },
    "gemma3": {
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
}
WRAPPERS, FAMILIES = list(_WRAPPERS), [*_WRAPPERS, *_TEXT_MODELS]


def make_family(folder, family, seed=0, **config):
    """A wrapper holds a vision tower beside its text model."""
    kind = f"{family}_text" if family in _WRAPPERS else family
    make_model(folder, kind=kind, seed=seed, **_TOKENS | _TEXT_MODELS[kind] | config)
    if family in _WRAPPERS:
        text = AutoConfig.from_pretrained(folder).to_dict()
        tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
        whole = AutoConfig.for_model(family, text_config=text, initializer_range=0.2, **tied | _WRAPPERS[family])
        torch.manual_seed(seed)
        AutoModelForImageTextToText.from_config(whole).save_pretrained(folder)
    return folder


def lora_targets(family):
    """PEFT 0.19 cannot spell out "all-linear" for a mixture of experts."""
    return ["q_proj"] if OLD_PEFT and family in ("qwen3_moe", "mixtral") else "all-linear"
