"""`checkpoints=` on folders. Expected scores come from transformers and PEFT, used plainly."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from commands import tf_train
from safetensors.torch import load_file
from tiny import change_tensors, load_plainly, make_adapter, make_model, make_run, sums, write_rows
from trainers import plain_scores, stored_scores, write_shards

from tf_train import load_outcomes
from tf_train.evaluation.workers import checkpoint_cache
from tf_train.runtime.helper_process import HelperProcess


def assert_scores(model, folders, tolerance=1e-4):
    expected = {step: pytest.approx(plain_scores(model, Path(f)), abs=tolerance) for step, f in folders.items()}
    assert stored_scores("out") == expected


def adapters(model, *steps, name="theirs/checkpoint-{}"):
    return {step: make_adapter(Path(name.format(step)), model, step) for step in steps}


def test_adapters_name_their_base_and_are_scored_coarse_to_fine(evaluate, model):
    folders = adapters(model, 5, 40, 300, 1000, 2000, 3000)
    make_adapter(Path("theirs/tmp-checkpoint-4000"), model, 0)
    make_adapter(Path("theirs/final"), model, 0)
    said = evaluate("checkpoints=theirs")
    assert "theirs/final is left out" in said
    assert evaluate.steps == [0, 3000, 300, 5, 1000, 40, 2000]
    assert pd.read_csv("out/report/accuracy.csv").step.tolist() == [0, 5, 40, 300, 1000, 2000, 3000]
    assert_scores(model, {0: model} | folders)


def test_a_later_command_adds_only_what_is_new_and_keeps_what_was_deleted(evaluate, model, monkeypatch):
    folders = adapters(model, 10, 20, 30, 40, 45)
    assert "there is no step 15" in evaluate("checkpoints=theirs", "eval.steps=[15]", status=2)
    evaluate("checkpoints=theirs", "eval.steps=[10]")
    assert evaluate.steps == [0, 10]
    evaluate("eval.every=20")
    assert sorted(evaluate.steps) == [20, 40, 45]
    shutil.rmtree(folders[10])
    evaluate()
    assert (evaluate.steps, list(stored_scores("out"))) == ([30], [0, 10, 20, 30, 40, 45])
    monkeypatch.setattr(hashlib, "file_digest", None)  # nothing is hashed twice
    assert "already done" in evaluate()


def test_full_checkpoints_need_no_base_and_outlive_the_first(evaluate, model):
    folders = {step: make_model(Path(f"theirs/checkpoint-{step}"), seed=step) for step in (1, 2)}
    evaluate("checkpoints=theirs")
    assert_scores(model, folders)
    assert pd.read_csv("out/report/forgetting.csv").lost.isna().all()
    shutil.rmtree(folders[1])
    make_model(Path("theirs/checkpoint-3"), seed=3)
    evaluate()
    assert evaluate.steps == [3]
    evaluate(f"model={model}")
    assert evaluate.steps == [0]


def test_lists_take_steps_from_names_from_their_order_or_from_the_user(evaluate, model):
    a, b, c = (make_adapter(Path(name), model, len(name)) for name in ("a", "bb", "m_4k_step_32"))
    assert "its name gives no step" in evaluate("checkpoints=[a,m_4k_step_32]", status=2)
    assert "are both step 32" in evaluate("checkpoints=[m_4k_step_32,./x/checkpoint-32]", status=2)
    assert "no such folder" in evaluate("checkpoints=nowhere", status=2)
    assert not Path("out").exists()
    evaluate("checkpoints=[bb,a]")
    assert_scores(model, {0: model, 1: b, 2: a})
    evaluate("checkpoints={2:a,7:m_4k_step_32}")
    assert_scores(model, {0: model, 1: b, 2: a, 7: c})


def test_another_run_lends_its_checkpoints_phases_and_outcomes(evaluate, model, refused):
    make_run("first", model, steps=(2, 4))
    evaluate("out=first", "eval.steps=2")
    evaluate("checkpoints=first")
    assert evaluate.steps == [4]
    assert load_outcomes("out").phase.tolist() == ["base", "sft", "sft"]
    adapters(model, 3, 5)
    assert "outcomes of other checkpoints" in evaluate("checkpoints=theirs", status=2)
    assert "has checkpoints of its own" in evaluate("out=first", "checkpoints=theirs", status=2)
    training = ["train", "study=sft", f"model={model}", f"train.data={write_rows(Path('t.jsonl'), sums([(1, 1)]))}"]
    assert "holds a sweep of" in refused(*training, "out=out")


def change_config(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def cut_short(folder):
    (path,) = folder.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-10])


BAD = {
    "lora_alpha is 0": lambda f, base: change_config(make_adapter(f, base, 0) / "adapter_config.json", lora_alpha=0),
    "holds no tensors": lambda f, base: change_tensors(make_adapter(f, base, 0), lambda _: {}),
    "is damaged": lambda f, base: cut_short(make_adapter(f, base, 0)),
    "do not match": lambda f, base: change_tensors(make_adapter(f, base, 0), lambda t: {f"x.{k}": t[k] for k in t}),
    "not a number": lambda f, _: change_tensors(make_model(f), lambda t: {k: v * torch.nan for k, v in t.items()}),
    "is another model": lambda f, _: make_model(f, hidden_size=16),
    "has another tokenizer": lambda f, _: make_model(f, alphabet="ba"),
    "has no config.json": lambda f, _: f.mkdir(),
}


def test_each_bad_checkpoint_is_named_and_the_rest_finish(evaluate, model, capsys):
    good = adapters(model, 1, 50)
    for step, make in enumerate(BAD.values(), 10):
        make(Path(f"theirs/checkpoint-{step}"), model)
    lines = evaluate("checkpoints=theirs", status=2).splitlines()
    for step, cause in enumerate(BAD, 10):
        assert [line for line in lines if f"checkpoint-{step}" in line and cause in line], (cause, lines)
    assert any(line.startswith(f"error: {len(BAD)} checkpoints are not scored") for line in lines)
    assert_scores(model, {0: model} | good)
    assert pd.read_csv("out/report/accuracy.csv").step.tolist() == [0, 1, 50]
    tf_train("status", "out=out")
    assert "step 10 failed" in capsys.readouterr().out


def test_verls_shards_full_hybrid_lora_and_lora_only(evaluate, model):
    full = {step: make_model(Path(f"plain/{step}"), seed=step) for step in (1, 2, 5)}
    lora = adapters(model, 3, 4, 6, name="plain/{}")

    def shards(step, where="actor", **options):
        weights = load_plainly(model, (full | lora)[step])
        return write_shards(Path(f"theirs/global_step_{step}", where), weights, model, **options)

    shards(1), shards(2, where=".", mesh=[[0, 1], [2, 3]]), shards(3), shards(4, lora_only=True)
    shutil.copytree(full[5], "theirs/global_step_5/actor/huggingface")
    exported = shards(6, mesh=[0]) / "huggingface"  # VERL's own export of LoRA, with PEFT's names
    (exported.parent / "model_world_size_1_rank_0.pt").rename(exported / "model.safetensors")
    shutil.copy(lora[6] / "adapter_model.safetensors", exported / "model.safetensors")
    change_tensors(exported, lambda _: {k: v.clone() for k, v in load_plainly(model, lora[6]).state_dict().items()})
    evaluate("checkpoints=theirs", f"model={model}")
    assert_scores(model, {0: model} | full | lora)
    assert not Path("out/.scratch").exists()
    said = evaluate("checkpoints=theirs/global_step_3/actor", f"model={full[1]}", "out=other", status=2)
    assert "trained over other weights" in said


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_shards_are_data_and_a_missing_one_is_named(evaluate, model, monkeypatch):
    monkeypatch.setattr(checkpoint_cache, "HelperProcess", HelperProcess)
    hostile, partial, _ = (
        write_shards(Path(f"theirs/global_step_{n}"), load_plainly(model, model), model) for n in (1, 2, 3)
    )
    torch.save({"x": Hostile()}, hostile / "model_world_size_3_rank_1.pt")
    (partial / "model_world_size_3_rank_2.pt").unlink()
    said = evaluate("checkpoints=theirs", status=2)
    assert "global_step_1/model_world_size_3_rank_1.pt cannot be read" in said
    assert "global_step_2 lacks the shard" in said
    assert not Path("ran").exists()
    assert_scores(model, {3: model})


def test_pickled_weights_are_read_only_when_asked(evaluate, model):
    for folder, name in [
        (make_model(Path("theirs/1"), seed=1), "pytorch_model"),
        (adapters(model, 2, name="theirs/2")[2], "adapter_model"),
    ]:
        shutil.copytree(folder, f"plain/{folder.name}")
        (path,) = folder.glob("*.safetensors")
        torch.save(load_file(path), folder / f"{name}.bin")
        path.unlink()
    assert evaluate("checkpoints=theirs", f"model={model}", status=2).count("eval.allow_pickle=true") >= 2
    evaluate("eval.allow_pickle=true")
    assert_scores(model, {0: model, 1: "plain/1", 2: "plain/2"})


def test_a_mergers_folder_has_its_adapter_applied(evaluate, model):
    shutil.copytree(model, "theirs/step_3")
    adapter = make_adapter(Path("theirs/step_3/lora_adapter"), model, 3)
    change_config(adapter / "adapter_config.json", base_model_name_or_path=None)
    evaluate("checkpoints=theirs")
    assert_scores(model, {0: model, 3: adapter})
    other = make_model(Path("other"), seed=1)
    assert "trained over other weights" in evaluate("checkpoints=theirs", f"model={other}", "out=b", status=2)


@pytest.mark.trainer
def test_the_output_of_verls_own_merger(evaluate, model):
    (adapter,) = adapters(model, 3).values()
    shards = write_shards(Path("global_step_3"), load_plainly(model, adapter), model, mesh=[0, 1])
    merge = ["merge", "--backend", "fsdp", "--local_dir", shards, "--target_dir", "merged/step_3"]
    subprocess.run([sys.executable, "-m", "verl.model_merger", *merge], check=True)
    evaluate("checkpoints=merged", f"model={model}")
    assert_scores(model, {0: model, 3: "merged/step_3/lora_adapter"})
    assert stored_scores("out")[3] == pytest.approx(plain_scores(model, adapter), abs=0.1), "it rounds to bfloat16"


def test_a_training_that_was_started_over_does_not_end_in_the_old_one(evaluate, model):
    adapters(model, 10, 20, 30)
    evaluate("checkpoints=theirs")
    shutil.rmtree("theirs")
    folders = {step: make_adapter(Path(f"theirs/checkpoint-{step}"), model, step + 1) for step in (10, 20)}
    assert "step 30 is gone, and training was started over" in evaluate()
    evaluate()
    assert_scores(model, {0: model} | folders)


def test_what_trainers_leave_beside_their_checkpoints_is_no_checkpoint(evaluate, model):
    folders = adapters(model, 10, 20)
    for step, folder in folders.items():
        write_rows(folder / "trainer_state.json", [{"global_step": step}])
        write_rows(folder / f"global_step{step}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", [])
    write_rows(Path("theirs/global_step_5/data.pt"), [])
    Path("theirs/best").symlink_to("checkpoint-20")
    for number, entries in enumerate(["theirs", "[theirs/checkpoint-10,theirs/checkpoint-20]"]):
        evaluate(f"checkpoints={entries}", f"out=out{number}", "eval.cache_gb=0")
        assert evaluate.steps == [0, 20, 10]
