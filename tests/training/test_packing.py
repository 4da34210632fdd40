"""Packed rows and the log-probabilities made from them, against plain transformers on one row at a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from families import FAMILIES
from hypothesis import given
from hypothesis import strategies as st
from tiny import add_outliers, make_model
from transformers import AutoConfig, AutoModelForCausalLM

from tf_train.training.packing import PACKABLE, distinct_prefixes, group_by_length, group_by_start, split_into
from tf_train.training.trainers import losses, packed_attention
from tf_train.training.trainers.packed_attention import use_packed_attention

LENGTHS = [3, 17, 1, 6]
SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOW = {"sliding_window": 5}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
QWEN = {"kind": "qwen2", "head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
SETTINGS = {
    **dict.fromkeys(["mistral", "mixtral", "phi3", "starcoder2"], WINDOW),
    **dict.fromkeys(["cohere2", "exaone4", "gemma2", "gemma3_text", "ministral", "olmo3"], ALTERNATING),
    **dict.fromkeys(["qwen2", "qwen3", "smollm3"], ALTERNATING | {"use_sliding_window": True}),
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS | WINDOW | {"use_sliding_window": True},
    "olmoe": EXPERTS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8},
}


def gradients(model, loss):
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters())), strict=True))


def packed_logits(model, rows):
    use_packed_attention(model)
    lengths = [len(row) for row in rows]
    positions = torch.cat([torch.arange(length, device=model.device) for length in lengths])
    shared = [torch.tensor(each, device=model.device) for each in distinct_prefixes([row.tolist() for row in rows])]
    inputs = {"position_ids": positions[None, shared[0]], "row_lengths": lengths, "logits_to_keep": shared[1]}
    return model(torch.cat(rows)[None, shared[0]], **inputs, shared_tokens=shared, use_cache=False).logits[0]


@pytest.mark.parametrize("kind", PACKABLE)
def test_packed_rows_give_the_logits_and_gradients_of_rows_run_alone(kind):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | SETTINGS.get(kind, {}))).eval()
    rows, weights = [torch.randint(3, 50, (length,)) for length in LENGTHS], torch.randn(sum(LENGTHS), 50)
    rows[3][:4], rows[2][:1] = rows[1][:4], rows[1][:1]
    alone = torch.cat([model(row[None], use_cache=False).logits[0] for row in rows])
    expected = gradients(model, (alone * weights).mean())

    packed = packed_logits(model, rows)
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(model, (packed * weights).mean()), expected, atol=1e-5, rtol=1e-3)


def errors_in_bfloat16(folder, device):
    """From float32, of the log-probabilities, entropies and gradients: those of plain SDPA, and of our fast paths."""
    torch.manual_seed(0)
    rows = [torch.randint(7, 100, (length,)).to(device) for length in (3, 90, 1, 40)]
    rows[3][:25] = rows[1][:25]
    labels = torch.cat(rows).roll(-1)

    def run(dtype, is_fast):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").to(device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):  # as VERL does
            logits = packed_logits(model, rows) if is_fast else torch.cat([model(row[None]).logits[0] for row in rows])
        if is_fast:
            chosen, entropy = losses.token_log_probs(
                logits, labels, torch.full_like(labels, 0.7, dtype=torch.float32), True
            )
        else:
            following = torch.distributions.Categorical(logits=logits.float() / 0.7)
            chosen, entropy = following.log_prob(labels), following.entropy()
        slopes = gradients(model, (chosen + entropy).mean()).values()
        return chosen.detach(), entropy.detach(), torch.cat([each.float().flatten() for each in slopes])

    exact = run("float32", False)
    return (
        torch.stack([(found - wanted).norm() for found, wanted in zip(run("bfloat16", is_fast), exact, strict=True)])
        for is_fast in (False, True)
    )


@pytest.mark.parametrize(
    "settings",
    [{}, ALTERNATING | {"use_sliding_window": True}, {"num_key_value_heads": 4}],
    ids=["grouped", "window", "ungrouped"],
)
def test_in_bfloat16_and_with_outliers_the_fast_paths_are_as_exact_as_plain_sdpa(tmp_path, device, settings):
    plain, fast = errors_in_bfloat16(add_outliers(make_model(tmp_path, **settings | QWEN)), device)
    assert (fast <= 2 * plain).all(), (fast, plain)


def test_the_outliers_show_attention_that_rounds_its_scores(tmp_path, device, monkeypatch):
    def rounding(query, key, value, scale, *_):
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        scores = (query @ key.mT).float() * scale
        return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1) @ value

    monkeypatch.setattr(packed_attention, "_attend", rounding)
    plain, fast = errors_in_bfloat16(add_outliers(make_model(tmp_path, **QWEN)), device)
    assert (fast > 2 * plain).all(), (fast, plain)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_log_probabilities_and_entropy_equal_torchs_own(monkeypatch, device, with_entropy, dtype, tolerance):
    monkeypatch.setitem(losses.LOGIT_CHUNK_VALUES, device, 3 * 11)
    torch.manual_seed(0)
    # A real model's logits lie around 20, where bfloat16 has steps of 1/8.
    logits, labels = (
        (20 + 3 * torch.randn(8, 11)).to(device, dtype).requires_grad_(),
        torch.randint(11, (8,)).to(device),
    )
    temperatures, weights = (torch.rand(8) + 0.5).to(device), torch.randn(2, 8).to(device)
    reference = torch.distributions.Categorical(logits=logits.double() / temperatures[:, None])
    expected = torch.stack([reference.log_prob(labels), reference.entropy() * with_entropy])
    ours = torch.stack(losses.token_log_probs(logits.clone(), labels, temperatures, with_entropy))
    torch.testing.assert_close(ours, expected.float(), atol=1e-5, rtol=1e-5)
    own, wanted = (torch.autograd.grad((each * weights).sum(), logits)[0] for each in (ours, expected))
    torch.testing.assert_close(own, wanted, atol=tolerance, rtol=0)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(100, 400), st.integers(1, 40))
def test_padded_groups_keep_every_row_and_the_budget(lengths, budget, at_least):
    rows = [[0] * length for length in lengths]
    groups = split_into(group_by_length(rows, budget), at_least)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert len(groups) == max(min(at_least, len(lengths)), len(group_by_length(rows, budget)))
    for sizes in ([lengths[row] for row in group] for group in groups):
        assert max(sizes) * len(sizes) <= budget
        assert max(sizes) <= 2 * min(sizes)


ROWS_THAT_OFTEN_AGREE = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12)


@given(ROWS_THAT_OFTEN_AGREE)
def test_each_distinct_prefix_is_computed_once_and_stands_for_its_copies(rows):
    prefixes = [tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)]
    computed, stand_ins = distinct_prefixes(rows)
    assert sorted(prefixes[place] for place in computed) == sorted(set(prefixes))
    assert [prefixes[computed[number]] for number in stand_ins] == prefixes


@given(ROWS_THAT_OFTEN_AGREE, st.integers(6, 20))
def test_packed_groups_keep_every_row_and_the_budget_with_like_rows_together(rows, budget):
    groups = group_by_start(rows, budget)
    assert [rows[row] for group in groups for row in group] == sorted(rows)
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    assert max(sum(len(rows[row]) for row in group) for group in groups) <= budget


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """On two processes whose rows differ in length, with gradient checkpointing as on GPUs."""
    script, folder = Path(__file__).with_name("compare_engine.py"), tmp_path_factory.mktemp("compared")
    processes = [subprocess.Popen([sys.executable, script, folder, str(rank)]) for rank in range(2)]
    assert [process.wait(600) for process in processes] == [0, 0]
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.trainer
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_its_checkpoint_loads_as_what_was_trained(compared, family, method):
    found = compared["families"][f"{family} {method}"]
    assert found["losses"] == pytest.approx(found["plain"], abs=1e-4)
    assert found["losses"][1] < found["losses"][0] - 0.01


@pytest.mark.trainer
def test_verls_engine_gives_the_loss_and_gradients_of_rows_run_alone(compared):
    cases, lora = compared["cases"], compared["lora"]
    assert {case["kind"]: case["packed"] for case in cases} == {"llama": True, "lfm2": False, "gpt_oss": False}
    assert (lora["frozen"], lora["adapter_is_exact"]) == (["torch.bfloat16"], True)
    assert "model.rotary_emb.inv_freq" in lora["exact_buffers"]
    for case in cases:
        assert case["loss"] == pytest.approx(case["loss_alone"], abs=1e-5), case
        assert case["gradient_error"] < 1e-4 * case["largest_gradient"], case
        assert case["computed"] == case["distinct"] < case["tokens"] or not case["packed"], case
        # Of a packed row, only the learned tokens get logits. A padded one would have as many as the longest.
        assert case["logits"] == case["learned"] if case["packed"] else case["logits"] <= 2 * case["tokens"], case
