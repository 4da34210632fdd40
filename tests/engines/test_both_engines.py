"""What both engines must do. Expected values come from transformers and PEFT, used plainly."""

import json
import random
import shutil
from collections import Counter
from dataclasses import astuple, replace
from functools import cache

import pytest
import torch
from asking import PAIRS, ask, ask_all, at
from scipy.stats import chisquare
from tiny import change_tensors, load_plainly, log_likelihood, make_adapter, make_model
from transformers import TopPLogitsWarper
from vllm_on_cpu.plain_plugin import computed_tokens

from tf_train.checkpoints.weights import stamp
from tf_train.engines.interface import EngineJob, EngineSpec, NeedsNewProcess, require_numbers
from tf_train.errors import UserError
from tf_train.prompting.requests import Continuation, Decoding, Passage, Prompt

CONTEXT = 256
SHAPE = {"head_dim": 32, "max_position_embeddings": CONTEXT}  # vLLM has no smaller heads


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("base"), **SHAPE)
    meddling = {"max_new_tokens": 2, "do_sample": True, "top_k": 1, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(meddling))
    return folder


@pytest.fixture(scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def start(request, base):
    """An engine for adapters of up to a rank, or with rank 0 for full weights. Tests share them."""
    if request.param == "vllm":
        request.getfixturevalue("vllm_on_cpu")

    @cache
    def start(rank=0, dtype="float32", base=base):
        engine = EngineSpec(request.param, base, dtype, 0, CONTEXT + 1, rank).start()
        ask(engine, base, PAIRS[:1])
        return engine

    start.is_vllm = request.param == "vllm"
    return start


def expected(base, folder, pairs=PAIRS):
    plain = load_plainly(base, folder)
    return pytest.approx([log_likelihood(plain, each.context, each.tokens) for each in pairs], abs=1e-4)


def test_adapters_a_b_and_a_again_under_one_folder_name(start, base, tmp_path):
    a = make_adapter(tmp_path / "a/adapter", base, 1)
    b = make_adapter(tmp_path / "b/adapter", base, 2, r=6, use_rslora=True, target_modules=["q_proj", "down_proj"])
    scores = [ask(start(8), folder, PAIRS) for folder in (a, b, a, base)]
    assert scores == [expected(base, folder) for folder in (a, b, a, base)]
    assert len({round(sum(each), 3) for each in scores}) == 3


def test_full_checkpoints_in_turn_take_no_new_memory(start, base, tmp_path):
    engine, before = start(), (base / "model.safetensors").read_bytes()
    model = engine._llm.apply_model(lambda model: model)[0] if start.is_vllm else engine._held.model
    places = [parameter.data_ptr() for parameter in model.parameters()]
    long_prompt = [Continuation(PAIRS[-1].context, [7])]  # vLLM keeps a prefix of this length
    for folder in (make_model(tmp_path / "a", seed=1, **SHAPE), make_model(tmp_path / "b", seed=2, **SHAPE), base):
        assert ask(engine, folder, PAIRS) == expected(base, folder)
        assert ask(engine, folder, long_prompt) == expected(base, folder, long_prompt)
    assert [parameter.data_ptr() for parameter in model.parameters()] == places
    assert (base / "model.safetensors").read_bytes() == before


def test_a_checkpoints_own_config_is_never_ignored(start, base, tmp_path):
    other = make_model(tmp_path, seed=1, rope_theta=50.0, **SHAPE)
    if start.is_vllm:
        with pytest.raises(NeedsNewProcess):
            ask(start(), other, PAIRS)
    else:
        assert ask(start(), other, PAIRS) == expected(base, other)


def test_a_sequence_may_fill_the_context(start, base):
    full = [Continuation([1, *[20] * (CONTEXT - 2)], [30, 31])]
    assert ask(start(), base, full) == expected(base, base, full)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors: {k.replace("model.layers", "model.language_model.layers"): v for k, v in tensors.items()},
        lambda tensors: {k: v for k, v in tensors.items() if "layers.1.mlp" not in k},
        lambda tensors: {k: v[:, :3].clone() for k, v in tensors.items()},
        lambda tensors: tensors | {"base_model.model.model.embed_tokens.weight": torch.zeros(200, 32)},
    ],
    ids=["another prefix", "some missing", "other shapes", "resized embeddings"],
)
def test_an_adapter_that_does_not_fit_is_refused_and_the_engine_goes_on(start, base, tmp_path, spoil):
    with pytest.raises(UserError, match=r"odd: .* do not match the modules"):
        ask(start(8), change_tensors(make_adapter(tmp_path / "odd", base, 0), spoil), PAIRS)
    assert ask(start(8), base, PAIRS) == expected(base, base)


def test_missing_tensors_are_refused(start, base, tmp_path):
    folder = make_model(tmp_path / "odd", seed=1, **SHAPE)
    change_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "1.self_attn.k_proj" not in k})
    with pytest.raises(UserError, match="odd: 1 of the model's tensors are missing"):
        ask(start(), folder, PAIRS)
    assert ask(start(), base, PAIRS) == expected(base, base)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"alpha_pattern": {"q_proj": 64}},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "olora"},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_more_than_plain_lora_is_applied_in_full_or_refused(start, base, tmp_path, options):
    folder = make_adapter(tmp_path, base, 1, **options)
    if start.is_vllm:
        with pytest.raises(UserError, match=r"eval\.engine=transformers"):
            ask(start(8), folder, PAIRS)
    else:
        assert ask(start(8), folder, PAIRS) == expected(base, folder)
    assert ask(start(8), base, PAIRS) == expected(base, base)


def test_a_small_adapter_over_bfloat16_keeps_its_effect(start, tmp_path):
    base = change_tensors(make_model(tmp_path / "base", **SHAPE), lambda ts: {k: v.sign() / 4 for k, v in ts.items()})
    adapter = make_adapter(tmp_path / "adapter", base, 0)
    change_tensors(adapter, lambda tensors: {key: torch.full_like(each, 0.007) for key, each in tensors.items()})
    merged = load_plainly(base, adapter).merge_and_unload().bfloat16()
    assert all(each.abs().eq(0.25).all() for each in merged.parameters()), "merging must round all of it away"
    engine = start(8, "bfloat16", base)
    assert ask(engine, base, PAIRS) == ask(engine, base, PAIRS) != ask(engine, adapter, PAIRS)


@pytest.mark.parametrize("decoding", [None, Decoding(2), Decoding(2, 1.0, 0.9)], ids=str)
def test_diverged_weights_are_an_error_and_not_a_wrong_answer(start, base, tmp_path, decoding):
    folder = change_tensors(make_model(tmp_path, **SHAPE), lambda ts: {k: v * torch.nan for k, v in ts.items()})
    with pytest.raises(UserError, match="not a number"):
        require_numbers(ask(start(), folder, [Prompt([1], 0)] if decoding else PAIRS, decoding), "it")
    assert ask(start(), base, PAIRS) == expected(base, base)


def test_greedy_text_is_the_models_own_whatever_its_generation_config_says(start, base, tmp_path):
    adapter, prompts = make_adapter(tmp_path, base, 3), [[1, 20], [1, *range(30, 50)], [1, 20, 21]]
    for folder in (base, adapter):
        plain = load_plainly(base, folder)
        for prompt, response in zip(
            prompts, ask(start(8), folder, [Prompt(p, 0) for p in prompts], Decoding(12)), strict=True
        ):
            logits = plain(torch.tensor([prompt + response.tokens])).logits[0, len(prompt) - 1 : -1]
            assert (response.tokens, len(response.tokens)) == (logits.argmax(-1).tolist(), 12)
            assert sum(response.log_probs) == pytest.approx(log_likelihood(plain, prompt, response.tokens), abs=1e-4)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(start, base):
    engine, decoding = start(), Decoding(24, temperature=1.0, stop_tokens=tuple(range(20, 30)))
    prompts = [Prompt([1, *range(40, 40 + n % 4 * 3)], seed=2**52 + n) for n in range(8)]
    first, scores, second = ask_all(engine, (base, prompts[:5], decoding), (base, PAIRS), (base, prompts[5:], decoding))
    together = [each.tokens for each in first + second]
    assert together == [ask(engine, base, [prompt], decoding)[0].tokens for prompt in prompts]
    assert scores == expected(base, base)
    assert len(set(map(tuple, together))) == 8
    assert len(set(map(len, together))) > 2, "rows must leave the batch at different times"


@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_samples_follow_the_models_distribution(start, base, top_p):
    logits = load_plainly(base, base)(torch.tensor([[1, 21]])).logits[:, -1].detach() / 1.5
    wanted = (TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits)[0].double().softmax(-1) * 3000
    samples = ask(start(), base, [Prompt([1, 21], n) for n in range(3000)], Decoding(1, 1.5, top_p))
    counts, allowed = Counter(each.tokens[0] for each in samples), wanted.nonzero()[:, 0].tolist()
    assert set(counts) <= set(allowed)
    assert chisquare([counts[token] for token in allowed], wanted[allowed]).pvalue > 0.001


def test_stops_and_cut_offs(start, base):
    def respond(**stops):
        return ask(start(), base, [Prompt([1, 20], 3)], Decoding(30, 1.0, **stops))[0]

    free = respond()
    assert (len(free.tokens), free.cut_off) == (30, True)
    by_text = respond(stop_texts=(free.text[10:13],))
    assert (by_text.text, by_text.cut_off, len(by_text.tokens) < 20) == (free.text[:10], False, True)
    by_token = respond(stop_tokens=(free.tokens[5],))
    assert (by_token.tokens, by_token.cut_off) == (free.tokens[: free.tokens.index(free.tokens[5]) + 1], False)


def test_weights_that_change_after_their_fingerprint_are_not_scored_under_it(start, base, tmp_path):
    folder = make_adapter(tmp_path / "run", base, 11)
    files = tuple(folder.glob("*.safetensors"))
    checkpoint = replace(at(folder), files=files, stamp=stamp(files))
    shutil.copytree(make_adapter(tmp_path / "other", base, 12), folder, dirs_exist_ok=True)
    with pytest.raises(UserError, match="was changed"):
        start(8).submit(EngineJob(-1, checkpoint, PAIRS))


def test_vllm_serves_adapters_and_their_base_in_one_batch(start, base, tmp_path):
    if not start.is_vllm:
        pytest.skip("transformers scores one job at a time")
    folders = [base, *(make_adapter(tmp_path / str(seed), base, seed) for seed in (21, 22))]
    engine = start(8)
    for key, folder in enumerate(folders):
        engine.submit(EngineJob(-2 - key, at(folder), PAIRS))
    assert not engine.has_room
    assert engine.step() == {-2 - key: expected(base, folder) for key, folder in enumerate(folders)}


def test_more_adapters_than_a_batch_takes_each_answer_as_themselves(start, base, tmp_path):
    engine, request, done, room = start(8), ([Prompt([1, 20], 0)], Decoding(30)), {}, []
    folders = [make_adapter(tmp_path / str(seed), base, seed) for seed in range(30, 40)]
    for key, folder in enumerate(folders):
        engine.submit(EngineJob(-10 - key, at(folder), *request))
        done |= engine.step()
        room.append(engine.has_room)
    while engine.busy:
        done |= engine.step()
    assert room == [True] * 7 + [False] * 3
    assert [done[-10 - key][0].tokens for key in range(10)] == [
        ask(engine, each, *request)[0].tokens for each in folders
    ]


def branching_questions(seed):
    """Contexts of every length around vLLM's blocks of 16, whose choices share starts of every length too."""
    chance, pairs = random.Random(seed), []

    def tokens(count):
        return [chance.randrange(10, 100) for _ in range(count)]

    for length in (1, 15, 16, 17, 31, 32, 33, 40):
        context, stem = tokens(length), tokens(40)
        starts = [stem[: chance.choice([0, 0, 1, 14, 15, 16, 17, 32])] for _ in range(5)]
        choices = [start + tokens(chance.choice([0, 1, 2, 20])) or stem for start in starts]
        pairs += [Continuation(context, choice) for choice in choices]
        pairs.append(Continuation(context + stem[:18], stem[18:]))  # another's choice has cached its context
        pairs.append(Continuation(context[:1], context[1:] + stem))  # and its choice is another's context
    return pairs


def test_scores_are_exact_whatever_is_shared_or_cached(start, base, tmp_path):
    adapter = make_adapter(tmp_path, base, 5)
    for seed, folder in enumerate((base, adapter)):
        pairs, plain = branching_questions(seed), load_plainly(base, folder)
        wanted = pytest.approx([log_likelihood(plain, each.context, each.tokens) for each in pairs], abs=1e-3)
        assert ask(start(8), folder, pairs) == wanted
        assert ask(start(8), folder, pairs) == wanted, "the second time, vLLM has all of it in its cache"
        passages = [Passage(each.context, each.tokens) for each in branching_questions(seed + 2)]
        assert [astuple(each) for each in ask(start(8), folder, passages)] == plain_passage_scores(plain, passages)


def test_vllm_runs_a_question_once_for_all_its_choices(start, base):
    if not start.is_vllm:
        pytest.skip("counts the tokens in vLLM's scheduler")
    question = [2, *range(99, 19, -1)]  # five blocks and a token
    pairs = [Continuation(question, [first, 11, 12, 13]) for first in (20, 21, 22, 23)]
    with computed_tokens(start()) as counts:
        assert ask(start(), base, pairs) == expected(base, base, pairs)
    assert sum(counts) == 80 + 4 * (1 + 3)


def plain_passage_scores(model, passages):
    expected = []
    for each in passages:
        with torch.no_grad():
            log_probs = model(torch.tensor([each.read])).logits[0, -len(each.tokens) :].log_softmax(-1)
        own = log_probs.gather(1, torch.tensor(each.tokens)[:, None])
        ranks = 1 + (log_probs > own).sum(-1)
        expected.append(pytest.approx((len(own), own.sum().item(), ranks.log().sum().item(), own[0].item()), abs=2e-3))
    return expected


def test_passages_have_the_models_likelihoods_and_ranks(start, base, tmp_path):
    whole = Passage([1], [8 + n % 90 for n in range(CONTEXT)])
    passages = [*(Passage(each.context, each.tokens) for each in PAIRS), whole]
    for folder in (base, make_adapter(tmp_path, base, 1)):
        scores = [astuple(each) for each in ask(start(8), folder, passages)]
        assert scores == plain_passage_scores(load_plainly(base, folder), passages)


@pytest.mark.parametrize(
    ("kind", "config"),
    [("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}), ("granite", {"logits_scaling": 3.0})],
)
def test_long_passages_never_have_all_their_logits_made_at_once(tmp_path, kind, config):
    """These two change their logits after the output layer."""
    folder = make_model(tmp_path, kind=kind, max_position_embeddings=2048, **config)
    engine, rows = EngineSpec("transformers", folder, "float32", 0).start(), []
    for length in (1500, 9):
        passages = [Passage([1, 7], [8 + n * step % 90 for n in range(length - step)]) for step in (1, 7)]
        scores = [astuple(each) for each in ask(engine, folder, passages)]
        assert scores == plain_passage_scores(load_plainly(folder, folder), passages)
    engine._held.model.lm_head.register_forward_hook(lambda *call: rows.append(call[2].shape[-2]))
    ask(engine, folder, [Passage([1], [9] * 1500)])
    assert max(rows) == 256


def test_the_likeliest_tokens_at_each_place_of_a_response(start, base):
    prompts = [Prompt([1, 9, 12], 1, likeliest=64), Prompt([1, 20], 2), Prompt([1, 30], 3, likeliest=3)]
    replies, plain = ask(start(), base, prompts, Decoding(5, temperature=1.0)), load_plainly(base, base)
    assert not replies[1].likeliest
    for prompt, reply in zip(prompts[::2], replies[::2], strict=True):
        logits = plain(torch.tensor([prompt.tokens + reply.tokens])).logits[0, len(prompt.tokens) - 1 : -1]
        top = logits.log_softmax(-1).topk(prompt.likeliest)
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        assert list(reply.likeliest) == [pytest.approx(dict(zip(*row, strict=True)), abs=1e-4) for row in rows]
