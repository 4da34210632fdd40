"""Rewards against a direct computation in torch, one response at a time."""

import json

import pandas as pd
import pytest
import torch
from commands import tf_train
from safetensors.torch import save_file
from stored_outcomes import store_responses
from tiny import make_model
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tf_train import load_outcomes

STEPS = [["Add.", "So \\boxed{4}"], ["One\ntwo", "Three", "It is \\boxed{5}."]]
RESPONSES = ["\n\n".join(STEPS[0]), "\n \n\n".join(STEPS[1]), "It is 4.", "x" * 2000 + "\\boxed{4}"]


@pytest.fixture
def prm(tmp_path):
    """With the tensor names, the config and the unused code of Qwen2.5-Math-PRM."""
    folder = make_model(tmp_path / "prm", kind="qwen2", vocab_size=128)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<extra_0>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    body = AutoModel.from_pretrained(folder)
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    tensors = torch.nn.ModuleDict({"model": body, "score": head}).state_dict()
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen2ForProcessRewardModel"]}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")

    @torch.no_grad()
    def directly(steps):
        system = "Please reason step by step, and put your final answer within \\boxed{}."
        turns = {"system": system, "user": "What is 2+2?", "assistant": "<extra_0>".join(steps) + "<extra_0>"}
        text = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns.items()], tokenize=False)
        tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        chances = head(body(tokens).last_hidden_state).softmax(-1)
        return chances[tokens == tokenizer.convert_tokens_to_ids("<extra_0>")][:, 1].tolist()

    return folder, directly


def test_a_prm_scores_each_step(tmp_path, prm, computed, capsys):
    run, (folder, directly) = store_responses(tmp_path / "run", RESPONSES), prm
    tf_train("grade", f"out={run.path}", f"reward.model={folder}")
    outcomes, expected = load_outcomes(run.path), [directly(steps) for steps in STEPS]
    for stored, steps in zip(outcomes.step_rewards, expected, strict=False):
        assert list(stored) == pytest.approx(steps, abs=1e-5)
    means = [sum(steps) / len(steps) for steps in expected]
    assert outcomes.reward.tolist() == pytest.approx([*means, 0, float("nan")], abs=1e-5, nan_ok=True)
    assert "1 responses are past the reward model's 1,024 tokens" in capsys.readouterr().err

    computed.clear()
    tf_train("grade", f"out={run.path}", "reward.aggregate=last")
    assert load_outcomes(run.path).reward.tolist()[:3] == pytest.approx([expected[0][-1], expected[1][-1], 0], abs=1e-5)
    assert computed == []
    assert len(pd.read_parquet(run.superseded)) == 3


@pytest.mark.parametrize(("kind", "labels", "padding"), [("llama", 1, None), ("llama", 1, 0), ("bert", 2, 0)])
def test_a_sequence_classifier(tmp_path, computed, kind, labels, padding):
    folder = make_model(tmp_path / "scorer", **({"template": None} if kind == "bert" else {}))
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(kind, **sizes, intermediate_size=64, num_labels=labels, pad_token_id=padding)
    config.initializer_range, tokenizer = 0.2, AutoTokenizer.from_pretrained(folder)
    (model := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(folder)
    run = store_responses(tmp_path / "run", RESPONSES[:3])
    tf_train("grade", f"out={run.path}", f"reward.model={folder}")

    def directly(response):
        if kind == "bert":
            return model(**tokenizer("What is 2+2?", response, return_tensors="pt")).logits.softmax(-1)[0, 1].item()
        turns = [{"role": "user", "content": "What is 2+2?"}, {"role": "assistant", "content": response}]
        return model(tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]).logits.item()

    assert load_outcomes(run.path).reward.tolist() == pytest.approx(list(map(directly, RESPONSES[:3])), abs=1e-5)


def test_the_responses_own_log_probability_and_a_model_that_is_no_reward_model(tmp_path, model, capsys):
    store_responses(tmp_path, RESPONSES)
    tf_train("grade", f"out={tmp_path}", "reward.model=log_prob")
    assert load_outcomes(tmp_path).reward.tolist() == [-1, -2, -3, -4]
    tf_train("grade", f"out={tmp_path}", f"reward.model={model}", status=2)
    assert "is a LlamaForCausalLM, and no sequence classifier" in capsys.readouterr().err.splitlines()[-1]
    assert load_outcomes(tmp_path).reward.tolist() == [-1, -2, -3, -4]
