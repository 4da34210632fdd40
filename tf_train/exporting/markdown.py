"""A user's words in a page of Markdown that may be published: they stay text, and give away no path."""

import re

from tf_train.terminal import printable

_ADDRESS_START = re.compile(r"^\w+://[^/]*")
_MARKUP = re.compile(r"([\\`*_\[\]<>&|~$!#@:])")


def text(words: str) -> str:
    """For the inside of a line."""
    return _MARKUP.sub(r"\\\1", printable(words))


def code(words: str) -> str:
    words = printable(words)
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {words} {fence}" if "`" in words else f"{fence}{words}{fence}"


def name(source: str) -> str:
    """A hub id or a task's name as it is. Of a path or an address, only the last part."""
    if _ADDRESS_START.match(source):  # its host and its query may hold a key
        source = "/" + re.split("[?#]", _ADDRESS_START.sub("", source))[0]
    if source.startswith(("/", "~", ".")):
        source = source.rstrip("/").rpartition("/")[2]
    return code(source or "unnamed")
