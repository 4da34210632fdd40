"""Each shortcut of the transformers engine against the plain computation, in float32."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from asking import PAIRS, ask, ask_all, at
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny import change_tensors, load_as_saved, load_plainly, log_likelihood, make_adapter, make_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tf_train.engines.hf import cache, continuous_batch, onednn, pages, plain, prefix_tree
from tf_train.engines.hf.batching import finish
from tf_train.engines.hf.packing import PACKABLE, can_pack
from tf_train.engines.hf.token_sampling import draw
from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.errors import UserError
from tf_train.prompting.requests import Continuation, Decoding, Passage, Prompt

DECODING = Decoding(20, temperature=1.0, top_p=0.9, stop_tokens=tuple(range(20, 30)))
PROMPTS = [Prompt([1, *range(40, 40 + n % 3 * 33)], seed=n) for n in range(9)]
SMALL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXTRAS = {
    "gemma": {"head_dim": 8},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"num_key_value_heads": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
NOT_PACKED = {
    "mistral": {"sliding_window": 16},
    "gemma2": {"head_dim": 8},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}


def engine_on(folder):
    return EngineSpec("transformers", folder, "float32", gpus=0).start()


def plainly(engine, base, folder, prompts=PROMPTS):
    return finish(plain.generate(load_plainly(base, folder), engine._tokenizer, prompts, DECODING))


def assert_same(responses, expected):
    assert [each.tokens for each in responses] == [each.tokens for each in expected]
    assert [each.log_probs for each in responses] == [pytest.approx(each.log_probs, abs=1e-4) for each in expected]


@pytest.mark.parametrize(
    ("kind", "options", "packed"),
    [*((kind, EXTRAS.get(kind, {}), True) for kind in PACKABLE), *((*each, False) for each in NOT_PACKED.items())],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_architecture_equals_its_own_forward_pass(tmp_path, kind, options, packed):
    base = make_model(tmp_path / "base", kind=kind, **SMALL, **options)
    targets = ["q_proj", "o_proj"] if kind in ("mixtral", "qwen3_moe") else "all-linear"
    adapter, engine = make_adapter(tmp_path / "adapter", base, 1, target_modules=targets), engine_on(base)
    for folder in (adapter, base):
        model = load_plainly(base, folder)
        scores = [log_likelihood(model, each.context, each.tokens) for each in PAIRS]
        assert ask(engine, folder, PAIRS) == pytest.approx(scores, abs=2e-4)
        assert_same(responses := ask(engine, folder, PROMPTS, DECODING), plainly(engine, base, folder))
        by_hand = log_likelihood(model, PROMPTS[1].tokens, responses[1].tokens)
        assert sum(responses[1].log_probs) == pytest.approx(by_hand, abs=2e-4)
    together = ask_all(engine, (base, PROMPTS, DECODING), (adapter, PROMPTS, DECODING))
    assert_same(together[0], responses)
    assert_same(together[1], plainly(engine, base, adapter))
    assert can_pack(engine._held.model, 200) == packed


@pytest.fixture(scope="module")
def loaded(model):
    return load_plainly(model, model)


tokens = st.lists(st.integers(7, 9), min_size=1, max_size=6)


@given(
    st.lists(st.builds(Continuation, tokens, tokens), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 9)
)
def test_any_tree_in_any_batches_scores_as_each_sequence_alone(loaded, pairs, budget, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(prefix_tree.TOKENS_PER_PASS, "cpu", budget)
        patch.setitem(prefix_tree._QUERIES_AT_ONCE, "cpu", block)
        scores = finish(prefix_tree.score(loaded, pairs, prefix_tree.CachedPrefix()))
    assert scores == pytest.approx([log_likelihood(loaded, each.context, each.tokens) for each in pairs], abs=1e-4)


def test_a_question_is_read_once_for_its_choices_and_a_prompt_once_for_its_samples(model):
    engine, read, predicted = engine_on(model), [], []
    ask(engine, model, PAIRS[:1])
    engine._held.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    engine._held.model.lm_head.register_forward_hook(lambda _, __, logits: predicted.append(logits.shape[1]))
    ask(engine, model, [Continuation(list(range(10, 60)), [choice, 7, 8]) for choice in range(70, 74)])
    assert (read, predicted) == ([50 + 4 * 2], [1 + 4 * 2])
    samples = ask(engine, model, [Prompt(list(range(10, 60)), seed) for seed in range(8)], Decoding(3, 0.3))
    distinct = [len({tuple(each.tokens[:end]) for each in samples}) for end in (1, 2)]
    assert read[1:] == [1, *distinct], "all but the last token of the question is still known"
    assert distinct[0] < 8


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_that_is_refilled_as_responses_end_writes_the_same(model, monkeypatch, seed):
    monkeypatch.setattr(continuous_batch, "_MOST_ROWS", 3 + seed)
    chance, engine, done, sizes = random.Random(seed), engine_on(model), {}, []
    prompts = [Prompt([1, *[40 + chance.randrange(3)] * chance.randrange(4) * 5], n) for n in range(40)]
    for key in range(0, 40, 4):
        engine.submit(EngineJob(key, at(model), prompts[key : key + 4], DECODING))
        while not engine.has_room:
            done |= engine.step()
            sizes.append(len(engine._batch._running) if engine._batch else 0)
    while engine.busy:
        done |= engine.step()
    assert_same([each for key in sorted(done) for each in done[key]], plainly(engine, model, model, prompts))
    assert max(sizes) == 3 + seed
    assert sum(sizes) / len(sizes) > 0.75 * max(sizes)


def test_rows_take_memory_only_for_what_they_have_written(model, monkeypatch):
    """Room for ten responses at their cap holds all sixty short ones at once."""
    monkeypatch.setitem(pages.PAGE_TOKENS, "cpu", 4)
    monkeypatch.setattr(continuous_batch, "_tokens_that_fit", lambda _: 10 * 900)
    engine, prompts = engine_on(model), [Prompt([1, 40], n) for n in range(60)]
    engine.submit(EngineJob(0, at(model), prompts, replace(DECODING, max_tokens=900)))
    engine.step()
    assert not engine._batch.waiting


@pytest.mark.parametrize("room", [30, 100, 10_000])
def test_responses_of_several_tasks_cross_pages_and_outgrow_the_cache_and_stay_the_same(model, monkeypatch, room):
    monkeypatch.setitem(pages.PAGE_TOKENS, "cpu", 3)
    monkeypatch.setattr(continuous_batch, "_tokens_that_fit", lambda _: room)
    engine, taken, done = engine_on(model), [], {}
    prompts = [Prompt([1, *range(40, 41 + n % 3)], seed=n) for n in range(9)]
    decodings = [DECODING, Decoding(14), Decoding(7, 0.5, top_k=5)]
    for key, decoding in enumerate(decodings):
        engine.submit(EngineJob(key, at(model), prompts, decoding))
    while engine.busy:
        done |= engine.step()
        taken.append(3 * len(engine._batch._cache.pages.owners) if engine._batch else 0)
    assert max(taken) <= room
    for key, decoding in enumerate(decodings):
        assert_same(done[key], finish(plain.generate(load_plainly(model, model), engine._tokenizer, prompts, decoding)))


def test_pages_are_no_longer_than_responses_and_grow_when_longer_ones_join(model):
    engine, sizes, done = engine_on(model), [], {}
    decodings = [replace(DECODING, max_tokens=limit) for limit in (6, 20, 9)]
    for key, decoding in enumerate(decodings):
        engine.submit(EngineJob(key, at(model), PROMPTS, decoding))
        done |= engine.step() | engine.step()
        sizes.append(engine._batch._cache.pages.tokens)
    while engine.busy:
        done |= engine.step()
    assert sizes == [6, 20, 20]
    for key, decoding in enumerate(decodings):
        assert_same(done[key], finish(plain.generate(load_plainly(model, model), engine._tokenizer, PROMPTS, decoding)))


@pytest.mark.parametrize("long_first", [False, True])
def test_many_short_prompts_and_a_few_long_ones_stay_within_the_cache(model, monkeypatch, long_first):
    monkeypatch.setitem(pages.PAGE_TOKENS, "cpu", 4)
    monkeypatch.setattr(continuous_batch, "_tokens_that_fit", lambda _: 1000)
    short = [Prompt([1, 40 + n, 41], seed=n) for n in range(50)]
    long = [Prompt([1, 40 + n, *[42, 43] * 75], seed=n) for n in range(5)]
    engine, held, done = engine_on(model), [], {}
    jobs = [long, short, long] if long_first else [short, long, short]
    for key, prompts in enumerate(jobs):
        engine.submit(EngineJob(key, at(model), prompts, DECODING))
    while engine.busy:
        done |= engine.step()
        buffers = engine._batch._cache._shared.layers.values() if engine._batch else ()
        held += [keys.shape[0] * keys.shape[2] for keys, _ in buffers]
    assert max(held) <= 1000
    for key, prompts in enumerate(jobs):
        assert_same(done[key], finish(plain.generate(load_plainly(model, model), engine._tokenizer, prompts, DECODING)))


def test_a_diverged_adapter_leaves_nothing_in_the_cache_that_others_get(model, tmp_path, monkeypatch):
    monkeypatch.setattr(continuous_batch, "_MOST_ROWS", 4)
    broken = change_tensors(make_adapter(tmp_path, model, 0), lambda ts: {k: v * torch.nan for k, v in ts.items()})
    engine, longest = engine_on(model), [PROMPTS[2], PROMPTS[5]]
    before, _, after = ask_all(
        engine, *((each, some, DECODING) for each, some in ((model, longest), (broken, longest), (model, PROMPTS)))
    )
    assert_same(before + after, plainly(engine, model, model, longest + PROMPTS))


def test_adapters_share_each_pass_with_their_base_and_answer_as_themselves(model, tmp_path):
    kinds = [{}, {"r": 6, "use_rslora": True, "target_modules": ["k_proj", "down_proj"]}, {}]
    folders = [model, *(make_adapter(tmp_path / str(n), model, n, **options) for n, options in enumerate(kinds))]
    engine, rows = engine_on(model), []
    ask(engine, model, PAIRS[:1])
    engine._held.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    jobs = [job for folder in folders for job in ((folder, PROMPTS, DECODING), (folder, PAIRS))]
    replies = ask_all(engine, *jobs)
    for folder, responses, scores in zip(folders, replies[::2], replies[1::2], strict=True):
        assert_same(responses, plainly(engine, model, folder))
        alone = load_plainly(model, folder)
        assert scores == pytest.approx([log_likelihood(alone, each.context, each.tokens) for each in PAIRS], abs=2e-4)
    assert max(rows) > 3 * len(PROMPTS)


def test_on_a_cpu_an_adapter_is_merged_for_a_large_job_and_leaves_no_trace_in_the_next(model, tmp_path):
    engine, many = engine_on(model), [Continuation([1, *range(10 + n, 60 + n)], [9, 8]) for n in range(20)] * 5
    one, other = (make_adapter(tmp_path / str(n), model, n) for n in range(2))
    for folder, pairs, is_merged in (
        (one, many, True),
        (other, PAIRS, False),
        (other, many, True),
        (model, many, False),
    ):
        plain_model = load_plainly(model, folder)
        scores = [log_likelihood(plain_model, each.context, each.tokens) for each in pairs]
        assert ask(engine, folder, pairs) == pytest.approx(scores, abs=2e-4)
        assert bool(engine._held._merged) == is_merged
        assert_same(ask(engine, folder, PROMPTS, DECODING), plainly(engine, model, folder))


@pytest.mark.parametrize("page", [3, 64])
def test_samples_that_part_late_are_those_of_plain_decoding(model, monkeypatch, page):
    monkeypatch.setitem(pages.PAGE_TOKENS, "cpu", page)
    engine, decoding = engine_on(model), replace(DECODING, temperature=0.1, top_p=1.0)
    prompts = [Prompt([1, 40 + n % 3], seed=n) for n in range(30)]
    responses = ask(engine, model, prompts, decoding)
    assert_same(responses, finish(plain.generate(load_plainly(model, model), engine._tokenizer, prompts, decoding)))
    assert len({tuple(each.tokens[:4]) for each in responses}) < len({tuple(each.tokens) for each in responses})


def test_an_adapter_that_changes_the_base_waits_for_the_batch_to_end(model, tmp_path):
    options = [{}, {"use_dora": True}, {}, {"modules_to_save": ["norm"]}]
    folders = [*(make_adapter(tmp_path / str(n), model, n, **own) for n, own in enumerate(options)), model]
    engine = engine_on(model)
    for folder, responses in zip(
        folders, ask_all(engine, *((each, PROMPTS, DECODING) for each in folders)), strict=True
    ):
        assert_same(responses, plainly(engine, model, folder))


def test_an_adapter_that_is_deleted_while_it_waits_fails_alone(model, tmp_path):
    engine, gone = engine_on(model), make_adapter(tmp_path / "gone", model, 0, use_dora=True)
    engine.submit(EngineJob(0, at(model), PROMPTS, DECODING))
    engine.submit(EngineJob(1, at(gone), PROMPTS, DECODING))
    shutil.rmtree(gone)
    done = {}
    while engine.busy:
        done |= engine.step()
    assert_same(done[0], plainly(engine, model, model))
    assert isinstance(done[1], UserError)


def test_in_16_bits_an_adapter_is_applied_as_peft_applies_it(model, tmp_path):
    from peft import PeftModel

    adapter, engine = make_adapter(tmp_path, model, 1), EngineSpec("transformers", model, "bfloat16", 0).start()
    theirs = PeftModel.from_pretrained(load_as_saved(model, dtype=torch.bfloat16), adapter).eval()
    ours = ask(engine, adapter, PAIRS)
    assert ours == pytest.approx(finish(prefix_tree.score(theirs, PAIRS, prefix_tree.CachedPrefix())), abs=0.02)
    assert ours != pytest.approx(ask(engine, model, PAIRS), abs=0.2)


def test_out_of_memory_shrinks_the_batch_and_changes_nothing(model, monkeypatch):
    engine = engine_on(model)
    scores, responses = ask_all(engine, (model, PAIRS[:-1]), (model, PROMPTS, DECODING))

    def small_memory(module, limit):
        def run(model, tokens, positions, wanted, attend, real=module.run_packed):
            if len(wanted) > limit:
                refused.add(module)
                raise torch.OutOfMemoryError
            return real(model, tokens, positions, wanted, attend)

        monkeypatch.setattr(module, "run_packed", run)

    refused = set()
    small_memory(prefix_tree, 5)
    small_memory(cache, 2)
    assert ask(engine, model, PAIRS[:-1]) == pytest.approx(scores, abs=1e-5)
    assert_same(ask(engine, model, PROMPTS, DECODING), responses)
    assert len(refused) == 2
    small_memory(cache, 0)
    with pytest.raises(torch.OutOfMemoryError):
        ask(engine, model, PROMPTS, DECODING)


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 0), (0.3, 0), (0.95, 0), (0.9, 40), (0.0, 0)])
def test_drawing_by_blocks_and_with_no_sorting_is_exact(top_p, top_k):
    """A vocabulary of several blocks, with a nucleus of hundreds of tokens."""
    logits, draws = 0.4 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 12_000
    kept = TopKLogitsWarper(top_k or 700)(None, logits.double())
    wanted = TopPLogitsWarper(top_p)(None, kept).softmax(-1)[0] * draws
    streams = [np.random.default_rng(n) for n in range(draws)]
    counts = draw(logits.softmax(-1).expand(draws, -1), streams, Decoding(1, 1.0, top_p, top_k)).bincount(minlength=700)
    assert not counts[wanted == 0].any()
    assert top_p == 0 or chisquare(counts[wanted > 0], wanted[wanted > 0]).pvalue > 0.001


@pytest.mark.parametrize("kind", ["choices", "texts", "responses"])
def test_a_start_that_all_requests_share_runs_once_for_each_checkpoint(model, tmp_path, monkeypatch, kind):
    monkeypatch.setitem(prefix_tree.TOKENS_PER_PASS, "cpu", 16)
    read, run_packed = [], prefix_tree.run_packed
    monkeypatch.setattr(prefix_tree, "run_packed", lambda *given: read.extend(given[2]) or run_packed(*given))
    engine, system = engine_on(model), [1, *range(30, 90)]
    for folder in (model, make_adapter(tmp_path / "adapter", model, 1), make_model(tmp_path / "other", seed=1)):
        plain_model = load_plainly(model, folder)
        read.clear()
        for job in range(3):
            prompts = [[*system, 10 + 3 * job + n, 50, 51] for n in range(3)]
            if kind == "responses":
                replies = ask(engine, folder, [Prompt(each, 0) for each in prompts], DECODING)
                found = [(sum(each.log_probs), each.tokens) for each in replies]
            else:
                asked = [(Passage if kind == "texts" else Continuation)(each, [60, 61]) for each in prompts]
                found = [(getattr(each, "log_prob", each), [60, 61]) for each in ask(engine, folder, asked)]
            for prompt, (score, tokens) in zip(prompts, found, strict=True):
                assert score == pytest.approx(log_likelihood(plain_model, prompt, tokens), abs=2e-4)
        assert sorted(place for place in read if place < len(system)) == list(range(len(system)))


def test_onednn_trains_with_torchs_own_gradients():
    torch.manual_seed(0)
    ours, inputs = torch.nn.Sequential(torch.nn.Linear(256, 300)), torch.randn(1, 7, 256, requires_grad=True)

    def slopes():
        return torch.autograd.grad(ours(inputs).square().sum(), [inputs, *ours.parameters()])

    expected = slopes()
    onednn.adopt_for_training(ours)
    assert type(ours[0]) is not torch.nn.Linear
    torch.testing.assert_close(slopes(), expected, atol=1e-4, rtol=1e-4)
