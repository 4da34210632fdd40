import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from tiny import load_plainly, log_likelihood, make_adapter, make_model
from transformers import TopPLogitsWarper

from tf_train.engines.batching import in_batches
from tf_train.engines.interface import Continuation, Decoding, EngineSpec, Prompt
from tf_train.errors import UserError
from tf_train.trajectory.checkpoint import Checkpoint

PAIRS = [Continuation([1, 20, 21, 22], [30, 31]), Continuation([1], [40]), Continuation([1, 9], [10, 11, 12, 13, 14])]


def at(folder):
    return Checkpoint(1, "sft", "trained", folder, (folder / "adapter_config.json").exists(), "any")


def engine_on(base, dtype="float32"):
    engine = EngineSpec("transformers", base, dtype, gpus=0).start()
    engine.switch(at(base))
    return engine


def test_every_switch_scores_as_a_fresh_load_would(model, tmp_path):
    a, b = (make_adapter(tmp_path / name / "adapter", model, seed) for seed, name in enumerate("ab"))
    full, untied = make_model(tmp_path / "full", seed=1), make_model(tmp_path / "untied", tie_word_embeddings=False)
    other_rope = make_model(tmp_path / "rope", seed=1, rope_theta=50.0)
    engine, seen = engine_on(model), set()
    for folder in (a, b, a, full, b, other_rope, untied, model):
        engine.switch(at(folder))
        plain, scores = load_plainly(model, folder), engine.score(PAIRS)
        assert scores == pytest.approx([log_likelihood(plain, p.context, p.tokens) for p in PAIRS], abs=1e-4)
        seen.add(round(sum(scores), 3))
    assert len(seen) == 6


def test_full_weights_are_swapped_in_place(model, tmp_path):
    engine = engine_on(model)
    places = [parameter.data_ptr() for parameter in engine._held.model.parameters()]
    before = (model / "model.safetensors").read_bytes()
    engine.switch(at(make_model(tmp_path, seed=1)))
    assert [parameter.data_ptr() for parameter in engine._held.model.parameters()] == places
    assert (model / "model.safetensors").read_bytes() == before


def test_an_adapter_that_fits_no_module_is_refused(model, tmp_path):
    path = make_adapter(tmp_path, model, 0) / "adapter_model.safetensors"
    save_file({k.replace("model.layers", "model.language_model.layers"): v for k, v in load_file(path).items()}, path)
    with pytest.raises(UserError, match="do not match the modules"), pytest.warns(UserWarning):
        engine_on(model).switch(at(tmp_path))


def test_missing_tensors_are_refused(model, tmp_path):
    path = make_model(tmp_path, seed=1) / "model.safetensors"
    save_file({k: v for k, v in load_file(path).items() if "layers.1.mlp" not in k}, path, {"format": "pt"})
    with pytest.raises(UserError, match="3 of the model's tensors are missing"):
        engine_on(model).switch(at(tmp_path))


def test_diverged_weights_are_an_error_and_not_a_wrong_answer(model, tmp_path):
    path = make_model(tmp_path) / "model.safetensors"
    save_file({k: v * torch.nan for k, v in load_file(path).items()}, path, {"format": "pt"})
    with pytest.raises(FloatingPointError):
        engine_on(tmp_path).score(PAIRS)
    with pytest.raises(FloatingPointError):
        engine_on(tmp_path).generate([Prompt([1], 0)], Decoding(2))


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model):
    engine, decoding = engine_on(model), Decoding(24, temperature=1.0, stop_tokens=tuple(range(20, 30)))
    prompts = [Prompt([1, *range(40, 40 + n % 4 * 3)], seed=n) for n in range(8)]
    together = [each.tokens for each in engine.generate(prompts, decoding)]
    assert together == [engine.generate([prompt], decoding)[0].tokens for prompt in prompts]
    assert len(set(map(tuple, together))) == 8
    assert len(set(map(len, together))) > 2, "rows must leave the batch at different times"


@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_samples_follow_the_models_distribution(model, top_p):
    logits = load_plainly(model, model)(torch.tensor([[1, 20]])).logits[:, -1].detach() / 1.5
    expected = (TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits)[0].double().softmax(-1) * 4000
    samples = engine_on(model).generate([Prompt([1, 20], n) for n in range(4000)], Decoding(1, 1.5, top_p))
    counts, allowed = Counter(each.tokens[0] for each in samples), expected.nonzero()[:, 0].tolist()
    assert set(counts) <= set(allowed)
    assert chisquare([counts[token] for token in allowed], expected[allowed]).pvalue > 0.001


def test_stops_and_cut_offs(model):
    engine, prompt = engine_on(model), [Prompt([1, 20], 3)]
    (free,) = engine.generate(prompt, Decoding(30, 1.0))
    assert (len(free.tokens), free.cut_off) == (30, True)
    (by_text,) = engine.generate(prompt, Decoding(30, 1.0, stop_texts=(free.text[10:13],)))
    assert (by_text.text, by_text.cut_off) == (free.text[:10], False)
    (by_token,) = engine.generate(prompt, Decoding(30, 1.0, stop_tokens=(free.tokens[5],)))
    assert (by_token.tokens, by_token.cut_off) == (free.tokens[: free.tokens.index(free.tokens[5]) + 1], False)


def test_the_models_generation_config_does_not_apply(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    meddling = {"max_new_tokens": 2, "do_sample": True, "top_k": 1, "repetition_penalty": 5.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(meddling))
    request = [Prompt([1, 20], 3)], Decoding(12, 1.0)
    assert engine_on(tmp_path).generate(*request) == engine_on(model).generate(*request)


def test_a_batch_that_runs_out_of_memory_is_halved():
    def double(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return [2 * n for n in batch]

    assert in_batches([3, 9, 1, 4, 4], lambda n: n, 100, double) == [6, 18, 2, 8, 8]
