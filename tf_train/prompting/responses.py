"""From generated tokens to the text that is stored, graded and rewarded.

That text has one spelling, whatever a model's own marks are, so that it can be graded again without the model:

    <think>a thought</think>what is said<tool_call>{"name": ..., "arguments": {...}}</tool_call>
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tf_train.prompting.calls import CALL_CLOSES, CALL_OPENS, TAG, CallSyntax, ToolCall, loosely

THOUGHT_OPENS, THOUGHT_CLOSES = "<think>", "</think>"
_STORED_MARKS = (THOUGHT_OPENS, THOUGHT_CLOSES, CALL_OPENS, CALL_CLOSES)
# <think>, [THINK], <|begin_of_thought|>, <|channel|>analysis and their like.
_OPENING = r"(?i:[<\[◁](?!\|?(end|no))[|\w:]*(think|thought|reason)\w*\|?[>\]▷]|<\|channel\|?>\s*(thought|analysis))"


@dataclass(frozen=True)
class Response:
    thought: str | None  # None if it opens none
    thought_closed: bool
    content: str  # outside its thought and its calls
    tool_calls: tuple[ToolCall, ...] = ()
    broken_calls: int = 0  # those that it begins, and that cannot be read


def parse_response(stored: str) -> Response:
    said = after_thought(stored)
    thought = None if said == stored else stored.removesuffix(said or "")
    thought = thought and thought.replace(THOUGHT_OPENS, "").replace(THOUGHT_CLOSES, "").strip()
    parts = list(CallSyntax().split(said or ""))
    content = "".join(part for part in parts if isinstance(part, str)).strip()
    calls = tuple(part for part in parts if isinstance(part, ToolCall))
    return Response(thought, said not in (None, stored), content, calls, parts.count(None))


@dataclass(frozen=True)
class Marks:
    """What a model writes round the parts of its turn, with the space that its template puts there."""

    opens: str = f"{THOUGHT_OPENS}\n"  # a thought
    closes: str = f"\n{THOUGHT_CLOSES}\n\n"
    lead: str = ""  # before what it says
    trail: str = ""  # after that, and before the token that ends the turn
    calls: CallSyntax | None = None

    @property
    def respells_text(self) -> bool:
        """Whether even a response with no call is stored in other marks than the model's."""
        thought = self.opens.strip(), self.closes.strip()
        return thought != (THOUGHT_OPENS, THOUGHT_CLOSES) or bool((self.lead + self.trail).strip())

    @property
    def respells_calls(self) -> bool:
        return self.calls not in (None, CallSyntax())

    def opens_a_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opens.strip())

    def closes_a_thought(self, prompt: str) -> bool:
        """A turn's header may end as a thought does, where the thought is a message of its own."""
        return not self.lead.strip() and prompt.rstrip().endswith(self.closes.strip())

    def with_empty_thought(self, prompt: str) -> str:
        """A prompt that opens a thought, with that closed, so that the answer comes next."""
        return prompt.rstrip() + self.opens[len(self.opens.rstrip()) :] + self.closes

    def without_empty_thought(self, turn: str) -> str:
        return re.sub(rf"\A\s*(?:{loosely(self.opens)})?\s*{loosely(self.closes)}\s*", "", turn)

    def as_stored(self, written: str, text_arguments: Collection[str] = ()) -> str:
        if self.respells_text:
            # A closing may also part two other messages, and an opening with no closing is a thought that is cut off.
            thought = rf"(?s)\s*{loosely(self.opens)}(.*?)(?:({loosely(self.closes)})|\Z)"
            written = re.sub(thought, lambda m: THOUGHT_OPENS + m[1] + THOUGHT_CLOSES * bool(m[2]), written)
        if (said := after_thought(written)) is None:
            return written
        thought_part = written.removesuffix(said)
        parts = self.calls.split(said, text_arguments) if self.calls and self.respells_calls else [said]
        spelled = (self._bare(each) if isinstance(each, str) else str(each or CALL_OPENS) for each in parts)
        return thought_part + "".join(spelled)

    def _bare(self, said: str) -> str:
        if not self.respells_text:
            return said
        if not self.lead.strip():
            said = said.replace(self.closes.strip(), THOUGHT_CLOSES)  # of a thought that it never opened
        tags = re.findall(TAG, self.lead)
        # Between a header's tags, a model may name another channel or a format.
        lead = rf"{loosely(tags[0])}.{{0,64}}?{loosely(tags[-1])}" if len(tags) > 1 else loosely(self.lead)
        lead = re.sub(r"(?<==)\w+", r"\\w+", lead)  # or address another than the user
        for mark, gap in ((loosely(self.closes), "\n"), (lead and rf" ?{lead}", ""), (loosely(self.trail), "")):
            said = re.sub(mark, gap, said) if mark and mark != loosely(THOUGHT_CLOSES) else said
        return said


@dataclass(frozen=True)
class ResponseFormat:
    """How the response to one prompt is read."""

    stop_texts: Sequence[str] = ()  # these end it wherever they stand, so an engine may stop at them
    stops_after_thought: Sequence[str] = ()  # a reasoning model may write these while it thinks
    in_thought: bool = False  # the prompt has opened one
    marks: Marks | None = None  # the model's own, where they are not those that are stored
    text_arguments: Sequence[str] = ()  # as in `CallSyntax.split`

    def read(self, tokenizer: Any, tokens: Sequence[int], stop_tokens: Collection[int]) -> str:
        return self.complete(self.decode(tokenizer, tokens, stop_tokens))[0]

    def decode(self, tokenizer: Any, tokens: Sequence[int], stop_tokens: Collection[int]) -> str:
        """As `decode_response`, in the stored spelling."""
        if not self.marks:
            return decode_response(tokenizer, tokens, stop_tokens, self.stop_texts)
        special, own = special_tokens(tokenizer), _tokens_in_marks(tokenizer, self.marks)
        written = tokenizer.decode([t for t in tokens if t not in stop_tokens and (t in own or t not in special)])
        stored = self.marks.as_stored(self.marks.opens.strip() * self.in_thought + written, self.text_arguments)
        for token in own:
            if special[token] not in _STORED_MARKS:
                stored = stored.replace(special[token], "")
        return _up_to_stop(stored.removeprefix(THOUGHT_OPENS * self.in_thought), self.stop_texts)

    def complete(self, decoded: str) -> tuple[str, bool]:
        """The response, from what `decode` gave, and whether a stop text after its thought ended it."""
        # With the template's opening, a stored response shows by itself whether its thought was closed.
        text = f"{THOUGHT_OPENS}\n{decoded}" if self.in_thought else decoded
        answer = (after_thought(text) or "").lstrip()
        kept = _up_to_stop(answer, self.stops_after_thought)
        return text.removesuffix(answer) + kept, kept != answer


def decode_response(
    tokenizer: Any, tokens: Sequence[int], stop_tokens: Collection[int], stop_texts: Sequence[str]
) -> str:
    """The part of reading a response that needs nothing of its prompt, and that an engine does.

    Special tokens are left out, but for those round a thought or a call, which a grader must see.
    """
    special = special_tokens(tokenizer)
    kept = [t for t in tokens if t not in stop_tokens and (t not in special or special[t] in _STORED_MARKS)]
    return _up_to_stop(tokenizer.decode(kept), stop_texts)


@lru_cache(maxsize=4)
def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token: each.content for token, each in tokenizer.added_tokens_decoder.items() if each.special}


@lru_cache(maxsize=8)
def _tokens_in_marks(tokenizer: Any, marks: Marks) -> set[int]:
    texts = repr(marks) + "".join(_STORED_MARKS)
    return {token for token, text in special_tokens(tokenizer).items() if text in texts}


def _up_to_stop(text: str, stop_texts: Sequence[str]) -> str:
    for stop in stop_texts:
        text = text.partition(stop)[0]
    return text


def has_thought(prompt_end: str, response: str) -> bool:
    """Whether a response is or holds a thought, in any model's marks. Both texts keep their special tokens."""
    opens = re.search(rf"{_OPENING}\s*$", prompt_end) or re.match(rf"\s*{_OPENING}", response)
    return bool(opens) or THOUGHT_OPENS in response or THOUGHT_CLOSES in response


def after_thought(response: str) -> str | None:
    """What a reasoning model says once it has thought. None if the thought never closes."""
    said = response.rpartition(THOUGHT_CLOSES)[2]
    return None if THOUGHT_OPENS in said else said
