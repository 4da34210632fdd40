"""Write a command, or one of its arguments, so that it can be pasted into a shell. `overrides.py` reads them."""

import re
import shlex
from collections.abc import Mapping

_PLAIN_TEXT = re.compile(r"[\w/.:@+=~-]+")
_NUMBER_OR_KEYWORD = re.compile(r"[-+]?([\d_.]+(e[-+]?[\d_]+)?|inf|nan)|true|false|null", re.IGNORECASE)


def command(name: str, *arguments: str, **values: object) -> str:
    """Between backticks, as messages and the report show it. `arguments` come from `argument`."""
    return f"`{' '.join(['tf-train', name, *(argument(key, each) for key, each in values.items()), *arguments])}`"


def argument(key: str, value: object) -> str:
    return shell_word(override(key, value))


def override(key: str, value: object) -> str:
    """For a child process, which no shell starts."""
    return f"{key}={_spelled(value)}"


def shell_word(value: object) -> str:
    """Bash's $'...' spells what a terminal or a page would show otherwise, such as a no-break space or two spaces."""
    text = str(value)
    if text.isprintable() and not re.search(r"`|  ", text):
        return shlex.quote(text)
    parts = (c if c.isprintable() and c not in "`'\\ " else _as_bytes(c) for c in text)
    return f"$'{''.join(parts)}'"


def without_interpolation(value: object) -> object:
    """OmegaConf reads ${ as an interpolation, unless an odd number of backslashes stands before it."""
    if isinstance(value, dict):
        return {name: without_interpolation(each) for name, each in value.items()}
    if isinstance(value, list):
        return [without_interpolation(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _as_bytes(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))


def _spelled(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_spelled(name)}:{_spelled(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if value is None or isinstance(value, int | float):
        return "null" if value is None else str(value).lower()
    if _PLAIN_TEXT.fullmatch(text := str(value)) and not _NUMBER_OR_KEYWORD.fullmatch(text):
        return text
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(str(without_interpolation(text)), Quote.double).with_quotes()
