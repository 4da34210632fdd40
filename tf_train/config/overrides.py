"""Read a `key=value` argument. Hydra's grammar is kept, and a path or a text that it cannot spell is taken as typed."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from tf_train.config.arguments import argument, shell_word, without_interpolation
from tf_train.config.keys import OF_ONE_TASK, check_known, declared_type, holds_a_mixture, takes_a_list, within_variant
from tf_train.errors import UserError

_QUOTED = r"""\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")\s*"""
_HOLDS_PATHS = re.compile(r"(checkpoints|source|sample\.prompts)(\..+)?")
_MOST_COMMAS_IN_A_PATH = 16


class Override(NamedTuple):
    key: str
    value: object
    text: str  # as the user wrote it, for errors


def read_override(text: str) -> Override:
    """One that starts with ~ asks to remove its key, and has no value."""
    if "=" not in text and not text.startswith("~"):
        raise UserError(f"'{text}' is not of the form key=value. See --help.")
    bare = text.lstrip("+~")
    of_one_task = re.match(rf"({OF_ONE_TASK.pattern})=(?P<value>.*)", bare, re.DOTALL)  # its name may hold a =
    key, value = (of_one_task[1], of_one_task["value"]) if of_one_task else bare.partition("=")[::2]
    check_known(key)
    return Override(key, None if text.startswith("~") else _whole_value(key, value), text)


def several_values(key: str, values: Sequence[object], as_typed: str = "") -> UserError:
    declared = declared_type(key)
    if not values or is_dataclass(declared) or get_origin(declared) is dict:
        return UserError(f"{key} takes no list. See --help.")
    one_text = f" If it is one text, quote it: {argument(key, as_typed)}." if as_typed and _holds_text(key) else ""
    if takes_a_list(key):
        in_brackets = shell_word(f"{key}=[{as_typed}]")
        return UserError(f"{key}={as_typed} gives several values. A list goes in brackets: {in_brackets}.{one_text}")
    each = ", then ".join(shell_word(f"{key}={value}") for value in values[:2])
    return UserError(
        f"{key} takes one value, not a list. To try each, run one command for each, with its own out=: {each}."
        + one_text
    )


def _whole_value(key: str, text: str) -> object:
    if _holds_text(key) and _is_path(text):
        return without_interpolation(text)
    if _holds_text(key) and not takes_a_list(key):
        if re.fullmatch(r"\[[^][]*\]", text) and len(items := list(_items(text[1:-1]))) > 1:
            raise several_values(key, items, text)
        return _scalar(key, text)
    if text.lstrip().startswith(("[", "{")) and not text.rstrip().endswith(("]", "}")) and not _is_closed(text):
        raise UserError(f"cannot read {key}={text}: its bracket is not closed. Quote a list that has spaces.")
    if key != "sample.prompts" and not _is_container(text.strip()) and len(items := list(_items(text))) > 1:
        raise several_values(key, [_value(key, each) for each in items], text)
    return _value(key, text)


def _value(key: str, text: str) -> object:
    if _holds_text(key) and _is_path(text.strip()):
        return without_interpolation(text.strip())
    if not _is_container(text := text.strip()) or (_holds_text(key) and not takes_a_list(key)):
        return _scalar(key, text)
    if text.startswith("["):
        return [_value(key, each) for each in _items(text[1:-1])]
    mapping = {}
    for item in _items(text[1:-1]):
        if not (entry := re.fullmatch(rf"({_QUOTED}|(?:\\.|[^:\\])+):(.*)", item, re.DOTALL)):
            raise UserError(f"cannot read {key}={text}: {item} is not name:value. Quote a text that has commas.")
        name = _scalar(key if holds_a_mixture(within_variant(key)) else "", entry[1])
        mapping[name] = _value(f"{key}.{name}", entry[2])
    return mapping


def _scalar(key: str, text: str) -> object:
    text = text.strip()
    try:
        (read,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return _with_new_lines(key, text)
    if read.is_sweep_override() and not _holds_text(key):
        raise UserError(f"{key}={text} is one of Hydra's sweeps. Give one value, and repeat the command for another.")
    value = text if read.is_sweep_override() else read.value()
    is_respelled = _holds_text(key) and not isinstance(value, str | None)  # as out=1e-5 would be, to 1e-05
    return _with_new_lines(key, text if is_respelled else value)


def _items(text: str) -> Iterator[str]:
    """Split at commas, except those within quotes, within brackets or within a path that exists."""
    pieces, start = text.split(",") if text.strip() else [], 0
    while start < len(pieces):
        ends = range(start + 1, len(pieces) + 1)
        in_a_path = (end for end in reversed(ends[1:_MOST_COMMAS_IN_A_PATH]) if _are_one_path(pieces[start:end]))
        closed = (end for end in ends if _is_closed(",".join(pieces[start:end])))
        end = next(in_a_path, None) or next(closed, start + 1)
        yield ",".join(pieces[start:end])
        start = end


def _are_one_path(pieces: Sequence[str]) -> bool:
    """Alone, or as the name or the value of a mapping's entry."""
    whole = ",".join(pieces).strip()
    paths = (each.strip() for each in (whole, *whole.partition(":")[::2]) if each.count(",") == whole.count(","))
    return any(map(_is_path, paths)) and not all(_is_path(each.strip()) for each in pieces)


def _is_path(text: str) -> bool:
    """It exists, or is a pattern in a folder that exists and holds its commas."""
    folder = text.partition("*")[0].rpartition("/")[0]
    path = folder if "*" in text and "," in folder and folder.count(",") == text.count(",") else text
    return text != "null" and os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 - pathlib may raise


def _is_container(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "{}")


def _is_closed(text: str) -> bool:
    rest = re.sub(rf"(?<![^\[{{,:]){_QUOTED}(?![^\]}},:])|\\.", "_", text, flags=re.DOTALL)
    is_cut = re.search(r"""(?<![^\[{,:])\s*['"]|\\$""", rest)
    return not is_cut and all(rest.count(opening) <= rest.count(closing) for opening, closing in ("[]", "{}", "()"))


def _holds_text(key: str) -> bool:
    declared: Any = declared_type(key)
    is_text = declared in (str, str | None) or list[str] in (declared, *get_args(declared))
    return is_text or bool(_HOLDS_PATHS.fullmatch(key)) or holds_a_mixture(within_variant(key))


def _with_new_lines(key: str, value: object) -> object:
    """Hydra's grammar has no way to write a new line. So \\n is one, unless it starts a LaTeX command such as \\neq."""
    if isinstance(value, str) and key.endswith(("stop", "system_prompt")):
        return re.sub(r"\\n(?!(?:e|eq|u|abla|ot|otin)\b)", "\n", value)
    return value
