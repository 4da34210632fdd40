"""A `messages` column."""

from collections.abc import Iterable
from typing import Any

from tf_train.errors import UserError

Message = dict[str, str]
Turns = tuple[tuple[str, str], ...]  # roles and their texts. A last turn of the assistant's is left open

_ROLES = ("system", "user", "assistant", "tool")


def read_turns(messages: list[Any], where: str) -> Turns:
    turns = []
    for message in messages:
        fields = {str(key).lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
        if not isinstance(fields.get("content"), str):
            raise UserError(f"{where}: each of 'messages' needs a 'role' and a text 'content'.")
        if (role := str(fields.get("role")).lower()) not in _ROLES:
            raise UserError(f"{where}: the role '{fields.get('role')}' is none of {', '.join(_ROLES)}.")
        turns.append((role, fields["content"]))
    return tuple(turns)


def as_messages(turns: Iterable[tuple[str, str]]) -> tuple[Message, ...]:
    return tuple({"role": role, "content": text} for role, text in turns)


def as_turns(messages: Iterable[Message]) -> Turns:
    return tuple((message["role"], message["content"]) for message in messages)


def as_plain_text(turns: Turns) -> str:
    return "\n\n".join(text for _, text in turns)
