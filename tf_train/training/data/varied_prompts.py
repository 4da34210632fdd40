"""General prompts that a chat model writes itself, from a conversation that stops within a turn (Xu et al. 2024).

A prompt's number decides its kind, its first words and its seeds, so any first N of them are a fair mix.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from tf_train.data.conversations import TOOLS, Message, as_turns
from tf_train.digest import derive_seed
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Decoding, Generation, Prompt

MOST_TOKENS = 512  # of a whole prompt, beside what a template adds to every one
_SENTENCE_TOKENS, _REQUEST_TOKENS = 24, 64
_KINDS = ("short", "language", "short", "request", "short", "system", "short", "turns", "short", "tools")
_SENTENCE_END = re.compile(r"[.!?]+(?!\S)|[。\uff01\uff1f]")
_MARK = "zq_written"

Generate = Callable[[Sequence[Prompt], Decoding], list[Generation]]


@dataclass(frozen=True)
class GeneralPrompt:
    text: str  # the user's last turn
    tokens: list[int]


@dataclass
class _Conversation:
    number: int
    renderer: Renderer  # with thinking on or off
    openings: list[Message]  # each turn's content is its first words
    written: list[Message] = field(default_factory=list)


def write_prompts(numbers: Sequence[int], renderer: Renderer, generate: Generate, seed: str) -> list[GeneralPrompt]:
    conversations = [_conversation(number, renderer) for number in numbers]
    while unfinished := [each for each in conversations if len(each.written) < len(each.openings)]:
        asked: dict[Decoding, list[tuple[_Conversation, Prompt]]] = {}
        for each in unfinished:
            tokens, decoding = _next_turn(each)
            request = Prompt(tokens, derive_seed(seed, "prompt", each.number, len(each.written)))
            asked.setdefault(decoding, []).append((each, request))
        for decoding, own in asked.items():
            for (each, _), reply in zip(own, generate([request for _, request in own], decoding), strict=True):
                _add_turn(each, reply)
    return [_prompt(each) for each in conversations]


@cache
def _first_words() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def _conversation(number: int, renderer: Renderer) -> _Conversation:
    has, words = renderer.features, _first_words()
    lacking = {"system": not has.system, "tools": not has.tools}
    kinds = ["short" if lacking.get(kind) else kind for kind in _KINDS]
    rounds, place = divmod(number, len(kinds))
    kind = kinds[place]
    nth = rounds * kinds.count(kind) + Counter(kinds[:place])[kind]

    def turn(role: str, choices: Sequence[str], part: str = "") -> Message:
        """Every choice has its turn before any comes again."""
        return {"role": role, "content": sorted(choices, key=lambda e: derive_seed(kind, part, e))[nth % len(choices)]}

    openings = [turn("user", {"language": words["languages"], "request": [""]}.get(kind, words["openers"]))]
    if kind == "system":
        openings.insert(0, turn("system", words["system"]))
    elif kind == "turns":
        openings[:0] = [turn("user", words["openers"], "earlier"), turn("assistant", [""])]
    elif kind == "tools":
        names = [list(words["tools"])[(nth + more) % len(words["tools"])] for more in (0, 1)]
        needs_one = nth % 3 < 2
        asks = turn("user", words["tools"][names[nth % 2]][2]) if needs_one else openings[0]
        openings = [asks | {TOOLS: [_tool(name, *words["tools"][name][:2]) for name in names]}]
    switch = has.thinking_on if derive_seed("thinking", number) % 2 else has.thinking_off
    return _Conversation(number, renderer.styled(None, switch or {}, thinking=True), openings)


def _tool(name: str, does: str, argument: str) -> dict[str, Any]:
    properties = {argument: {"type": "string", "description": f"The {argument}"}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": does, "parameters": parameters}}


def _next_turn(conversation: _Conversation) -> tuple[list[int], Decoding]:
    renderer, written = conversation.renderer, conversation.written
    turn, room = conversation.openings[len(written)], renderer.context_length // 8
    decoding = Decoding(min(_SENTENCE_TOKENS, room), temperature=1.0, stop_tokens=renderer.stop_tokens(chat=True))
    if turn["role"] == "assistant":
        return renderer.without_thinking().generation_prompt("", True, as_turns(written)).tokens, decoding
    question = [{"role": "user", "content": "Q"}] * (turn["role"] == "system")
    messages = [*written, turn | {"content": _MARK}, *question]
    before, _, after = renderer.prompt_text("", True, as_turns(messages)).partition(_MARK)
    # A turn ends with a special token or, as Llama 2's [/INST] does, with plain text.
    added = renderer.tokenizer.added_tokens_decoder
    decoding = replace(
        decoding,
        max_tokens=decoding.max_tokens if turn["content"] else min(_REQUEST_TOKENS, room),
        stop_tokens=(*decoding.stop_tokens, *(token for token in renderer.encode_more(after) if token in added)),
        stop_texts=tuple(after.strip().splitlines()[:1]),
    )
    return renderer.encode((before + turn["content"]).rstrip(" ")), decoding


def _add_turn(conversation: _Conversation, reply: Generation) -> None:
    """But for a long request, it is cut after one sentence or two."""
    turn, renderer = conversation.openings[len(conversation.written)], conversation.renderer
    # Decoded alone, a reply of a SentencePiece model loses the space that it starts with.
    has_gap = (renderer.token_text(reply.tokens[0]) or "").startswith("\u2581")
    rest = f" {reply.text.lstrip()}" if has_gap else reply.text
    if turn["content"] or turn["role"] == "assistant":
        ends = [found.end() for found in _SENTENCE_END.finditer(rest)][: 1 + conversation.number // len(_KINDS) % 2]
        rest = rest[: ends[-1]] if ends else rest
    conversation.written.append(turn | {"content": renderer.escape_special_tokens((turn["content"] + rest).strip())})


def _prompt(conversation: _Conversation) -> GeneralPrompt:
    tokens = conversation.renderer.generation_prompt("", True, as_turns(conversation.written)).tokens
    return GeneralPrompt(conversation.written[-1]["content"], tokens)
