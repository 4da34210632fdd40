"""Messages through a model's chat template: spelt as it takes them, and with a warning for what it leaves out."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache, cached_property
from typing import Any

import jinja2

from tf_train.data.conversations import NULL_CONTENT, REASONING, TOOLS, UNLEARNED, Message
from tf_train.data.table import parsed
from tf_train.errors import UserError, first_line
from tf_train.terminal import warn

# Some templates print today's date, which would give each day's checkpoints another prompt.
_TEMPLATE_DATE = date(2025, 1, 1)
_FIELDS = {TOOLS: "'tools'", "tool_calls": "'tool_calls'"} | {name: f"'{name}'" for name in REASONING}
_ROLES = {"system": "the system turn", "developer": "the developer turn", "tool": "the tools' results"}
_PROBE_ARGUMENTS = '{"a": 1}'
_PROBE_QUESTION: Message = {"role": "user", "content": "zq_asked"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, model: str) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._is_shown: dict[tuple[str, bool], bool] = {}
        self.warn_once = cache(warn)

    def render(self, messages: Sequence[Message], open_turn: bool, arguments: Mapping[str, Any]) -> str:
        tools = next(({"tools": each[TOOLS]} for each in messages if TOOLS in each), {})
        return self._apply(list(map(self._spelt, messages)), open_turn, {**arguments, **tools})

    def warn_of_unshown(self, messages: Sequence[Message], chat: bool, arguments: Mapping[str, Any]) -> None:
        """Each part is tried once, in the first conversation that has it."""
        parts = [name for name in _FIELDS if any(name in each for each in messages)]
        parts += [role for role in _ROLES if chat and any(each["role"] == role for each in messages)]
        for part in parts:
            if (part, chat) not in self._is_shown:
                self._is_shown[part, chat] = chat and self._shows(part, messages, arguments)
                if not self._is_shown[part, chat]:
                    cause = "its chat template leaves that out" if chat else "no chat template is used"
                    name = (_FIELDS | _ROLES)[part]
                    warn(f"the model will not see {name}, since {cause}. To show it, write it into a turn's text.")

    def _shows(self, part: str, messages: Sequence[Message], arguments: Mapping[str, Any]) -> bool:
        """Whether a field, or the text of a role, makes any difference."""
        if part in _ROLES:
            other = [each | {"content": f"{each['content']}?"} if each["role"] == part else each for each in messages]
        else:
            other = [_without(each, part) for each in messages]
        open_turn = messages[-1]["role"] != "assistant"
        text = self.render(messages, open_turn, arguments)
        try:
            return text != self.render(other, open_turn, arguments)
        except UserError:  # so it needs that part
            return True

    def _apply(self, messages: list[Message], open_turn: bool, arguments: Mapping[str, Any]) -> str:
        source = _on_a_fixed_date(self._tokenizer.get_chat_template(tools=arguments.get("tools")))
        ours = {"tokenize": False, "add_generation_prompt": open_turn, "chat_template": source}
        try:
            return self._tokenizer.apply_chat_template(messages, **{**arguments, **ours})
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the chat template of {self._model} refuses a conversation: {first_line(error)}") from None

    def _spelt(self, message: Message) -> Message:
        spelt = {name: value for name, value in message.items() if name not in (TOOLS, NULL_CONTENT, UNLEARNED)}
        if (field := next((name for name in REASONING if name in message), None)) and self._reasoning_field:
            spelt[self._reasoning_field] = message[field]
        if self._takes_only_parts:
            spelt["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message:
            spelt["tool_calls"] = [
                call | {"function": self._function(call["function"])} for call in spelt["tool_calls"]
            ]
            if (NULL_CONTENT in message and self._takes_null_content) or (not message["content"] and self._needs_null):
                spelt["content"] = None
        return spelt

    def _function(self, function: Mapping[str, Any]) -> dict[str, Any]:
        """OpenAI writes a call's arguments as a text, which many templates would put in quotes again."""
        arguments = function["arguments"]
        if not self._takes_text_arguments:
            arguments = parsed(arguments)
        elif not self._takes_object_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**function, "arguments": arguments}

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The name under which it reads a thought."""
        turn: Message = {"role": "assistant", "content": "A"}
        texts = {name: self._probed([_PROBE_QUESTION, turn | {name: "zq_thought"}]) for name in REASONING}
        return next((name for name, text in texts.items() if "zq_thought" in text), None)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """As those of some vision models, which leave out a content that is a text."""
        said = _PROBE_QUESTION["content"]
        in_parts = _PROBE_QUESTION | {"content": [{"type": "text", "text": said}]}
        return said not in self._probed([_PROBE_QUESTION]) and said in self._probed([in_parts])

    @cached_property
    def _takes_null_content(self) -> bool:
        """Others fail on it, or print the word None."""
        texts = [self._probe(None, arguments) for arguments in ({"a": 1}, _PROBE_ARGUMENTS)]
        return any(text and "None" not in text for text in texts)

    @cached_property
    def _needs_null(self) -> bool:
        """Whether it leaves out the calls of a turn whose content is an empty text."""
        spellings = ({"a": 1}, _PROBE_ARGUMENTS)
        shown = [any("look_up" in self._probe(content, each) for each in spellings) for content in ("", None)]
        return shown == [False, True]

    @cached_property
    def _takes_text_arguments(self) -> bool:
        return any(_PROBE_ARGUMENTS in self._probe(content, _PROBE_ARGUMENTS) for content in ("", None))

    @cached_property
    def _takes_object_arguments(self) -> bool:
        return any("look_up" in self._probe(content, {"a": 1}) for content in ("", None))

    def _probe(self, content: str | None, arguments: object) -> str:
        """A conversation with a tool call."""
        call = {"id": "call12345", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
        return self._probed([_PROBE_QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}])

    def _probed(self, messages: list[Message]) -> str:
        """Empty if the template refuses them."""
        try:
            return self._apply(messages, False, {})
        except UserError:
            return ""


@cache
def _on_a_fixed_date(source: str) -> str:
    """Newer versions of transformers give a template only plain data, and so no clock of ours."""
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: found[1] + _TEMPLATE_DATE.strftime(found[2]) + found[1], source)


def _without(message: Message, field: str) -> Message:
    if field == "tool_calls" and field in message:  # without any, the turn's content would be spelt otherwise too
        return message | {field: [call | {"function": call["function"] | {"name": "?"}} for call in message[field]]}
    return {name: value for name, value in message.items() if name != field}
