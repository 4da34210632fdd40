"""Tiny models for the tests on vLLM, whose attention heads have at least 32 dimensions."""

import json
import shutil

import torch
from tiny import change_tensors, make_model
from transformers import AutoConfig, AutoModelForImageTextToText

from tf_train.engines import vllm_options

_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_CHATGLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn": "self_attention",
    "q_proj": "query_key_value",
    "o_proj": "dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def make_gemma_4(folder, seed=0, experts=False):
    """With its vision tower."""
    text = {
        "head_dim": 32,
        "global_head_dim": 32,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
    }
    if experts:
        text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    make_model(folder, kind="gemma4_text", **_TOKENS | text)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 16}
    tower |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    text = AutoConfig.from_pretrained(folder).to_dict()
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=tower, initializer_range=0.2)
    torch.manual_seed(seed)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def make_glm(folder, seed=0):
    return make_model(folder, kind="glm", seed=seed, hidden_size=128, head_dim=32, tie_word_embeddings=False, **_TOKENS)


def as_chatglm(source, folder):
    """A GLM or its adapter in the form that its makers publish, which vLLM knows and transformers does not."""

    def renamed(name):
        for old, new in _CHATGLM_NAMES.items():
            name = name.replace(old, new)
        return name

    def convert(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            tensors[name] = torch.cat([tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        return {renamed(name): tensor for name, tensor in tensors.items()}

    change_tensors(shutil.copytree(source, folder), convert)
    if (path := folder / "adapter_config.json").exists():
        config = json.loads(path.read_text())
        config |= {"target_modules": list(map(renamed, config["target_modules"])), "base_model_name_or_path": None}
    else:
        glm = json.loads((path := folder / "config.json").read_text())
        config = {
            "model_type": "chatglm",
            "architectures": ["ChatGLMModel"],
            "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
            "num_layers": glm["num_hidden_layers"],
            "padded_vocab_size": glm["vocab_size"],
            "hidden_size": glm["hidden_size"],
            "ffn_hidden_size": glm["intermediate_size"],
            "kv_channels": glm["head_dim"],
            "num_attention_heads": glm["num_attention_heads"],
            "multi_query_attention": True,
            "multi_query_group_num": glm["num_key_value_heads"],
            "seq_length": glm["max_position_embeddings"],
            "layernorm_epsilon": glm["rms_norm_eps"],
            "add_qkv_bias": True,
            "original_rope": True,
            "tie_word_embeddings": False,
        }
    path.write_text(json.dumps(config))
    return folder


def adapt_chatglm_on_a_cpu():
    """On a GPU, vLLM adapts every layer unasked."""
    vllm_options._ADAPTED_ON_A_CPU = ["dense", "dense_h_to_4h", "dense_4h_to_h"]


def spoil_the_router_in_a_reload():
    """As in vllm#44371, where the new memory held ones."""
    from tf_train.engines.vllm_worker import WorkerExtension

    def reload(worker, folder):
        worker.reload_weights(weights_path=folder)
        for name, buffer in worker.get_model().named_buffers():
            if name.endswith("root_size"):
                buffer.data.fill_(1)

    WorkerExtension.reload_and_keep_constants = reload
