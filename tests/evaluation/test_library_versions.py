"""Models that the installed transformers would compute wrongly are mended or refused. Its new ones are swept."""

import json
from pathlib import Path

import pytest
import torch
from commands import metrics, tf_train
from families import WRAPPERS, make_family
from tiny import change_tensors, load_as_saved, log_likelihood, make_adapter, make_model, write_rows
from trainers import CHOICES, plain_scores, stored_scores
from transformers import CONFIG_MAPPING, AutoTokenizer
from versions import OLMO3_ROPE, OLMO3_SCORES, as_saved_by, make_olmo3

from tf_train.checkpoints.transformers_faults import check_readable, installed_transformers
from tf_train.errors import UserError

OLMO3 = pytest.approx(OLMO3_SCORES, abs=1e-4)
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def test_olmo_3_is_one_model_whichever_version_saved_it(evaluate):
    for step, version in enumerate(OLMO3_ROPE, 1):
        make_olmo3(Path(f"theirs/checkpoint-{step}"), version)
    evaluate("checkpoints=theirs")
    assert stored_scores("out") == {1: OLMO3, 2: OLMO3, 3: OLMO3}


@pytest.mark.vllm
@pytest.mark.parametrize("version", ["5.10.4", "5.27.1"])
def test_vllm_reads_olmo_3_as_we_do(vllm_on_cpu, evaluate, version):
    make_olmo3(Path("theirs/checkpoint-1"), version)
    assert "loaded anew" not in evaluate("checkpoints=theirs", "eval.engine=vllm")
    assert stored_scores("out") == {1: OLMO3}


@pytest.mark.parametrize("version", ["5.10.4", "5.27.1"])
def test_an_exported_olmo_3_has_its_rope_in_the_form_of_every_version(evaluate, version):
    make_adapter(Path("theirs/checkpoint-1"), make_olmo3(Path("base").absolute(), version), 1)
    evaluate("checkpoints=theirs")
    tf_train("export", "out=out", "export.step=1")
    config = json.loads(Path("out/export/config.json").read_text())
    assert config == config | OLMO3_ROPE["4.57.6"] | OLMO3_ROPE["5.27.1"]


@pytest.mark.trainer
def test_olmo_3_trains_as_itself(evaluate):
    base = make_olmo3(Path("base").absolute(), "5.27.1")
    write_rows(Path("rows.jsonl"), [{"question": "Which of them comes first?", "answer": "one"}] * 2)
    keys = ["train.data=rows.jsonl", "train.steps=2", "train.save_every=1", "train.batch_size=2"]
    tf_train("run", "study=sft", f"model={base}", *keys, "tasks=[pick.jsonl]", "out=out")
    assert stored_scores("out")[0] == OLMO3
    encode = AutoTokenizer.from_pretrained(base).encode
    prompt, answer = encode("<user>Which of them comes first?<end>\n<assistant>"), encode("one<end>")[1:]
    for line, folder in zip(metrics(Path("out")), (base, Path("out/checkpoints/step_1")), strict=True):
        assert line["loss"] == pytest.approx(-log_likelihood(load_as_saved(folder), prompt, answer) / 4, abs=1e-4)


def test_gemma_2_caps_its_attention_scores(evaluate):
    settings = {"head_dim": 8, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 1.0}
    folder = make_model(Path("theirs/checkpoint-1"), kind="gemma2", **TOKENS | settings)
    model, encode = load_as_saved(folder, attn_implementation="eager"), AutoTokenizer.from_pretrained(folder).encode
    expected = [log_likelihood(model, encode("Question: Which?\nAnswer:"), encode(f" {each}")[1:]) for each in CHOICES]
    evaluate("checkpoints=theirs")
    assert stored_scores("out") == {1: pytest.approx(expected, abs=1e-4)}


@pytest.mark.parametrize(
    ("config", "mended_in"),
    [
        ({"model_type": "gemma4", "text_config": {"per_layer_config": {"5": {"head_dim": 32}}}}, (5, 15)),
        ({"model_type": "granitemoehybrid", "layer_types": ["linear_attention", "full_attention"]}, (5, 13)),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "mamba_n_groups": 1}, (5, 0)),
        ({"model_type": "nemotron_h"}, (5, 25)),
        ({"model_type": "mamba2", "n_groups": 8}, (5, 23)),
        ({"model_type": "mamba2", "n_groups": 1}, (5, 0)),
        ({"model_type": "bamba"}, (5, 15)),
    ],
    ids=str,
)
def test_a_known_fault_is_refused_until_the_version_that_mends_it(tmp_path, config, mended_in):
    (tmp_path / "config.json").write_text(json.dumps(config))
    try:
        check_readable(tmp_path, "it")
        way_out = None
    except UserError as error:
        way_out = str(error).split("`")[1]
    upgrade = "pip install 'transformers>={}.{}'".format(*mended_in)
    assert way_out == (upgrade if installed_transformers().release < mended_in else None)


@pytest.mark.parametrize("family", ["llama", "qwen2", *WRAPPERS])
@pytest.mark.parametrize("version", ["5.27.1", "5.99.0.dev0"])
def test_an_ordinary_model_from_a_newer_version_is_taken_without_a_word(tmp_path, capsys, family, version):
    check_readable(as_saved_by(make_family(tmp_path, family), version), "it")
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 4.0}}}, "misreads rope_parameters"),
        ({"hidden_size": {"text": 32}}, "cannot read its config.json"),
    ],
)
def test_a_form_of_the_future_is_refused_before_any_work(evaluate, model, changes, words):
    folder = as_saved_by(make_model(Path("theirs/checkpoint-1").absolute()), "5.99.0", **changes)
    for keys in ([f"model={folder}"], [f"model={model}", "checkpoints=theirs"]):
        said = evaluate(*keys, status=2)
        assert words in said and "pip install 'transformers>=5.99'" in said
        assert 1 not in evaluate.steps


def test_a_key_or_a_tensor_of_the_future_is_refused(evaluate):
    as_saved_by(make_model(Path("theirs/checkpoint-2")), "5.99.0", logit_gain=2)
    folder = as_saved_by(make_model(Path("theirs/checkpoint-1")), "5.99.0")
    change_tensors(folder, lambda tensors: {name.replace("up_proj", "w3"): each for name, each in tensors.items()})
    said = evaluate("checkpoints=theirs", status=2)
    assert "ignores logit_gain in its config.json" in said
    assert 2 not in evaluate.steps
    assert "up_proj.weight). It was saved by a newer transformers" in said


@pytest.mark.skipif("qwen4_text" not in CONFIG_MAPPING, reason="needs a newer transformers")
def test_a_family_that_5_10_does_not_know(evaluate):
    settings = TOKENS | {"kind": "qwen4_text", "layer_types": ["linear_attention", "indexed_attention"], "head_dim": 16}
    settings |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "indexer_head_dim": 16, "hc_lowrank": 8}
    base = make_model(Path("base").absolute(), **settings)
    folders = {0: base, 1: make_adapter(Path("theirs/checkpoint-1"), base, 1)}
    folders[2] = make_model(Path("theirs/checkpoint-2"), seed=2, **settings)
    evaluate("checkpoints=theirs")
    assert stored_scores("out") == {n: pytest.approx(plain_scores(base, each), abs=1e-4) for n, each in folders.items()}


def test_a_lora_run_of_trl(evaluate, model):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from peft import LoraConfig

    rows = Dataset.from_list([{"prompt": "Question: Which?\nAnswer:", "completion": " two"}] * 4)
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True, "bf16": False}
    torch.manual_seed(0)
    trl.SFTTrainer(
        str(model),
        trl.SFTConfig("theirs", report_to=[], **settings),
        train_dataset=rows,
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()
    evaluate("checkpoints=theirs")
    folders, scores = {0: model} | {step: Path(f"theirs/checkpoint-{step}") for step in (2, 4)}, stored_scores("out")
    assert scores == {step: pytest.approx(plain_scores(model, each), abs=1e-4) for step, each in folders.items()}
    assert scores[0][1] < scores[2][1] < scores[4][1]
