"""Checkpoints that differ from their base, or lie where no trainer that we know puts them."""

import json
import shutil
from functools import partial
from pathlib import Path

import planted
import pytest
import torch
from families import make_family
from peft import LoraConfig, get_peft_model
from tiny import TEMPLATE, change_tensors, load_plainly, make_adapter, make_model, sums, write_rows
from trainers import plain_scores, stored_scores
from transformers import AutoModelForCausalLM, AutoTokenizer

from tf_train import Run, load_outcomes
from tf_train.engines import registry
from tf_train.engines.vllm_limits import obstacles_after_training
from tf_train.runtime.machine import Machine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def expected(base, folders):
    return {step: pytest.approx(plain_scores(base, Path(f)), abs=1e-4) for step, f in ({0: base} | folders).items()}


def notes(out="out"):
    return " ".join(Run(out).notes)


def test_an_initialisation_that_cannot_be_repeated_is_refused_and_its_conversion_scored(evaluate, model):
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["q_proj"], init_lora_weights="pissa_niter_4")
    trained = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    trained.peft_config["default"].init_lora_weights = True
    trained.save_pretrained("initial")
    trained.peft_config["default"].init_lora_weights = "pissa_niter_4"
    with torch.no_grad():
        for parameter in (each for name, each in trained.named_parameters() if "lora_B" in name):
            parameter.mul_(2)
    trained.save_pretrained("theirs/checkpoint-1")
    trained.save_pretrained("theirs/checkpoint-2", path_initial_model_for_weight_conversion="initial")
    trained.merge_and_unload().save_pretrained("merged")
    exact = make_adapter(Path("theirs/checkpoint-3"), model, 3, init_lora_weights="pissa")
    said = evaluate("checkpoints=theirs", status=2)
    assert "checkpoint-1: init_lora_weights=pissa_niter_4" in said
    assert "path_initial_model_for_weight_conversion" in said
    assert stored_scores("out") == expected(model, {2: "merged", 3: exact})


def test_an_adapter_of_another_base_is_refused_until_model_insists(evaluate, model):
    merged = make_model(Path("sft", model.name).absolute(), seed=1)  # the same name, and other weights
    copy = shutil.copytree(model, Path("copy").absolute())
    bases = {1: model, 2: merged, 3: copy}
    folders = {step: make_adapter(Path(f"theirs/checkpoint-{step}"), base, step) for step, base in bases.items()}
    for keys in (["checkpoints=theirs"], []):
        assert f"checkpoint-2 names {merged} as its base" in evaluate(*keys, status=2)
        assert list(stored_scores("out")) == [0, 1, 3]
    evaluate(f"model={model}")
    assert stored_scores("out") == expected(model, folders)
    shutil.rmtree(folders[1])
    assert "already done" in evaluate()
    assert f"the checkpoint at step 2 names {merged} as its base" in notes()

    evaluate("checkpoints=theirs/checkpoint-2", "out=own")
    assert stored_scores("own") == expected(merged, {2: folders[2]})
    assert "as its base" not in notes("own")


@pytest.mark.parametrize("added", [[], ["<|turn|>"]], ids=str)
def test_the_checkpoints_template_serves_a_base_that_has_none(evaluate, added):
    base, template = make_model(Path("base"), template=None), TEMPLATE.replace("<s>", "<s>" + "".join(added))
    tokenizer, trained = AutoTokenizer.from_pretrained(base), load_plainly(base, make_model(Path("m"), seed=1))
    tokenizer.add_special_tokens({"extra_special_tokens": added})
    tokenizer.chat_template = template
    trained.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, trained):
        part.save_pretrained("theirs/checkpoint-1")
    write_rows(Path("sums.jsonl"), sums([(1, 2)]))
    keys = ["tasks=[pick.jsonl,sums.jsonl]", "eval.max_tokens=1"]
    evaluate("checkpoints=theirs", "model=base", *keys)

    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "1+2="}], add_generation_prompt=True, tokenize=False
    )
    answers = load_outcomes("out").query("task == 'sums'").set_index("step")
    for step, folder in {0: base, 1: Path("theirs/checkpoint-1")}.items():
        question = text.replace("1+2=", answers.question[step])
        tokens = AutoTokenizer.from_pretrained(folder).encode(question, add_special_tokens=False)
        best = load_plainly(base, folder)(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max().item()
        assert answers.mean_log_prob[step] == pytest.approx(best, abs=1e-4)
    assert "has no chat template, so step 0 is scored with that of its checkpoints" in notes()

    shutil.rmtree("theirs/checkpoint-1")
    make_model(Path("theirs/checkpoint-2"), template=None, vocab_size=len(tokenizer))
    evaluate(*keys)
    assert evaluate.steps == [2, 2]
    evaluate("model=base", "out=alone")
    assert load_outcomes("alone").protocol[0] in set(load_outcomes("out").protocol), "choices need no template"


def test_a_merged_copy_and_adapters_with_names(evaluate, model):
    folders = {10: make_adapter(Path("theirs/checkpoint-10"), model, 10)}
    make_model(Path("theirs/checkpoint-10-merged"), seed=1)
    folders[20] = make_adapter(Path("theirs/checkpoint-20/policy"), model, 20)
    for name in ("20/reference", "30/a", "30/b"):
        shutil.copytree(folders[10], f"theirs/checkpoint-{name}")
    assert "checkpoint-30 holds a, b, and nothing says which" in evaluate("checkpoints=theirs", status=2)
    assert stored_scores("out") == expected(model, folders)
    assert "checkpoint-10-merged is left out" in notes()
    evaluate("checkpoints=theirs/checkpoint-20", "out=one")
    assert stored_scores("one") == expected(model, {20: folders[20]})


def test_epochs_from_0_and_folders_that_say_no_step(evaluate, model):
    folders = {number + 1: make_adapter(Path(f"all/theirs/epoch_{number}"), model, number) for number in range(2)}
    assert "epoch_0 is step 1" in evaluate("checkpoints=all/theirs")
    assert stored_scores("out") == expected(model, folders)
    assert "There are some in all/theirs" in evaluate("checkpoints=all", "out=b", status=2)
    shutil.copytree(folders[1], "named/warm")
    assert "It has the models named/warm" in evaluate("checkpoints=named", "out=b", status=2)


def test_weights_saved_from_inside_torch_compile_or_ddp(evaluate, model):
    plain = {1: make_model(Path("full"), seed=1), 2: Path("full"), 3: make_adapter(Path("lora"), model, 3), 4: "lora"}
    renames = {
        1: lambda name: f"_orig_mod.{name}",
        2: lambda name: f"module._orig_mod.{name}",
        3: lambda name: f"module.{name}",
        4: lambda name: name.replace(".model.layers", "._orig_mod.model.layers"),
    }
    for step, rename in renames.items():
        folder = shutil.copytree(plain[step], Path(f"theirs/checkpoint-{step}"))
        change_tensors(folder, lambda tensors, rename=rename: {rename(name): each for name, each in tensors.items()})
    evaluate("checkpoints=theirs", f"model={model}")
    assert stored_scores("out") == expected(model, plain)
    assert "it has _orig_mod.model." in evaluate("model=theirs/checkpoint-1", "out=b", status=2)


def test_full_weights_of_the_text_model_over_a_wrapper(evaluate):
    base = make_family(Path("base"), "qwen3_5")
    AutoModelForCausalLM.from_pretrained(make_family(Path("other"), "qwen3_5", seed=1)).save_pretrained("theirs/1")
    evaluate("checkpoints=theirs", "model=base")
    assert stored_scores("out") == expected(base, {1: "other"})


def test_transformers_is_chosen_where_vllm_would_refuse_and_a_run_keeps_its_engine(
    evaluate, model, monkeypatch, computed
):
    # The node's work is done here by transformers under either name, with no GPU.
    monkeypatch.setattr(Machine, "here", lambda: Machine(gpus=1, cores=2, planned_gpu_bytes=80 << 30))
    monkeypatch.setitem(registry.ENGINES, "vllm", registry.ENGINES["transformers"])
    computed.in_worker = partial(planted.register_engine, "vllm")
    monkeypatch.setattr("tf_train.engines.resources.WorkerResources.gpus", 0)

    def engines(out):
        return {json.loads(path.read_text())["engine"] for path in Path(out, "protocols").iterdir()}

    make_adapter(Path("theirs/checkpoint-1"), model, 1)
    evaluate("checkpoints=theirs")
    make_adapter(Path("theirs/checkpoint-2"), model, 2, use_dora=True)
    evaluate()
    assert (engines("out"), evaluate.steps) == ({"vllm"}, [2])
    assert "(use_dora)" in evaluate("checkpoints=theirs", "eval.steps=[1]", "out=new")
    evaluate("checkpoints=theirs", "eval.steps=[1]", "eval.engine=vllm", "out=named")
    assert (engines("new"), engines("named")) == ({"transformers"}, {"vllm"})


def test_what_vllm_will_lack_is_known_before_training(model, tmp_path):
    experts = make_family(tmp_path, "qwen3_moe")
    found = [bool(list(obstacles_after_training(base, rank))) for base in (model, experts) for rank in (0, 8)]
    assert found == [False, False, False, True]
