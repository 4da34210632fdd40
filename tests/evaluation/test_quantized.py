"""Quantized bases. Expected scores come from transformers, bitsandbytes and PEFT, used plainly."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import tf_train
from tiny import load_as_saved, load_plainly, make_adapter, make_model, write_rows
from trainers import plain_scores, stored_scores
from transformers import AutoTokenizer, BitsAndBytesConfig

from tf_train import load_outcomes


def make_4_bit(folder, seed=0, kind="llama", **config):
    pytest.importorskip("bitsandbytes")
    plain = make_model(Path(f"plain_{seed}"), seed=seed, kind=kind, hidden_size=64, intermediate_size=128, **config)
    shutil.copytree(plain, folder)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    load_as_saved(plain, quantization_config=settings, device_map="cpu").save_pretrained(folder)
    return Path(folder).absolute()


def assert_scores(base, folders):
    expected = {step: plain_scores(base, folder) for step, folder in folders.items()}
    # On some CPUs bitsandbytes multiplies in bfloat16. Any two of these checkpoints differ by far more.
    assert stored_scores("out") == {step: pytest.approx(each, abs=0.01) for step, each in expected.items()}
    assert all(expected[1] != pytest.approx(expected[other], abs=0.15) for other in (0, 2))


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])  # whose adapters share a batch, and whose do not
def test_qlora_adapters_score_as_with_plain_peft(evaluate, kind, capsys):
    base = make_4_bit("base", kind=kind, tie_word_embeddings=False)
    adapters = {step: make_adapter(Path(f"theirs/checkpoint-{step}"), base, step, size=0.3) for step in (1, 2)}
    evaluate("checkpoints=theirs")
    assert_scores(base, {0: base} | adapters)
    tf_train("export", "out=out", "export.step=2", status=2)
    assert "as an adapter on it" in capsys.readouterr().err
    assert not Path("out/export").exists()


def test_qlora_adapters_generate_as_with_plain_peft(evaluate):
    base = make_4_bit("base")
    adapter = make_adapter(Path("theirs/checkpoint-1"), base, 1, size=0.3)
    write_rows(Path("say.jsonl"), [{"question": "1+1=", "answer": "2"}])
    tf_train("eval", "out=out", "checkpoints=theirs", "tasks=[say.jsonl]", "eval.max_tokens=4")
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "1+1="}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    tokens = [load_plainly(base, each).generate(input_ids=prompt, max_new_tokens=4)[0, -4:] for each in (base, adapter)]
    responses = load_outcomes("out").sort_values("step").response.tolist()
    assert responses == tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert not tokens[0].equal(tokens[1])


def test_each_4_bit_checkpoint_is_scored_with_its_own_scales(evaluate):
    folders = {step: make_4_bit(f"theirs/checkpoint-{step}", seed=step) for step in (0, 1, 2)}
    evaluate("checkpoints=theirs")
    assert_scores(folders[0], folders)


@pytest.mark.parametrize("dry_run", ["true", "false"])
@pytest.mark.parametrize("keys", [["model=base"], ["checkpoints=theirs"], ["checkpoints=[base]"]])
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "Run `pip install -U bitsandbytes`"),
        ({"quant_method": "awq", "bits": 4}, "pip install gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "pip install optimum"),
        ({"quant_method": "novel"}, "Unknown quantization type, got novel."),
    ],
)
def test_a_missing_library_is_refused_at_once(evaluate, refused, model, monkeypatch, dry_run, keys, settings, said):
    monkeypatch.setattr("transformers.utils.is_bitsandbytes_available", lambda: False)
    base = Path(shutil.copytree(model, "base")).absolute()
    make_adapter(Path("theirs/checkpoint-1"), base, 1)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    assert said in evaluate(*keys, f"dry_run={dry_run}", status=2)
    assert (evaluate.steps, Path("out").exists()) == ([], False)
    assert said in refused("sample", "model=base", "checkpoints=theirs", "sample.prompts=Hi", f"dry_run={dry_run}")


@pytest.mark.parametrize("prepare", ["prepare_command", "prepare_process"])
@pytest.mark.parametrize(("asked", "imports"), [({}, False), ({"USE_HUB_KERNELS": "1"}, True)])
def test_the_library_that_bitsandbytes_fetches_code_with_is_off_unless_asked_for(tmp_path, prepare, asked, imports):
    (tmp_path / "kernels.py").write_text("print('imported')")
    program = f"from tf_train.runtime.environment import {prepare}; {prepare}(); import kernels"
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"} | asked
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert (b"imported" in result.stdout, b"import of kernels halted" in result.stderr) == (imports, not imports)
