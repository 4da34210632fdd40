"""The probe passes an honest engine and catches planted faults, and a sweep then stores right numbers or none."""

import json
from dataclasses import replace
from pathlib import Path

import planted
import pytest
import torch
from asking import PAIRS, ask, at
from commands import tf_train
from families import make_family
from tiny import add_outliers, change_tensors, load_plainly, log_likelihood, make_adapter, make_model, make_run
from trainers import plain_scores, stored_scores, write_task

from tf_train import TemporalSampler
from tf_train.engines import proven_engine
from tf_train.engines.hf.reference import Reference
from tf_train.engines.interface import EngineJob, EngineSpec, NeedsNewProcess, ProbeFailed
from tf_train.engines.proven_engine import ProvenEngine
from tf_train.errors import UserError

QWEN = {"kind": "qwen2", "hidden_size": 128, "initializer_range": 0.1}
OLMO = {
    "kind": "olmo3",
    "pad_token_id": 0,
    "eos_token_id": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}


def proven(base, dtype="float32", device="cpu", said=None, **settings):
    spec = EngineSpec("transformers", base, dtype, int(device == "cuda"), adapter_rank=4, **settings)
    return ProvenEngine(spec, warn=(said if said is not None else []).append, log=print)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return add_outliers(make_model(tmp_path_factory.mktemp("qwen"), **QWEN))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_reference_is_plain_transformers_in_float32_and_keeps_its_weights_narrow(qwen, tmp_path, dtype):
    adapter, row = make_adapter(tmp_path, qwen, 1, size=0.02), [1, *range(20, 40)]
    own = Reference(EngineSpec("transformers", qwen, dtype, 0), at(adapter))
    expected = log_likelihood(load_plainly(qwen, adapter), row[:1], row[1:])
    assert sum(own.log_probs([row, row[:3]])[0]) == pytest.approx(expected, abs=2e-3)
    assert own._model.base_model.model.model.layers[0].mlp.up_proj.weight.dtype == getattr(torch, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["outliers", "qwen3_moe", "gemma3", "qwen3_5_text"])
def test_an_honest_engine_passes_and_its_replies_are_unchanged(qwen, tmp_path, device, family, dtype):
    base = qwen if family == "outliers" else make_family(tmp_path / "base", family)
    adapter, said = make_adapter(tmp_path / "adapter", base, 1, target_modules=["q_proj", "o_proj"]), []
    engine = proven(base, dtype, device, said)
    bare = EngineSpec("transformers", base, dtype, int(device == "cuda")).start()
    for folder in (base, adapter):
        assert ask(engine, folder, PAIRS) == ask(bare, folder, PAIRS)
    assert said == []


@pytest.mark.parametrize(
    ("plant", "path"),
    [
        (planted.round_attention_scores, "decoding"),
        (planted.forget_the_attention_scale, "engine's"),
        (planted.skew_the_logits_of_texts, "scoring of texts"),
        (planted.ignore_adapters, "engine's"),
    ],
)
def test_a_fault_in_a_shortcut_is_caught_in_bfloat16_before_any_reply(qwen, tmp_path, monkeypatch, device, plant, path):
    plant(monkeypatch)
    engine = proven(qwen, "bfloat16", device)
    engine.submit(EngineJob(0, at(make_adapter(tmp_path, qwen, 1, target_modules=["o_proj"])), PAIRS))
    with pytest.raises(ProbeFailed, match=path) as caught:
        while True:
            assert engine.step() == {}
    assert caught.value.give_up == "shortcuts"


def test_the_engine_goes_on_while_another_thread_computes_the_reference(qwen, monkeypatch):
    """As it does on a GPU."""
    engine = proven(qwen, "bfloat16")
    expected = ask(engine, qwen, PAIRS)
    engine = proven(qwen, "bfloat16")
    engine._spec = replace(engine._spec, gpus=1)
    assert ask(engine, qwen, PAIRS) == expected
    assert engine._thread._threads


def test_weights_that_come_back_are_probed_again_without_loading_their_reference_again(model, tmp_path, monkeypatch):
    other, engine, loaded = make_model(tmp_path, seed=1), proven(model), []
    monkeypatch.setattr(proven_engine, "Reference", lambda *given: loaded.append(given[1].folder) or Reference(*given))
    for folder in (model, other, model, other):
        ask(engine, folder, PAIRS)
    assert loaded == [model, other]
    planted.overwrite_a_buffer_in_a_reload(monkeypatch)
    with pytest.raises(ProbeFailed):
        ask(engine, model, PAIRS)


def test_diverged_weights_are_the_checkpoints_fault_and_not_the_engines(qwen, tmp_path):
    broken = change_tensors(make_adapter(tmp_path, qwen, 0), lambda ts: {k: v * torch.nan for k, v in ts.items()})
    engine = proven(qwen)
    reply = ask(engine, broken, PAIRS)
    assert isinstance(reply, UserError)
    assert "not a number" in str(reply)
    assert len(ask(engine, qwen, PAIRS)) == len(PAIRS)


def test_with_no_room_for_a_reference_the_engine_is_checked_against_itself_and_never_reloads(
    qwen, tmp_path, monkeypatch
):
    said = []
    engine = proven(qwen, "bfloat16", said=said, workers_per_node=10**9)
    assert len(ask(engine, qwen, PAIRS)) == len(PAIRS)
    assert ["no room for a second copy" in each for each in said] == [True]
    with pytest.raises(NeedsNewProcess):
        ask(engine, make_model(tmp_path, seed=1, **QWEN), PAIRS)
    planted.round_attention_scores(monkeypatch)
    with pytest.raises(ProbeFailed, match="differs from its own decoding"):
        ask(proven(qwen, "bfloat16", workers_per_node=10**9), qwen, PAIRS)


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys, computed):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path)

    def sweep(plant, *keys, status=0):
        computed.in_worker = plant
        capsys.readouterr()
        tf_train("eval", "out=out", "tasks=[pick.jsonl]", *keys, status=status)
        return capsys.readouterr().err

    return sweep


def test_a_sweep_leaves_a_faulty_shortcut_and_stores_the_plain_numbers(sweep, model):
    run = make_run("out", model)
    said = sweep(planted.ignore_adapters)
    assert said.count("the engine runs without its shortcuts") == 1
    folders = {0: model, 2: run.checkpoints / "step_2", 4: run.checkpoints / "step_4"}
    assert stored_scores("out") == {
        n: pytest.approx(plain_scores(model, each), abs=1e-4) for n, each in folders.items()
    }


def test_after_a_reload_that_corrupts_the_model_each_checkpoint_gets_a_new_process(sweep, model):
    folders = {0: model} | {n: make_model(Path(f"theirs/checkpoint-{n}"), seed=n) for n in (1, 2)}
    said = sweep(planted.overwrite_a_buffer_in_a_reload, "checkpoints=theirs", f"model={model}")
    assert (said.count("loaded anew and not swapped in"), said.count("shortcuts")) == (1, 0)
    assert stored_scores("out") == {
        n: pytest.approx(plain_scores(model, each), abs=1e-4) for n, each in folders.items()
    }


def test_an_engine_that_computes_another_model_stores_nothing(sweep):
    config = make_model(Path("olmo"), **OLMO) / "config.json"
    stored = {key: value for key, value in json.loads(config.read_text()).items() if not key.startswith("rope")}
    config.write_text(json.dumps(stored | {"rope_theta": 500_000.0, "rope_scaling": YARN}))  # as on the hub
    said = sweep(planted.scale_rope_in_every_layer, "model=./olmo", "eval.dtype=bfloat16", status=1)
    assert "even without its shortcuts. None of these numbers was stored" in said
    assert not list(Path("out").rglob("*.parquet"))
    sweep(None, "model=./olmo", "eval.dtype=bfloat16")
    assert list(stored_scores("out")) == [0]


def test_temporal_sampling_is_proven_too(model, tmp_path, monkeypatch, capsys):
    def texts():
        with TemporalSampler(run.path, k=2, t=2, max_tokens=6) as sampler:
            return [each.text for each in sampler.sample("1+1=")[0].responses]

    run = make_run(tmp_path, model)
    expected = texts()
    planted.ignore_adapters(monkeypatch)
    assert texts() == expected
    assert "without its shortcuts" in capsys.readouterr().err
