"""Weights with the outliers of real models, and an engine's errors on them as a multiple of plain transformers' own."""

import numpy as np
import torch
from asking import ask
from peft import PeftModel
from tiny import add_outliers, load_as_saved, make_model

from tf_train.prompting.requests import Continuation, Decoding, Passage, Prompt

SHAPE = {"hidden_size": 128, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXTRAS = {
    "gemma": {"head_dim": 32},
    "gpt_neox": {"num_key_value_heads": 4},
    "llama": {"attention_bias": True},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 2},  # all are used: rounding would pick others, in either computation
}
PROMPTS = [Prompt([1, *range(40, 45 + n % 3 * 20)], seed=n) for n in range(6)]
DECODING = Decoding(16, temperature=1.0)


def outlying(folder, kind="qwen2", seed=0):
    return add_outliers(make_model(folder, kind=kind, seed=seed, **SHAPE, **EXTRAS.get(kind, {})))


@torch.no_grad()
def plain_log_probs(base, folder, responses, dtype, device):
    is_adapter = (folder / "adapter_config.json").exists()
    model = load_as_saved(base if is_adapter else folder, dtype=dtype)
    model = (PeftModel.from_pretrained(model, folder) if is_adapter else model).to(device).eval()
    rows = []
    for prompt, response in zip(PROMPTS, responses, strict=True):
        tokens = torch.tensor(prompt.tokens + response.tokens, device=device)
        log_probs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1).gather(1, tokens[1:, None])
        rows.append(log_probs[-DECODING.max_tokens :, 0].tolist())
    return np.array(rows)


def errors_over_plain(engine, base, folder, responses, dtype, device):
    """For each path, its mean error as a multiple of the yardstick."""
    exact = plain_log_probs(base, folder, responses, "float32", "cpu")
    yardstick = abs(plain_log_probs(base, folder, responses, dtype, device) - exact).mean()
    rows = [prompt.tokens + response.tokens for prompt, response in zip(PROMPTS, responses, strict=True)]
    each_token = [(row[:end], [row[end]]) for row in rows for end in range(len(row) - DECODING.max_tokens, len(row))]
    ours = {
        "decoding": [each.log_probs for each in responses],
        "choices": ask(engine, folder, [Continuation(*each) for each in each_token]),
        "texts": [each.log_prob for each in ask(engine, folder, [Passage(*each) for each in each_token])],
    }
    return {path: abs(np.ravel(values) - exact.ravel()).mean() / yardstick for path, values in ours.items()}
