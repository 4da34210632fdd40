"""The exported model against PEFT's and transformers' own reading of the checkpoint."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import snapshot, tf_train
from families import FAMILIES, lora_targets, make_family
from peft import PeftModel
from released import copy_released
from tiny import TEMPLATE, change_tensors, load_as_saved, load_plainly, make_adapter, make_model, make_run
from trainers import write_shards, write_task
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tf_train.exporting import merging
from tf_train.run_folder.folder import RunFolder

EXPORT = Path("out/export")
EOS, END = 2, 3


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(7, 47)[None]).logits.float()


def assert_exports(expected, folder=EXPORT):
    torch.testing.assert_close(logits(load_plainly(None, folder)), logits(expected), atol=5e-5, rtol=0)


def sweep_of(checkpoints, base=None):
    RunFolder("out").save_settings({"checkpoints": str(Path(checkpoints).absolute()), "model": base and str(base)})


def in_bfloat16(source, target):
    shutil.copytree(source, target)
    load_as_saved(source, dtype=torch.bfloat16).save_pretrained(target)
    return Path(target).absolute()


def test_an_adapter_becomes_a_plain_model_that_stops_at_the_end_of_a_turn(export, model):
    make_run("out", model, steps=[2])
    before = snapshot(model) | snapshot(Path("out"))
    assert str(EXPORT.absolute()) in export("export.step=2").splitlines()
    assert_exports(load_plainly(model, Path("out/checkpoints/step_2")))
    assert not list(EXPORT.glob("adapter*"))
    assert AutoTokenizer.from_pretrained(EXPORT).chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(model).eos_token_id == EOS
    assert GenerationConfig.from_pretrained(EXPORT).eos_token_id == [EOS, END]
    assert before.items() <= (snapshot(model) | snapshot(Path("out"))).items()
    assert not [path.name for path in EXPORT.iterdir() if str(model.parent).encode() in path.read_bytes()]


def test_a_small_adapter_on_bfloat16_weights_is_never_rounded_away(export, model):
    base = in_bfloat16(model, "base")
    adapter = make_adapter(Path("theirs/checkpoint-1"), base, seed=1, size=1e-4)
    sweep_of("theirs", base)
    plain = logits(load_as_saved(base, dtype=torch.float32))
    tuned = logits(PeftModel.from_pretrained(load_as_saved(base, dtype=torch.float32), adapter))
    naive = logits(PeftModel.from_pretrained(load_as_saved(base), adapter).merge_and_unload().float())
    assert (naive - tuned).norm() > 0.5 * (plain - tuned).norm(), "the usual merge loses most of this adapter"

    assert "would round the fine-tune away" in export("export.step=1", "export.dtype=bfloat16", status=2)
    assert not EXPORT.exists()
    assert "--dtype float32" in export("export.step=1")
    exported = AutoModelForCausalLM.from_pretrained(EXPORT)
    assert (logits(exported) - tuned).norm() < 0.01 * (plain - tuned).norm()


def test_bfloat16_stays_where_nothing_is_lost_and_is_measured_where_it_is_asked_for(export, model):
    full = in_bfloat16(make_model(Path("tuned"), seed=1), "theirs/checkpoint-1")
    make_adapter(Path("theirs/checkpoint-2"), model, seed=2, size=0.01)
    sweep_of("theirs", model)
    export("export.step=1")
    torch.testing.assert_close(load_as_saved(EXPORT).state_dict(), load_as_saved(full).state_dict(), atol=0, rtol=0)
    said = export("export.step=2", "export.dtype=bfloat16")
    assert load_as_saved(EXPORT).dtype == torch.bfloat16
    assert "The cause is rounding to bfloat16" in said.split("warning: ")[-1]
    assert "The cause is rounding to bfloat16" in (EXPORT / "README.md").read_text()


@pytest.mark.parametrize("is_adapter", [True, False])
def test_an_export_that_is_really_the_base_model_fails_its_check(export, model, monkeypatch, is_adapter):
    folder = Path("theirs/checkpoint-1")
    if is_adapter:
        make_adapter(folder, model, seed=1, size=1e-4)
    else:
        change_tensors(shutil.copytree(model, folder), lambda old: {key: old[key] * 1.0005 for key in old})
    sweep_of("theirs", model)
    monkeypatch.setattr(merging, "save", lambda _, to, *__, **___: load_as_saved(model).save_pretrained(to))
    assert "off by 100.0% of the fine-tune's own effect" in export("export.step=1", status=1)
    assert [path.name for path in Path("out").iterdir() if "export" in path.name] == []


def test_weights_that_are_not_numbers_are_refused(export, model):
    make_run("out", model, steps=[2])
    change_tensors(Path("out/checkpoints/step_2"), lambda old: {key: old[key] * torch.nan for key in old})
    assert "not numbers" in export("export.step=2", status=2)


@pytest.mark.parametrize("kind", ["full", "adapter"])
def test_verls_shards(export, model, kind):
    source = make_adapter(Path("a"), model, 1) if kind == "adapter" else make_model(Path("a"), seed=1)
    write_shards(Path("theirs/global_step_5/actor"), load_plainly(model, source), model)
    sweep_of("theirs", model)
    export("export.step=5")
    assert_exports(load_plainly(model, source))


def test_a_checkpoints_own_template_and_stop_tokens_are_kept(export):
    base = make_model(Path("base").absolute(), template=None)
    folder = make_adapter(Path("theirs/checkpoint-1"), base, seed=1)
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="<user>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sweep_of("theirs", base)
    export("export.step=1")
    assert AutoTokenizer.from_pretrained(EXPORT).chat_template == TEMPLATE
    assert set(GenerationConfig.from_pretrained(EXPORT).eos_token_id) == {EOS, END, tokenizer.eos_token_id}
    export("export.step=0")
    assert AutoTokenizer.from_pretrained(EXPORT).chat_template is None
    assert_exports(load_as_saved(base))


def test_full_checkpoints_need_no_base_and_must_be_those_that_were_scored(export, computed):
    folder = make_model(Path("theirs/checkpoint-1"), seed=1)
    make_model(Path("theirs/checkpoint-2"), seed=2)
    tf_train("eval", "out=out", "checkpoints=theirs", f"tasks=[{write_task(Path())}]")
    export("export.step=1")
    assert_exports(load_as_saved(folder))
    assert "**Inconclusive.** A check needs both the base model" in (EXPORT / "README.md").read_text()
    assert "there is no step 0" in export("export.step=0", status=2)
    make_model(folder, seed=3)
    assert "has changed since it was scored" in export("export.step=1", status=2)
    shutil.rmtree(folder)
    assert "step 1 is gone. Set export.step= to one of those that are there: 2." in export("export.step=1", status=2)


@pytest.mark.parametrize(("version", "step"), [(1, 2), (2, 5)])
def test_runs_of_earlier_releases_and_a_blend(export, tmp_path, version, step):
    copy_released(version, tmp_path)
    export("out=run", f"export.step={step}", "export.to=final")
    assert_exports(load_plainly(tmp_path / "model", tmp_path / f"run/checkpoints/step_{step}"), Path("final"))
    card = Path("final/README.md").read_text()
    assert "SFT on `sums.jsonl`" in card
    assert ("a blend of 50% of step 4 and 50% of the base model" in card) == (version == 2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"use_dora": True}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {"init_lora_weights": "pissa"}),
        *((family, options) for family in FAMILIES for options in ({}, None)),
    ],
)
def test_each_family_and_kind_of_adapter(export, family, options):
    base, folder = make_family(Path("base").absolute(), family), Path("theirs/checkpoint-1")
    if options is None:
        make_family(folder, family, seed=1)
    else:
        make_adapter(folder, base, seed=1, **{"target_modules": lora_targets(family)} | options)
    sweep_of("theirs", base)
    export("export.step=1")
    assert_exports(load_plainly(base, folder))
    assert not [path.name for path in EXPORT.iterdir() if str(Path.cwd()).encode() in path.read_bytes()]


@pytest.mark.vllm
@pytest.mark.extended
def test_vllm_loads_the_folder_and_stops_where_transformers_does(export, vllm_on_cpu):
    base = make_model(Path("base").absolute(), alphabet="abc+=", head_dim=32, tie_word_embeddings=False)
    make_run("out", base, steps=[2])
    export("export.step=2")
    chats = [[{"role": "user", "content": first + second}] for first in "abc+=" for second in "abc+="]
    tuned, tokenizer = load_plainly(base, Path("out/checkpoints/step_2")), AutoTokenizer.from_pretrained(base)
    expected = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = tuned.generate(**prompt, do_sample=False, max_new_tokens=12, eos_token_id=[EOS, END])
        expected.append(tokens[0, prompt["input_ids"].shape[1] :].tolist())
    assert any(tokens[-1] == END and len(tokens) < 12 for tokens in expected), "some answer must end its turn"

    script = """if __name__ == "__main__":
        import json, sys, vllm
        options = {"max_model_len": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 24, "enforce_eager": True}
        engine = vllm.LLM("out/export", dtype="float32", **options)
        answers = engine.chat(json.loads(sys.argv[1]), vllm.SamplingParams(temperature=0, max_tokens=12))
        json.dump([list(each.outputs[0].token_ids) for each in answers], open("answers.json", "w"))"""
    Path("serve.py").write_text(script)
    subprocess.run([sys.executable, "serve.py", json.dumps(chats)], check=True)
    assert json.loads(Path("answers.json").read_text()) == expected
