"""A conversation: as a chat template takes it, in a form that can be hashed, and for a model with no template."""

from collections.abc import Iterable

Message = dict[str, str]
Turns = tuple[tuple[str, str], ...]  # roles and their texts. A last turn of the assistant's is left open


def as_messages(turns: Iterable[tuple[str, str]]) -> tuple[Message, ...]:
    return tuple({"role": role, "content": text} for role, text in turns)


def as_turns(messages: Iterable[Message]) -> Turns:
    return tuple((message["role"], message["content"]) for message in messages)


def as_plain_text(turns: Turns) -> str:
    return "\n\n".join(text for _, text in turns)
