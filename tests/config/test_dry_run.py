"""The plan that `dry_run=true` prints, and the estimates in it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from commands import CHECKOUT, tf_train
from tiny import make_model, sums, write_rows
from transformers import AutoConfig, AutoModelForCausalLM

from tf_train.checkpoints.model_size import ModelSize
from tf_train.config.compose import shipped_studies
from tf_train.config.keys import GENERATING

# From the model's config.json. Its card gives 7.61B weights.
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """`plan(*keys)` gives the printed plan on one line, and its warnings about GPU memory. It must write nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def plan(*keys, command="run"):
        before = sorted(tmp_path.rglob("*"))
        capsys.readouterr()
        tf_train(command, *keys, "dry_run=true", "out=out")
        plan.printed, plan.said = capsys.readouterr()
        assert sorted(tmp_path.rglob("*")) == before
        return " ".join(plan.printed.split()), [line for line in plan.said.splitlines() if "on each GPU" in line]

    return plan


@pytest.fixture
def qwen(tmp_path):
    """Only its config, as after a download that leaves the weights out."""
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained(tmp_path / "qwen")
    return f"model={tmp_path / 'qwen'}"


def test_the_plan_comes_first_and_verls_config_only_when_asked_for(plan):
    text, _ = plan("study=temporal_forgetting", "train.device=cuda")
    assert "4,000 rows, 8.19 epochs. 8 checkpoints: 32, 64, 96, 128, 160, 192, 224, 256" in text
    assert f"Trains on 8 GPUs, with {256 * 128 * 8:,} rollouts" in text
    assert "Scores on 8 GPUs with vllm in bfloat16" in text
    assert "Judge: Qwen/Qwen2.5-32B-Instruct, on 8 GPUs, 2 for each copy" in text
    assert f"Generations in all: {9 * 64 * (30 + 30 + 40 + 674 + 500):,}" in text
    assert f"{8 * 7e9 * 2 / 2**30:.1f} GiB of checkpoints" in text
    assert "name: vllm" not in text
    with_config, _ = plan("study=temporal_forgetting", "train.device=cuda", "plan.verl_config=true")
    assert with_config.index("Generations in all") < with_config.index("name: vllm")
    assert "${" not in with_config


@pytest.mark.parametrize("study", [each for each in shipped_studies() if not each.startswith(GENERATING)])
def test_every_preset_fits_one_screen_and_eight_gpus_of_80_gb(plan, study):
    takes_data = study in ("finetune", "remedies", "sft", "grpo")
    own = ["model=Qwen/Qwen2.5-7B", "train.data=gsm8k", "tasks=[gsm8k]"] * takes_data
    text, warnings = plan(f"study={study}", "plan.gpus=8", *own)
    needs = re.findall(r"([\d.]+) GiB of ([\d.]+) GiB", text)
    assert len(needs) >= (1 if study.endswith("released") else 2)
    assert all(float(needed) <= float(available) <= 80 for needed, available in needs)
    assert warnings == []
    assert len(plan.printed.splitlines()) <= 24


def test_the_published_study_fits_by_its_models_real_shape(plan, qwen):
    text, warnings = plan("study=temporal_forgetting", qwen, "plan.gpus=8")
    assert "(7.62B weights)" in text
    assert warnings == []


@pytest.mark.parametrize(("method", "gpus", "gb"), [("sft", 1, 80), ("sft", 2, 40), ("grpo", 2, 80), ("grpo", 8, 24)])
def test_what_does_not_fit_is_warned_of_with_a_key_that_mends_it(plan, qwen, method, gpus, gb):
    keys = [f"study={method}", qwen, "train.data=gsm8k", f"plan.gpus={gpus}", f"plan.gpu_gb={gb}"]
    _, warnings = plan(*keys, command="train")
    assert warnings
    for _ in range(3):  # training and rollouts each have their own
        keys += re.findall(r"train\.\S+=[\w.]*\w", warnings[0].partition(", or ")[0]) if warnings else []
        _, warnings = plan(*keys, command="train")
    assert warnings == []


def test_lora_on_7b_fits_one_gpu_of_24_gb(plan, qwen):
    keys = ["study=sft", qwen, "train.data=gsm8k", "train.lora_rank=32", "plan.gpus=1", "plan.gpu_gb=23.6"]
    text, warnings = plan(*keys, command="train")
    assert warnings == []
    assert float(re.findall(r"training ([\d.]+) GiB", text)[0]) * 2**30 > 2 * 7.62e9
    assert ", constant, no warm-up, weight decay 0.01, gradient norm clipped to 1" in text


def test_sixteen_bytes_a_trained_weight_are_the_floor(plan, qwen):
    """Weights, gradients and Adam's two moments in float32, as in the ZeRO paper (arXiv:1910.02054)."""
    text, _ = plan("study=sft", qwen, "train.data=gsm8k", "plan.gpus=1", command="train")
    assert 16 < float(re.findall(r"training ([\d.]+) GiB", text)[0]) * 2**30 / 7.62e9 < 24


def test_a_large_reward_model_gets_the_gpus_that_it_needs(plan):
    keys = ["study=temporal_forgetting_released", "reward.model=Qwen/Qwen2.5-Math-PRM-72B", "plan.gpus=8"]
    text, warnings = plan(*keys)
    assert "Reward: Qwen/Qwen2.5-Math-PRM-72B, on 8 GPUs, 4 for each copy" in text
    assert warnings == []
    assert "Try reward.gpus=4" in plan(*keys, "reward.gpus=1")[1][0]


def test_the_first_row_is_shown_as_the_model_sees_it(plan, model, tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yo"), ("user", "1+1?"), ("assistant", "2")]
    write_rows(tmp_path / "chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}] * 5)
    text, _ = plan("study=sft", f"model={model}", "train.data=chat.jsonl", "train.batch_size=2", command="train")
    assert "5 rows, 40 epochs" in text
    assert (
        r"<s><system>Be brief.<end>\n<user>Hi<end>\n<assistant>«Yo<end>»\n<user>1+1?<end>\n<assistant>«2<end>»" in text
    )
    write_rows(tmp_path / "sums.jsonl", sums([(1, 2)]))
    text, _ = plan("study=grpo", f"model={model}", "train.data=sums.jsonl", command="train")
    assert r"<s><user>1+2=<end>\n<assistant>«the rollout, rewarded for the answer 3»" in text


def test_a_long_row_is_clipped_and_bad_rows_are_refused(plan, model, tmp_path, refused):
    write_rows(tmp_path / "long.jsonl", [{"prompt": "word " * 150, "response": "a\x1b[2J" + " b" * 100}])
    text, _ = plan("study=sft", f"model={model}", "train.data=long.jsonl", command="train")
    assert re.search(r"<user>word .* \[\.\.\.\] .*<assistant>«a.* b<end>»", text)
    assert len(text) < 1200
    write_rows(tmp_path / "odd.jsonl", [{"foo": "a"}])
    assert "It has: foo" in refused("train", "study=sft", f"model={model}", "train.data=odd.jsonl", "dry_run=true")


def test_a_plan_for_more_gpus_than_are_here_is_still_printed(plan):
    text, _ = plan("study=temporal_forgetting_released", "eval.gpus_per_worker=2", "eval.workers=4")
    assert "Step 256: UWNSL/Qwen2.5-7B-deepscaler_4k_step_256" in text
    assert "add plan.gpus=8" in plan.said


@pytest.mark.parametrize("tied", [True, False])
def test_a_models_size_is_the_same_from_its_weights_and_from_its_config(tmp_path, tied):
    folder = make_model(tmp_path, tie_word_embeddings=tied)
    size = ModelSize.of_folder(folder)
    assert (size.weights, size.tied) == (AutoModelForCausalLM.from_pretrained(folder).num_parameters(), tied)
    assert (size.key_width, size.vocabulary) == (16, json.loads((folder / "config.json").read_text())["vocab_size"])
    (folder / "model.safetensors").unlink()
    assert ModelSize.of_folder(folder) == size


def test_the_example_study_plans(model, monkeypatch, capsys):
    monkeypatch.chdir(CHECKOUT)
    tf_train("run", "study=examples/math_then_recovery.yaml", f"model={model}", "dry_run=true")
    assert "Generations in all: 144" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("small_remedies_gsm8k", "holdout: 32 problems"),
        ("small_remedies_tickets", "holdout: 60 problems"),
    ],
)
def test_the_real_studies_plan(name, expected, model, real_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("wikitext.txt").write_text("One text.\n\nAnother text.\n")
    subprocess.run([sys.executable, CHECKOUT / "examples/make_tickets.py", "tickets.jsonl"], check=True)
    tf_train("run", f"study={CHECKOUT}/examples/{name}.yaml", f"model={model}", f"data_dir={real_data}", "dry_run=true")
    assert expected in capsys.readouterr().out


def test_it_refuses_what_the_real_command_would(refused):
    keys = ["run", "study=temporal_forgetting", "plan.gpus=8", "dry_run=true"]
    assert "is for a CPU" in refused(*keys, "train.rollout=transformers")
    split = "train.verl.grpo.actor_rollout_ref.rollout.tensor_model_parallel_size=3"
    assert "must divide the 8 GPUs that train" in refused(*keys, split)


def test_the_tensor_parallelism_that_it_advises_is_enough(plan):
    _, warnings = plan("study=temporal_forgetting_lora", "model=Qwen/Qwen2.5-72B", "plan.gpus=8", command="train")
    (advised,) = re.findall(r"train\S+tensor_model_parallel_size=\d", " ".join(warnings))
    _, warnings = plan(
        "study=temporal_forgetting_lora", "model=Qwen/Qwen2.5-72B", "plan.gpus=8", advised, command="train"
    )
    assert not any("within its share" in warning for warning in warnings)
