"""Each shortcut of the transformers engine in 16 bits, on weights with the outliers of real models.

The truth is plain transformers in float32. The yardstick is how far plain transformers in 16 bits strays from that.
"""

import numpy as np
import planted
import pytest
import torch
from asking import ask, ask_all
from peft import PeftModel
from tiny import add_outliers, load_as_saved, make_adapter, make_model

from tf_train.engines.hf import pages
from tf_train.engines.hf.packing import PACKABLE
from tf_train.engines.interface import EngineSpec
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


def start(base, dtype, device):
    return EngineSpec("transformers", base, dtype, int(device == "cuda")).start()


@pytest.mark.parametrize(("kind", "dtype"), [*((kind, "bfloat16") for kind in PACKABLE), ("qwen2", "float16")])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_base_and_its_adapter_in_one_batch_are_as_exact_as_plain_transformers(
    tmp_path, monkeypatch, device, kind, dtype
):
    monkeypatch.setitem(pages.PAGE_TOKENS, device, 5)
    base = outlying(tmp_path / "base", kind)
    targets = "all-linear" if kind in ("gpt2", "gpt_neox") else ["o_proj"]
    folders = [base, make_adapter(tmp_path / "adapter", base, 1, target_modules=targets)]
    engine = start(base, dtype, device)
    for folder, responses in zip(
        folders, ask_all(engine, *((each, PROMPTS, DECODING) for each in folders)), strict=True
    ):
        errors = errors_over_plain(engine, base, folder, responses, dtype, device)
        assert max(errors.values()) < 2, errors


def test_so_are_full_weights_that_were_swapped_in(tmp_path, device):
    base, other = outlying(tmp_path / "base"), outlying(tmp_path / "other", seed=1)
    engine = start(base, "bfloat16", device)
    for folder in (base, other):
        errors = errors_over_plain(engine, base, folder, ask(engine, folder, PROMPTS, DECODING), "bfloat16", device)
        assert max(errors.values()) < 2, errors


def test_these_weights_do_show_rounded_attention_scores(tmp_path, monkeypatch, device):
    planted.round_attention_scores(monkeypatch)
    base = outlying(tmp_path)
    engine = start(base, "bfloat16", device)
    assert (
        errors_over_plain(engine, base, base, ask(engine, base, PROMPTS, DECODING), "bfloat16", device)["decoding"] > 8
    )
