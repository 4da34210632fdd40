"""What SFT learns under every chat template in the `trl` wheel, against transformers' own rendering of each."""

import json
import random
import re
from contextlib import suppress
from datetime import datetime
from itertools import groupby, product
from types import SimpleNamespace

import pytest
from templates import NAMES, save_tokenizer
from transformers.utils import chat_template_utils

from tf_train.data.conversations import REASONING, TOOLS, as_turns, read_messages
from tf_train.errors import UserError
from tf_train.prompting.calls import ToolCall
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import parse_response
from tf_train.prompting.supervised import conversation_rows

WORDS = ["rain", "Oslo", "42", "naïve", "雨", "a,b", "x = {1}", '"so"', "one\ntwo", "3 < 4"]
TYPES = {"city": "string", "days": "integer"}
PARAMETERS = {"type": "object", "properties": {k: {"type": t, "description": k} for k, t in TYPES.items()}}
DEFINED = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": PARAMETERS | {"required": []}}}
    for name in ("get_rain", "get_wind")
]
# A letter for each turn: system, user, answer, one with a thought, one with that inline, call, one with a thought (k),
# parallel calls, a call with text beside it, and result.
KINDS = {
    "plain": "ua",
    "multi_turn": "uauaua",
    "system": "suaua",
    "thinking": "utuaut",
    "thinking_by_default": "utut",
    "thinking_off": "utut",
    "thinking_in_content": "uiui",
    "call": "uc",
    "tools": "ucrcraua",
    "thinking_tools": "ukrtut",
    "parallel_calls": "uprra",
    "text_beside_call": "ubra",
}


@pytest.fixture(autouse=True)
def on_the_date_that_prompts_have(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))


def conversation(kind, seed):
    draw, messages = random.Random(seed), []
    for number, letter in enumerate(KINDS[kind]):
        text = f"T{number} {' '.join(draw.sample(WORDS, 2))}."
        role = {"s": "system", "u": "user", "r": "tool"}.get(letter, "assistant")
        message = {"role": role, "content": "" if letter in "ckp" else text}
        if letter in "tk":
            message["reasoning_content"] = f"Thought {number} {draw.choice(WORDS)}."
        if letter == "i":
            message["content"] = f"<think>\nThought {number}.\n</think>\n\n{text}"
        if letter in "ckpb":
            message["tool_calls"] = [
                {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
                for n, name in enumerate(["get_rain", "get_wind"][: 1 + (letter == "p")])
                for arguments in [{"city": draw.choice(["Oslo", "São Paulo", "10115"]), "days": draw.randrange(9)}]
            ]
        if letter == "r":
            n = int(messages[-1]["role"] == "tool")
            message |= {"name": DEFINED[n]["function"]["name"], "tool_call_id": f"call0000{n}"}
        messages.append(message)
    if any("tool_calls" in each for each in messages):
        messages[0][TOOLS] = DEFINED
    return messages


def renderings(tokenizer, messages, arguments, open_turn):
    """By transformers alone. Templates want their messages in different spellings."""
    for in_parts, in_json, field, empty in product((False, True), (False, True), REASONING, ("", None)):
        spelt = json.loads(json.dumps(messages))
        tools = spelt[0].pop(TOOLS, None)
        for each in spelt:
            each["content"] = each["content"] or empty
            if in_parts:
                each["content"] = [{"type": "text", "text": each["content"]}]
            if "reasoning_content" in each:
                each[field] = each["reasoning_content"]
            for call in each.get("tool_calls", ()) if in_json else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        with suppress(Exception):  # a template may raise anything
            options = {"tools": tools, "add_generation_prompt": open_turn}
            yield tokenizer.apply_chat_template(spelt, tokenize=False, **options, **arguments)


def learned_spans(rows):
    """The tokens before each stretch that has a loss, and that stretch."""
    for row in rows:
        for learn, places in groupby(range(len(row.tokens)), row.learn.__getitem__):
            if learn:
                places = list(places)
                yield row.tokens[: places[0]], row.tokens[places[0] : places[-1] + 1]


def check(renderer, kind, seed=0):
    """The reason for which that kind of conversation is refused, if it is."""
    messages, tokenizer = conversation(kind, seed), renderer.tokenizer
    arguments = (renderer.features.thinking_on or {}) if kind.startswith("thinking") else {}
    if kind in ("thinking_by_default", "thinking_off"):
        arguments = {} if kind != "thinking_off" else renderer.features.thinking_off or {"enable_thinking": False}
    renderer = renderer.styled(None, arguments, thinking=True)
    try:
        rows, too_long = conversation_rows(renderer, messages, chat=True)
    except UserError as error:
        assert renderer.name in str(error)
        return str(error).partition(renderer.name)[2].partition(", so")[0].partition(", and")[0].strip()
    numbers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
    spans, stops = list(learned_spans(rows)), renderer.stop_tokens(chat=True)
    assert (len(spans), too_long) == (len(numbers), 0)
    for number, (before, learned) in zip(numbers, spans, strict=True):
        turn, history = messages[number], messages[:number]
        assert tokenizer.decode(before) in renderings(tokenizer, history, arguments, True)
        prompt = renderer.generation_prompt("", True, as_turns(history))
        assert prompt.tokens == before
        assert [token in stops for token in learned] == [False] * (len(learned) - 1) + [True], tokenizer.decode(learned)
        read = parse_response(prompt.response_format.read(tokenizer, learned, stops))
        calls = tuple(ToolCall(**call["function"]) for call in turn.get("tool_calls", ()))
        thought, _, said = turn["content"].removeprefix("<think>\n").rpartition("\n</think>\n\n")
        if kind == "thinking_off" or (renderer.features.thinking and not renderer.may_think):
            assert "Thought" not in tokenizer.decode(learned)
            expected = "", said, calls, 0
        else:
            expected = turn.get("reasoning_content", thought), said, calls, 0
        found = read.thought or "", read.content, read.tool_calls, read.broken_calls
        assert found == expected, tokenizer.decode(learned)
    return None


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_learned_once_as_it_would_be_generated(tmp_path, name):
    save_tokenizer(tmp_path, name)
    renderer = Renderer(tmp_path)
    refused = {kind: reason for kind in KINDS if (reason := check(renderer, kind, seed=name))}
    assert not refused.keys() & {"plain", "multi_turn", "thinking_off", "thinking_in_content"}
    for kind in refused:  # and only where transformers, too, cannot write some turn in full
        messages = conversation(kind, name)
        ends = [n + 1 for n, each in enumerate(messages) if each["role"] == "assistant"]
        assert not all(is_written_in_full(renderer.tokenizer, messages[:end]) for end in ends), refused[kind]


def is_written_in_full(tokenizer, messages):
    turn = messages[-1]
    parts = [turn["content"], turn.get("reasoning_content", "")]
    names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    for text in renderings(tokenizer, messages, {"enable_thinking": True}, False):
        _, asked, last = text.rpartition(messages[-2]["content"])
        is_a_thought = names and turn["content"] and re.search(r"analysis|to=self", last)
        if asked and all(part in last for part in parts + names) and not is_a_thought:
            return True
    return False


@pytest.fixture
def shown(tmp_path):
    """The sequences of a file's row, with « » round what is learned."""

    def show(name, messages, **arguments):
        save_tokenizer(tmp_path, name)
        renderer = Renderer(tmp_path).styled(None, arguments, thinking=True)
        rows, _ = conversation_rows(renderer, read_messages(messages, "here")[0], chat=True)
        runs = (groupby(zip(row.tokens, row.learn, strict=True), lambda pair: pair[1]) for row in rows)
        decode = renderer.tokenizer.decode
        return ["".join(("«{}»" if on else "{}").format(decode([t for t, _ in run])) for on, run in r) for r in runs]

    return show


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASKS, ANSWERS = said("user", "Q"), said("assistant", "A")
CALLS = said("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}])
USES_A_TOOL = [ASKS, CALLS, said("tool", "R", name="f"), ANSWERS]
THINKS = [ASKS, ANSWERS | {"reasoning_content": "hm"}]
GLM_CALL = "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call><|observation|>"


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("glm4_7", USES_A_TOOL[:2], [f"</think>{GLM_CALL}"]),
        ("glm5", USES_A_TOOL[:2], [f"</think>{GLM_CALL}"]),
        (
            "glm4moe",
            USES_A_TOOL,
            [
                "\n<think></think>\n<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
                "<|observation|>",
                "\n<think></think>\nA<|user|>",
            ],
        ),
        (
            "gptoss",
            USES_A_TOOL,
            [
                ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}<|call|>',
                "<|channel|>final<|message|>A<|return|>",
            ],
        ),
        ("gemma4", USES_A_TOOL, ["<|tool_call>call:f{x:1}<tool_call|><|tool_response>", "A<turn|>"]),
        ("olmo3_instruct", USES_A_TOOL, ["<function_calls>f(x=1)</function_calls></s>", "A</s>"]),
        ("qwen3", [ASKS, ANSWERS] * 2, ["<think>\n\n</think>\n\nA<|im_end|>"] * 2),
        ("mistral_7b_v0_3", [said("system", "S"), ASKS, ANSWERS], [" A</s>"]),
        ("qwen2_5", [ASKS, said("assistant", "B", weight=0), ASKS, ANSWERS | {"weight": 1}], ["A<|im_end|>"]),
        ("qwen3", [ASKS, said("assistant", "B", loss=False), *THINKS], ["<think>\nhm\n</think>\n\nA<|im_end|>"]),
    ],
)
def test_the_very_text_that_is_learned(shown, capsys, name, messages, expected):
    assert re.findall("(?s)«(.*?)»", "".join(shown(name, messages))) == expected
    assert capsys.readouterr().err == ""


def test_the_templates_arguments_say_whether_a_thought_is_learned(shown, capsys):
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert shown("qwen3_5_nothink", THINKS, enable_thinking=True) == [f"{prompt}«hm\n</think>\n\nA<|im_end|>»"]
    unthinking = [f"{prompt}\n</think>\n\n«A<|im_end|>»"]
    assert shown("qwen3_5_think", THINKS, enable_thinking=False) == unthinking
    assert capsys.readouterr().err == ""
    assert shown("qwen3_5_nothink", THINKS) == unthinking
    assert "set train.template_args.enable_thinking=true" in capsys.readouterr().err


def test_a_single_call_is_closed_as_several_are(shown):
    (row,) = shown("deepseek_r1_distill_training", USES_A_TOOL[:2])
    assert row.replace("\uff5c", "|").endswith("<|tool▁call▁end|><|tool▁calls▁end|><|end▁of▁sentence|>»")


def test_turns_share_a_sequence_unless_the_template_rewrites_them(shown):
    assert [len(shown(name, [ASKS, ANSWERS] * 3)) for name in ("llama3", "qwen3")] == [1, 3]


@pytest.mark.parametrize(
    ("name", "written", "stored"),
    [
        ("gptoss", "<|channel|>final<|message|>shipping<|return|>", "shipping"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>8<|return|>",
            "<think>7</think>8",
        ),
        ("gptoss", "<|channel|>analysis<|message|>7", "<think>7"),
        ("gemma4", "<|channel>thought\n7<channel|>8<turn|>", "<think>\n7</think>8"),
        ("mistral_medium_3_5", "[THINK]7[/THINK]8</s>", "<think>7</think>8"),
    ],
)
def test_a_response_is_stored_in_one_spelling(tmp_path, name, written, stored):
    tokenizer, renderer = save_tokenizer(tmp_path, name), Renderer(tmp_path)
    form = renderer.generation_prompt("Q", chat=True).response_format
    assert form.read(tokenizer, renderer.encode_more(written), renderer.stop_tokens(chat=True)) == stored
