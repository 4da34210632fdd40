"""Messages, as OpenAI, transformers and ShareGPT write them, in the one form that a chat template is given."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tf_train.data.table import is_blank, parsed
from tf_train.errors import UserError

Message = dict[str, Any]  # a role, a text as its content, and any of the fields below
# Each turn is a role, its text and, if it has more fields, those in JSON. A last turn of the assistant's is left open.
Turns = tuple[tuple[str, ...], ...]

REASONING = ("reasoning_content", "reasoning", "thinking")
TOOLS = "available_tools"  # ours: the first message carries the row's tools
NULL_CONTENT = "content_is_null"  # ours: some templates tell null from an empty text
UNLEARNED = "is_unlearned"  # ours: SFT only reads this turn of the assistant's

_LOSS_FLAGS = ("weight", "loss", "loss_mask", "train")  # OpenAI's, ms-swift's, VERL's and Axolotl's
_LABELS = ("name", "tool_call_id")
_FIELDS = ("tool_calls", *REASONING, *_LABELS)
_READ = {"role", "from", "content", "value", "function_call", *_FIELDS}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_turns(messages: list[Any], where: str) -> Turns:
    return as_turns(read_messages(messages, where)[0])


def read_messages(items: list[Any], where: str) -> tuple[list[Message], set[str]]:
    """The messages, and the names of their fields that are not passed on."""
    messages, unread = [], set[str]()
    for item in map(parsed, items):
        fields = {str(key).lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
        messages.append(_message(fields, where))
        flags = {name: on for name in _LOSS_FLAGS if (on := _as_flag(fields.get(name))) is not None}
        if messages[-1]["role"] == "assistant" and not all(flags.values()):
            messages[-1][UNLEARNED] = True
        unread.update(name for name in fields.keys() - _READ - flags.keys() if not is_blank(fields[name]))
    return messages, unread


def _as_flag(cell: object) -> bool | None:
    """None unless it is true, false, 0 or 1, in any file's spelling."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(str(cell).lower())


def learned_turns(messages: Sequence[Message], given: int = 0) -> list[int]:
    """The places of the assistant's turns that SFT learns, past the `given` ones. The very first has no prompt."""
    return [
        number
        for number, each in enumerate(messages)
        if number >= max(1, given) and each["role"] == "assistant" and UNLEARNED not in each
        if each["content"].strip() or "tool_calls" in each
    ]


def without_thought(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING}


def is_message(item: object) -> bool:
    return isinstance(item, dict) and any(str(key).lower() in ("role", "from") for key in item)


def _message(fields: Mapping[str, Any], where: str) -> Message:
    speaker = fields.get("role") or fields.get("from")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    more = {name: fields[name] for name in _FIELDS if not is_blank(fields.get(name))}
    if str(speaker).lower() == "function_call":
        more["tool_calls"], content = content, ""
    elif fields.get("function_call"):
        more.setdefault("tool_calls", fields["function_call"])
    if speaker is None or (content is None and "tool_calls" not in more):
        raise UserError(f"{where}: each message needs a 'role' and a text 'content', or ShareGPT's 'from' and 'value'.")
    role = _OTHER_NAMES.get(str(speaker).lower(), str(speaker).lower())
    if role not in _ROLES:
        raise UserError(f"{where}: the role '{speaker}' is none of {', '.join(_ROLES)}.")
    if "tool_calls" in more:
        more["tool_calls"] = _tool_calls(more["tool_calls"], where)
    for name in REASONING:
        if name in more:
            more[name] = _text(more[name], role, where)
    if content is None:
        return {"role": role, "content": "", **more, NULL_CONTENT: True}
    return {"role": role, "content": _text(content, role, where), **more}


def _text(content: Any, role: str, where: str) -> str:
    if isinstance(content, str):
        return content
    parts = [parsed(part) for part in content] if isinstance(content, list) else [content]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if all(kind in _TEXT_PARTS and isinstance(part.get("text"), str) for kind, part in zip(kinds, parts, strict=True)):
        return "".join(part["text"] for part in parts)
    if role == "tool" and not any(str(kind).startswith("image") for kind in kinds):
        return json.dumps(content, ensure_ascii=False, default=str)
    other = next((kind for kind in kinds if kind and kind not in _TEXT_PARTS), None)
    if other:
        raise UserError(f"{where}: a message has a part of type '{other}', and only text is supported. Remove the row.")
    raise UserError(f"{where}: a message's 'content' must be text, or a list of parts with a 'type' and a 'text'.")


def _tool_calls(cell: Any, where: str) -> list[dict[str, Any]]:
    calls = parsed(cell)
    read = []
    for call in map(parsed, calls if isinstance(calls, list) else [calls]):
        function = parsed(call.get("function", call)) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(f"{where}: each tool call needs a function's 'name' and its 'arguments', in JSON.")
        wrapper = call if "function" in call else {"type": "function"}
        read.append({**wrapper, "function": {**function, "arguments": function.get("arguments") or {}}})
    return read


def as_messages(turns: Iterable[tuple[str, ...]]) -> tuple[Message, ...]:
    return tuple(
        {"role": role, "content": text, **(json.loads(more[0]) if more else {})} for role, text, *more in turns
    )


def as_turns(messages: Iterable[Message]) -> Turns:
    return tuple(map(_turn, messages))


def _turn(message: Message) -> tuple[str, ...]:
    more = {name: value for name, value in message.items() if name not in ("role", "content", UNLEARNED)}
    said = message["role"], message["content"]
    return (*said, json.dumps(more, ensure_ascii=False)) if more else said


def identifying(messages: Iterable[Message]) -> tuple[Message, ...]:
    """For fingerprints. Those in existing runs leave out a speaker's name, which few templates show."""
    return tuple(
        {"role": each["role"], "content": each["content"]} if each.keys() <= {"role", "content", *_LABELS} else each
        for each in messages
    )


def has_tools(turns: Turns) -> bool:
    return any(TOOLS in each for each in as_messages(turns[:1]))


def as_plain_text(turns: Turns) -> str:
    return "\n\n".join(turn[1] for turn in turns)


def questions_in(messages: Iterable[Message]) -> list[str]:
    return [message["content"] for message in messages if message["role"] == "user"]


def answered(messages: Iterable[Message], response: str) -> tuple[Message, ...]:
    """With the response as a turn of its own, or as the rest of a turn that the prompt has begun."""
    *history, last = messages
    if last["role"] == "assistant":
        return (*history, last | {"content": last["content"] + response})
    return (*history, last, {"role": "assistant", "content": response})
