"""Where the user sets no limit, a response that thinks has room to finish, and no other does."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from commands import tf_train
from tiny import TEMPLATE, load_plainly, make_model, write_rows
from transformers import AutoTokenizer

from tf_train import load_outcomes
from tf_train.engines.registry import ENGINES
from tf_train.prompting.responses import has_thought
from tf_train.tasks import protocol

OPENER = TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"
THOUGHT = [chr(0x4E00 + n) for n in range(40)]
LIMIT = 16


@pytest.fixture(autouse=True)
def short_default(evaluate, monkeypatch):
    monkeypatch.setattr(protocol, "_MAX_TOKENS", LIMIT)
    write_rows(Path("sums.jsonl"), [{"problem": "2+2=", "answer": "4"}])


def reciter(folder, words, template=TEMPLATE, context=256):
    """A model that says these tokens in turn. Each depends only on the one before it."""
    alphabet = [*"0123456789+=\n", *THOUGHT]
    shape = {
        "hidden_size": 64,
        "head_dim": 32,
        "vocab_size": 64,
        "tie_word_embeddings": False,
        "max_position_embeddings": context,
    }
    make_model(Path(folder), alphabet, template, **shape)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_plainly(None, Path(folder))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens([f"<spare{n}>" for n in range(len(tokenizer), 64)])  # vLLM scores no token that has no text
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(64))
        model.lm_head.weight.zero_()
        for one, following in pairwise(tokenizer.convert_tokens_to_ids(["<assistant>", *words])):
            model.lm_head.weight[following, one] = 5
    for part in (tokenizer, model):
        part.save_pretrained(folder)


def thinking(count):
    return ["<think>", *THOUGHT[:count], "</think>", "4", "<end>"]


def results():
    return [(row.correct, row.cut_off, row.response_tokens) for row in load_outcomes("out").itertuples()]


@pytest.mark.parametrize(("template", "opening"), [(OPENER, 0), (TEMPLATE, 1)], ids=["its template", "by itself"])
def test_a_thought_has_room_unless_the_user_sets_a_limit(evaluate, template, opening):
    reciter("base", thinking(40), template)
    reciter("theirs/checkpoint-1", thinking(5), template)
    reciter("theirs/checkpoint-2", thinking(LIMIT - 1 - opening), template)  # the limit falls before its answer
    keys = ["model=base", "checkpoints=theirs", "tasks=[sums.jsonl]"]
    limited = [(False, True, LIMIT), (True, False, 8 + opening), (False, True, LIMIT)]
    evaluate(*keys, f"eval.max_tokens={LIMIT}")
    assert results() == limited

    evaluate(*keys)
    assert results() == [(True, False, 43 + opening), limited[1], (True, False, LIMIT + 2)]
    assert set(evaluate.steps) == {0, 2}
    assert load_outcomes("out").response[0].replace("\n", "") == "".join(thinking(40)[:-1])
    assert "already done" in evaluate(*keys)
    assert "already done" in evaluate(*keys, f"eval.max_tokens={LIMIT}")
    assert results() == limited


def test_a_response_without_a_thought_keeps_its_limit_and_an_endless_one_ends_with_the_context(evaluate):
    reciter("base", [*THOUGHT, "4", "<end>"])
    reciter("theirs/checkpoint-1", ["<think>", *THOUGHT[:2], THOUGHT[0]])
    keys = ["model=base", "checkpoints=theirs", "tasks=[sums.jsonl]"]
    evaluate(*keys)
    assert results() == [(False, True, LIMIT), (False, True, 192)]
    assert "already done" in evaluate(*keys)


def test_a_stop_text_waits_for_the_end_of_the_thought_and_sampling_has_room_too(evaluate, capsys):
    reciter("base", ["4", "<end>"])
    reciter("theirs/checkpoint-1", ["<think>", "\n", *THOUGHT, "</think>", "4", "+", "5", "<end>"])
    evaluate("model=base", "checkpoints=theirs", "tasks=[sums.jsonl]", r"eval.stop=['\n','+']")
    expected = f"<think>\n{''.join(THOUGHT)}</think>4"
    assert load_outcomes("out").response.tolist() == ["4", expected]
    tf_train("sample", "out=out", "sample.prompts=[2]", "sample.k=2", "sample.t=1")
    assert [each["text"] for each in json.loads(capsys.readouterr().out)["responses"]] == [expected] * 2


def test_the_dry_run_counts_the_room(evaluate):
    reciter("base", thinking(5), OPENER, context=32_768)
    keys = ["model=base", "tasks=[sums.jsonl]", "dry_run=true"]
    assert "up to 16,000 tokens" in evaluate(*keys)
    assert "16,000" not in evaluate(*keys, "eval.max_tokens=8")


def test_an_engine_that_reserves_its_memory_restarts_with_more(evaluate, monkeypatch):
    monkeypatch.setitem(ENGINES, "transformers", replace(ENGINES["transformers"], reserves_memory=True))
    for name, template, starts in [("announced", OPENER, 1), ("unannounced", TEMPLATE, 2)]:
        reciter(name, thinking(40), template)
        evaluate(f"model={name}", "tasks=[sums.jsonl]", f"out={name}_run")
        assert load_outcomes(f"{name}_run").correct.all()
        assert Path(f"{name}_run/logs/eval.log").read_text().count("starting transformers") == starts


@pytest.mark.vllm
def test_vllm_makes_room_for_a_thought_that_no_template_announced(vllm_on_cpu, evaluate):
    reciter("base", thinking(40))
    evaluate("model=base", "tasks=[sums.jsonl]", "eval.engine=vllm")
    assert results() == [(True, False, 44)]


@pytest.mark.parametrize(
    ("prompt_end", "response", "thinks"),
    [
        ("[/INST]", "[THINK]So", True),
        ("assistant", "<|channel|>analysis<|message|>So", True),
        ("<|channel>thought\n", "So", True),
        ("assistant\n", "<|begin_of_thought|>So", True),
        ("<think>\n\n</think>\n\n", "So", False),
        ("<|END_THINKING|>", "I think [reason] is", False),
    ],
)
def test_other_marks_of_a_thought(prompt_end, response, thinks):
    assert has_thought(prompt_end, response) == thinks


def test_a_users_prompt_that_would_lose_its_start_is_refused(evaluate, model):
    write_rows(Path("long.jsonl"), [{"problem": "a" * 1020, "answer": "4"}])
    assert "would lose their start" in evaluate(f"model={model}", "tasks=[long.jsonl]", status=2)
    assert not Path("out/outcomes").exists()
