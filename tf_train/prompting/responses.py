"""From generated tokens to the text that is stored, graded and rewarded."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

THOUGHT_OPENS, THOUGHT_CLOSES = "<think>", "</think>"
# <think>, [THINK], <|begin_of_thought|>, <|channel|>analysis and their like.
_OPENING = r"(?i:[<\[◁](?!\|?(end|no))[|\w:]*(think|thought|reason)\w*\|?[>\]▷]|<\|channel\|?>\s*(thought|analysis))"


@dataclass(frozen=True)
class ResponseFormat:
    """How the response to one prompt is read."""

    stop_texts: Sequence[str] = ()  # these end it wherever they stand, so an engine may stop at them
    stops_after_thought: Sequence[str] = ()  # a reasoning model may write these while it thinks
    in_thought: bool = False  # the prompt has opened one

    def read(self, tokenizer: Any, tokens: Sequence[int], stop_tokens: Collection[int]) -> str:
        return self.complete(decode_response(tokenizer, tokens, stop_tokens, self.stop_texts))[0]

    def complete(self, decoded: str) -> tuple[str, bool]:
        """The response, from what `decode_response` gave, and whether a stop text after its thought ended it."""
        # With the template's opening, a stored response shows by itself whether its thought was closed.
        text = f"{THOUGHT_OPENS}\n{decoded}" if self.in_thought else decoded
        answer = (after_thought(text) or "").lstrip()
        kept = up_to_stop(answer, self.stops_after_thought)
        return text.removesuffix(answer) + kept, kept != answer


def decode_response(
    tokenizer: Any, tokens: Sequence[int], stop_tokens: Collection[int], stop_texts: Sequence[str]
) -> str:
    """The part of reading a response that needs nothing of its prompt, and that an engine does."""
    spoken = [token for token in tokens if token not in stop_tokens]
    return up_to_stop(_decode_with_thought_marks(tokenizer, spoken), stop_texts)


def _decode_with_thought_marks(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Without special tokens, but for those round a thought, which the grader must see."""
    runs = groupby(tokens, _thought_marks(tokenizer).__contains__)
    return "".join(tokenizer.decode(list(run), skip_special_tokens=not is_mark) for is_mark, run in runs)


@lru_cache(maxsize=4)
def _thought_marks(tokenizer: Any) -> set[int]:
    added = tokenizer.added_tokens_decoder.items()
    return {token for token, each in added if each.special and each.content in (THOUGHT_OPENS, THOUGHT_CLOSES)}


def up_to_stop(text: str, stop_texts: Sequence[str]) -> str:
    for stop in stop_texts:
        text = text.partition(stop)[0]
    return text


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(THOUGHT_OPENS)


def has_thought(prompt_end: str, response: str) -> bool:
    """Whether a response is or holds a thought, in any model's marks. Both texts keep their special tokens."""
    opens = re.search(rf"{_OPENING}\s*$", prompt_end) or re.match(rf"\s*{_OPENING}", response)
    return bool(opens) or THOUGHT_OPENS in response or THOUGHT_CLOSES in response


def with_empty_thought(prompt: str) -> str:
    """A prompt that opens a thought, with that closed, so that the answer comes next."""
    return f"{prompt.rstrip()}\n\n{THOUGHT_CLOSES}\n\n"


def after_thought(response: str) -> str | None:
    """What a reasoning model says once it has thought. None if the thought never closes."""
    said = response.rpartition(THOUGHT_CLOSES)[2]
    return None if THOUGHT_OPENS in said else said
