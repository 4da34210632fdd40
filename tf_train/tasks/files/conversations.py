"""A `messages` column."""

from typing import Any

from tf_train.errors import UserError
from tf_train.prompting.messages import Turns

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
