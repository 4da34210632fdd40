"""What a chat template shows and how it marks a turn's parts, found by rendering probe turns. It knows no family."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, takewhile
from typing import Any

from tf_train.data.conversations import REASONING, TOOLS, Message
from tf_train.errors import UserError
from tf_train.prompting.calls import PROBE_ID, PROBE_KEYS, PROBE_NAMES, TAG, CallSyntax
from tf_train.prompting.chat_template import ChatTemplate
from tf_train.prompting.responses import THOUGHT_CLOSES, THOUGHT_OPENS, Marks

_ASKED, _ANSWER, _THOUGHT, _LATER = "zq_asked", "zq_answer", "zq_thought", "zq_later"
_PROPERTIES = {key: {"type": "string", "description": "A text"} for key in PROBE_KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": _PARAMETERS}}
    for name in PROBE_NAMES
]
_QUESTION: Message = {"role": "user", "content": _ASKED}
_WITH_TOOLS: Message = _QUESTION | {TOOLS: _TOOLS}
_ANSWERED: Message = {"role": "assistant", "content": _ANSWER}
_RESULT: Message = {"role": "tool", "content": _LATER, "name": PROBE_NAMES[0], "tool_call_id": PROBE_ID}
# The names that templates give to the switch for thinking, each with its values for on and off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
    ("thinking_budget", -1, 0),
)
_NAMES_A_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_CLOSING = re.compile(r"/|(?<![a-z])end(?![a-z])", re.IGNORECASE)


def _calling(calls: Sequence[tuple[str, dict[str, Any]]]) -> Message:
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"id": PROBE_ID, "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": listed}


_CALLED = _calling([(PROBE_NAMES[0], {PROBE_KEYS[0]: _ANSWER})])


@dataclass(frozen=True)
class Ending:
    token: int | None = None  # at which generation stops
    written: str = ""  # from there to the end of a finished conversation. Empty if that token only opens the next turn


class TemplateFeatures:
    def __init__(self, template: ChatTemplate, tokenizer: Any, stop_tokens: Sequence[int | None]) -> None:
        """`stop_tokens` are those that the model declares."""
        self._template, self._tokenizer, self._stop_tokens = template, tokenizer, stop_tokens

    @property
    def _source(self) -> str:
        return str(self._tokenizer.chat_template or "")

    @cached_property
    def system(self) -> bool:
        return _LATER in self._render([{"role": "system", "content": _LATER}, _QUESTION], True)

    @cached_property
    def tools(self) -> bool:
        return PROBE_NAMES[1] in self._render([_WITH_TOOLS], True)

    @cached_property
    def tool_calls(self) -> bool:
        return _ANSWER in self._after([_WITH_TOOLS, _CALLED], False)

    @cached_property
    def tool_results(self) -> bool:
        return _LATER in self._after([_WITH_TOOLS, _CALLED, _RESULT], True)

    @property
    def thinking(self) -> bool:
        return self._thought is not None

    @property
    def thinking_on(self) -> dict[str, Any] | None:
        return self._switch[0] if self._switch else {} if self.thinking else None

    @property
    def thinking_off(self) -> dict[str, Any] | None:
        return self._switch[1] if self._switch else None

    @cached_property
    def _switch(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        for name, on, off in _SWITCHES:
            # A template that only prints the value would take any word.
            is_known = name in self._source and (
                not isinstance(off, str) or re.search(f"['\"]{off}['\"]", self._source)
            )
            prompts = {self._render([_QUESTION], True, {name: value}) for value in (on, off) if is_known}
            if len(prompts - {""}) == 2:
                return {name: on}, {name: off}
        return None

    @cached_property
    def marks(self) -> Marks:
        opens, closes = self._thought or self._named_pair(self._added.values()) or (Marks.opens, Marks.closes)
        bare = Marks(opens, closes)
        before, _, after = bare.without_empty_thought(self._turn(_ANSWERED)).partition(_ANSWER)
        trail = after.removesuffix(self.answer_ending.written) if self.answer_ending.written else ""
        lead = before.removeprefix(opens.strip())
        return Marks(opens, closes, lead, trail, CallSyntax.of(lambda calls: self._calls_text(calls, bare)))

    def _calls_text(self, calls: Sequence[tuple[str, dict[str, Any]]], marks: Marks) -> str:
        turn = _calling(calls)
        return self.without_ending(marks.without_empty_thought(self._turn(turn)), turn).strip()

    def calling_text(self, turn: Message) -> str:
        """A turn with calls and no thought, from its header to its ending. Empty if the template refuses it."""
        return self.without_ending(self.marks.without_empty_thought(self._turn(turn)), turn)

    def without_ending(self, text: str, turn: Message) -> str:
        """`text` is the end of a conversation that finishes with that turn."""
        ending = self.call_ending if "tool_calls" in turn else self.answer_ending
        if len(turn.get("tool_calls", ())) == 1 and text and not text.endswith(ending.written):
            text += self._rest_of_one_call
        if ending.token is None or not ending.written or text.endswith(ending.written):
            return text.removesuffix(ending.written)
        return text.rsplit(self._added[ending.token], 1)[0]

    @cached_property
    def answer_ending(self) -> Ending:
        final = self._after([_QUESTION, _ANSWERED], False).partition(_ANSWER)[2]
        going_on = self._after([_QUESTION, _ANSWERED, {"role": "user", "content": _LATER}], True)
        return self._ending(final, going_on.partition(_ANSWER)[2].partition(_LATER)[0])

    @cached_property
    def call_ending(self) -> Ending:
        final = self._after([_WITH_TOOLS, _CALLED], False).rpartition(_ANSWER)[2]
        written = self.answer_ending.written
        if not self.tool_calls or (written and (final + self._rest_of_one_call).endswith(written)):
            return self.answer_ending
        going_on = self._after([_WITH_TOOLS, _CALLED, _RESULT], True).partition(_LATER)[0].rpartition(_ANSWER)[2]
        if self.answer_ending.written:  # so this template closes a last turn, and its last token does that
            token = next(reversed(self._added_in(final)), None)
            return self.answer_ending if token is None else Ending(token, final[final.rindex(self._added[token]) :])
        return self._ending("", going_on.removeprefix(final))

    @cached_property
    def _rest_of_one_call(self) -> str:
        """What follows the last of several calls, and not a single one: DeepSeek-R1's leaves such a turn open."""
        turns = (_calling([(name, {}) for name in names]) for names in (PROBE_NAMES[1:], PROBE_NAMES))
        one, two = (self._after([_WITH_TOOLS, turn], False).rpartition(PROBE_NAMES[1])[2] for turn in turns)
        return two.removeprefix(one) if one and two.startswith(one) else ""

    def _ending(self, final: str, going_on: str) -> Ending:
        """From what follows a turn's text in a finished conversation, and in one that goes on."""
        written = self._added_in(final)
        always = [token for token, _ in takewhile(lambda p: p[0] == p[1], zip(written, self._added_in(going_on)))]  # noqa: B905
        in_turn = self._thought[1] if self._thought else ""
        others = [token for token in written or self._added_in(going_on) if self._added[token] not in in_turn]
        token = next(iter([token for token in always if token in self._stop_tokens] or others), None)
        return Ending(token, final[final.index(self._added[token]) :] if token in written else "")

    @cached_property
    def _added(self) -> dict[int, str]:
        added = self._tokenizer.added_tokens_decoder.items()
        return {token: each.content for token, each in added if each.content.strip()}

    def _added_in(self, text: str) -> list[int]:
        return [token for token in self._tokenizer.encode(text, add_special_tokens=False) if token in self._added]

    def _turn(self, message: Message) -> str:
        """As the template writes it after a first question, from its header to the end."""
        text = self._after([_WITH_TOOLS if "tool_calls" in message else _QUESTION, message], False)
        return text.partition(self._header)[2] if self._header else text

    @property
    def _on(self) -> dict[str, Any]:
        return self._switch[0] if self._switch else {}

    def repeats_the_header(self, text: str) -> bool:
        """Whether a text begins with what opens a turn, which is a prompt's to write."""
        opening = self._header.removeprefix(self.answer_ending.written).strip()
        return bool(opening) and text.lstrip().startswith(opening)

    @cached_property
    def _header(self) -> str:
        """From the end of a question to where the model's own text begins, even if the prompt opens a thought."""
        texts = [self._after([_QUESTION], True), self._after([_QUESTION, _ANSWERED], False)]
        header = "".join(_shared(*map(_pieces, texts)))
        last = [each for each in re.finditer(TAG, header) if _NAMES_A_THOUGHT.search(each[0])]
        return header[: last[0].start()] if last else header

    @cached_property
    def _thought(self) -> tuple[str, str] | None:
        """What opens one and what closes it, with the space that the template puts round them."""
        for message in (_ANSWERED, _CALLED):  # some keep a thought only before a call
            opens, found, after = self._turn(message | {REASONING[0]: _THOUGHT}).partition(_THOUGHT)
            if found and opens.strip():
                rest = "".join(reversed(_shared(_pieces(after)[::-1], _pieces(self._turn(message))[::-1])))
                closes = after.removesuffix(rest)
                if not closes.strip():  # a turn without a thought has an empty one
                    closes = next(iter(re.findall(rf"^\s*(?:{TAG})\s*", after)), "")
                if closes:
                    return opens, closes
        if THOUGHT_CLOSES in self._source or self._after([_QUESTION], True).rstrip().endswith(THOUGHT_OPENS):
            return Marks.opens, Marks.closes
        tags = re.findall(TAG, self._source)
        return self._named_pair(tags) or self._stripped_pair(tags)

    def _named_pair(self, tags: Any) -> tuple[str, str] | None:
        named = _pairs([tag for tag in tags if _NAMES_A_THOUGHT.search(tag)])
        pair = next((each for each in named if _CLOSING.search(each[1]) and not _CLOSING.search(each[0])), None)
        return (Marks.opens, Marks.closes) if pair == (THOUGHT_OPENS, THOUGHT_CLOSES) else pair

    def _stripped_pair(self, tags: Sequence[str]) -> tuple[str, str] | None:
        """Marks that the template never writes, but between which it removes the text of an earlier turn."""
        for opens, closes in _pairs(tags) if _NAMES_A_THOUGHT.search(self._source) else ():
            earlier = _ANSWERED | {"content": f"{_LATER}{opens}{_THOUGHT}{closes}{_ANSWER}"}
            if _LATER + _ANSWER in self._after([_QUESTION, earlier, _QUESTION], True):
                return f"{opens}thought\n", f"\n{closes}"  # marks that name no thought open a channel, which does
        return None

    def _after(self, messages: Sequence[Message], open_turn: bool) -> str:
        return self._render(messages, open_turn, self._on).partition(_ASKED)[2]

    def _render(self, messages: Sequence[Message], open_turn: bool, arguments: Mapping[str, Any] | None = None) -> str:
        """Empty if the template refuses it."""
        with suppress(UserError):
            if self._source:
                return self._template.render(messages, open_turn, arguments or {})
        return ""


def _pieces(text: str) -> list[str]:
    return re.findall(rf"{TAG}|\w+|.", text, re.DOTALL)


def _shared(one: Sequence[str], other: Sequence[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _pairs(tags: Sequence[str]) -> list[tuple[str, str]]:
    """Those that differ only as an opening and its closing do."""
    words = {tag: re.sub(r"start|begin|end|[\W_]", "", tag.lower()) for tag in tags}
    return [(one, other) for one, other in permutations(words, 2) if words[one] == words[other]]
