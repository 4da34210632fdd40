"""Which kinds of model two versions of transformers compute differently. Run it before allowing a newer one.

python benchmarks/library_versions.py save FOLDER [KIND ...]      under one version: a tiny model of each kind
python benchmarks/library_versions.py compare FOLDER [KIND ...]   under the other: those whose logits differ
"""

import sys
from dataclasses import fields
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tf_train.checkpoints.transformers_faults import check_readable
from tf_train.engines.hf.loading import load_model
from tf_train.errors import UserError, first_line

KEYS_BY_SIZE = {
    0: "pad_token_id num_kv_shared_layers",
    1: "bos_token_id topk_group first_k_dense_replace attn_layer_offset",
    2: "eos_token_id n_layer n_layers num_experts_per_tok moe_k n_group n_groups mamba_n_groups linear_num_key_heads",
    4: "num_attention_heads n_head n_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads",
    6: "num_hidden_layers",
    8: "sliding_window chunk_size attention_chunk_size mamba_chunk_size mamba_n_heads mamba_num_heads num_heads "
    "mamba_d_state state_size ssm_state_size rotary_dim linear_key_head_dim linear_value_head_dim",
    16: "head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim mamba_d_head mamba_head_dim",
    64: "hidden_size n_embd d_model intermediate_size ffn_dim moe_intermediate_size shared_expert_intermediate_size",
    128: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
SIZES = {key: size for size, keys in KEYS_BY_SIZE.items() for key in keys.split()} | {"initializer_range": 0.2}
TOKENS = torch.arange(3, 123, 3)[None]
MOST_WEIGHTS = 20_000_000


def save(kind, folder):
    known = {field.name for field in fields(CONFIG_MAPPING[kind])}
    config = CONFIG_MAPPING[kind](**{key: size for key, size in SIZES.items() if key in known})
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            return "not compared: it stays large"
    model = AutoModelForCausalLM.from_config(config).eval()
    logits = model(TOKENS, use_cache=False).logits
    model.save_pretrained(folder)
    return torch.save(logits, folder / "logits.pt")


def compare(kind, folder):
    if not folder.exists():
        return None
    check_readable(folder, "it")
    expected, logits = torch.load(folder / "logits.pt"), load_model(folder, "float32")(TOKENS, use_cache=False).logits
    distance = (logits - expected).abs().max() / expected.std()
    return None if distance < 2e-4 else f"DIFFERS by {distance:.2g} standard deviations"


@torch.no_grad()
def main(action, folder, *kinds):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            result = {"save": save, "compare": compare}[action](kind, Path(folder, kind))
        except Exception as error:  # these sizes do not suit every kind
            result = f"{'refused' if isinstance(error, UserError) else 'not compared'}: {first_line(error)}"
        if result:
            print(f"{kind}: {result}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
