"""Tool calls in a model's own syntax, which is learned from how its chat template writes a few probe calls."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

CALL_OPENS, CALL_CLOSES = "<tool_call>", "</tool_call>"
TAG = r"<[^<>\n]{1,48}>|\[/?[A-Z_]{3,}\]|◁[^▷]{1,24}▷"
PROBE_NAMES, PROBE_KEYS, PROBE_ID = ("zq_first", "zq_second"), ("zq_a", "zq_b"), "call12345"

_NAME = r"[\w.\-]{1,128}"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_JSON = json.JSONDecoder(strict=False)
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_MOST_TRIES = 256  # of places where one value could end

# The text of a turn with these calls, each a name and its arguments. Empty if the template refuses them.
WriteCalls = Callable[[Sequence[tuple[str, dict[str, Any]]]], str]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        """As it is stored."""
        call = json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False, default=str)
        return f"{CALL_OPENS}\n{call}\n{CALL_CLOSES}"


@dataclass(frozen=True)
class Follows:
    """What a template writes after a call's name or after a value."""

    key: str = ""  # up to the next argument's key
    call: str = ""  # up to the next call's name
    end: str = ""  # after the last call


@dataclass(frozen=True)
class CallSyntax:
    form: str = "object"  # a JSON object with the name in it; a name and then "json"; or a name and then "pairs"
    opens: str = CALL_OPENS
    after_name: Follows = Follows()
    after_text: Follows = Follows(end=CALL_CLOSES)
    after_other: Follows = Follows()  # a value that is no text
    before_text: str = ""  # from a key to its value
    before_other: str = ""
    escapes: bool = False  # whether a text's line breaks and quotes have backslashes

    @classmethod
    def of(cls, write: WriteCalls) -> "CallSyntax | None":
        """None if the template leaves calls out, or writes them in a way that this cannot read back."""
        (first, second), (a, b) = PROBE_NAMES, PROBE_KEYS
        texts: dict[str, Any] = {a: "zq_x", b: "zq_y"}
        one = write([(first, texts)])
        if not all(word in one for word in (first, a, "zq_y")):
            return None

        def follows(arguments: dict[str, Any], first_value: str, last_value: str) -> Follows:
            alone, two = write([(first, arguments)]), write([(first, arguments), (second, {})])
            more = two.rpartition(second)[0].rpartition(last_value)[2]
            return Follows(_between(alone, first_value, b), more, alone.rpartition(last_value)[2])

        opens, _, rest = one.rpartition(first)
        whole = next((each for each in _objects_in(one) if each[0] == texts or texts in each[0].values()), None)
        if whole and whole[0] != texts:
            before, after = one[: whole[1]].rstrip().removesuffix("["), one[whole[2] :].lstrip().removeprefix("]")
            if first in before:  # what stands before the name only parts it from any text
                before = first + before.rpartition(first)[2]
            syntax = cls("object", before.strip(), after_text=Follows(end=after.strip()))
        elif whole:
            header = Follows(one[len(opens + first) : whole[1]])
            syntax = cls("json", opens, header, follows(texts, "", one[whole[1] : whole[2]]))
        else:
            bare = follows({}, "", first)
            syntax = cls(
                form="pairs",
                opens=opens,
                after_name=Follows(rest.partition(a)[0], bare.call, bare.end),
                after_text=follows(texts, "zq_x", "zq_y"),
                after_other=follows({a: 71717, b: 82828}, "71717", "82828"),
                before_text=_between(one, a, "zq_x"),
                before_other=_between(write([(first, {a: 71717})]), a, "71717"),
                escapes="zq_x\nzq_y" not in write([(first, {a: "zq_x\nzq_y"})]),
            )
        return syntax if ToolCall(first, texts) in syntax.split(one) else None

    def split(self, text: str, text_arguments: Collection[str] = ()) -> Iterator[str | ToolCall | None]:
        """What is said and what is called, in order. None stands before the text of a call that cannot be read.

        `text_arguments` has "name.key" for each argument that is a text even if it looks like a number.
        """
        place, opening = 0, self._opening()
        while found := opening.search(text, place):
            try:
                calls, end = self._read(text, found, text_arguments)
            except _UNREADABLE:
                if not self.opens:  # with no mark, it is only a text that begins with a bracket
                    break
                yield from (text[place : found.start()], None, found.groupdict().get("name", ""))
                place = found.end()
            else:
                yield text[place : found.start()]
                yield from calls
                place = end
        yield text[place:]

    def _opening(self) -> re.Pattern[str]:
        if self.form == "object":
            return re.compile(loosely(self.opens) if self.opens else r"\A\s*(?=[\[{])")
        # A header's parts come in either order: gpt-oss writes its channel first, and its template the name.
        moved = re.match(rf"(?:{TAG})\w+(?= )", self.after_name.key)
        before = rf"(?:{loosely(moved[0])}\s*)?" if moved else ""
        return re.compile(before + (loosely(self.opens) or r"\A") + rf"\s*(?P<name>{_NAME})")

    def _read(self, text: str, found: re.Match[str], text_arguments: Collection[str]) -> tuple[list[ToolCall], int]:
        place, calls = found.end(), list[ToolCall]()
        if self.form == "object":
            while start := _at(r"[\s;,]*(?=[\[{])", text, place):
                value, place = _JSON.raw_decode(text, start.end())
                calls += [_call_in(each, strict=not self.opens) for each in (value if type(value) is list else [value])]
            if not calls:
                raise ValueError
            return calls, (_at(rf"\s*{loosely(self.after_text.end)}", text, place) or _at("", text, place)).end()
        name = found["name"]
        while name:
            read = self._json_arguments if self.form == "json" else self._pairs
            arguments, then = read(text, place, {each.removeprefix(f"{name}.") for each in text_arguments})
            calls.append(ToolCall(name, arguments))
            name, place = then["name"], then.end()
        return calls, place

    def _json_arguments(self, text: str, place: int, _: Collection[str]) -> tuple[dict[str, Any], re.Match[str]]:
        arguments, place = _JSON.raw_decode(text, text.index("{", place, place + len(self.after_name.key) + 32))
        return arguments, _required(self._next(self.after_text, keys=False).match(text, place))

    def _pairs(self, text: str, place: int, texts: Collection[str]) -> tuple[dict[str, Any], re.Match[str]]:
        arguments, then = dict[str, Any](), _required(self._next(self.after_name).match(text, place))
        while key := then["key"]:
            is_text = then["text"] is not None
            ends = self._next(self.after_text if is_text else self.after_other).finditer(text, start := then.end())
            for _, then in zip(range(_MOST_TRIES), ends, strict=False):
                with suppress(*_UNREADABLE):
                    arguments[key] = self._value(text[start : then.start()], is_text, key in texts)
                    break
            else:
                raise ValueError
        return arguments, then

    def _next(self, follows: Follows, keys: bool = True) -> re.Pattern[str]:
        """A value keeps the space round it, but for the line break that the template puts there."""
        text, other = (loosely(each) + r"\n?" * each.endswith("\n") for each in (self.before_text, self.before_other))
        key = rf"{loosely(follows.key)}\s*(?P<key>{_NAME})\s*(?:(?P<text>{text})|{other})" if keys else "(?!)"
        call = rf"{loosely(follows.call)}\s*(?P<name>{_NAME})" if follows.call else "(?P<name>(?!))"
        gap = r"\s*" if follows is self.after_name or not keys else r"\n?" * follows.end.startswith("\n")
        return re.compile(rf"{gap}(?:{key}|{call}|{loosely(follows.end)})")

    def _value(self, written: str, is_text: bool, must_be_text: bool) -> Any:
        if self.before_text == self.before_other:  # nothing but the tool's definition tells 7 from "7"
            with suppress(*_UNREADABLE):
                if not must_be_text and not isinstance(value := _literal(written, ""), str):
                    return value
            return written.removeprefix("<![CDATA[").removesuffix("]]>") if written.endswith("]]>") else written
        quote = self.before_text.removeprefix(self.before_other)
        if not is_text:
            return _literal(written, quote)
        return _literal(quote + written + quote, "") if self.escapes and len(quote) == 1 else written


def loosely(mark: str) -> str:
    """A pattern for a mark, with any amount of space where it has some, and any name where it has a probe's."""
    pattern = r"\s*".join(map(re.escape, mark.split()))
    return re.sub("|".join((*PROBE_NAMES, PROBE_ID)), lambda _: _NAME, pattern)


def _at(pattern: str, text: str, place: int) -> Any:
    return re.compile(pattern).match(text, place)


def _required(found: re.Match[str] | None) -> re.Match[str]:
    if not found:
        raise ValueError
    return found


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0] if start else ""


def _objects_in(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    for bracket in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = _JSON.raw_decode(text, bracket.start())
            yield value, bracket.start(), end


def _call_in(value: Any, strict: bool) -> ToolCall:
    """Unless it is `strict`, a call may leave out its arguments."""
    if not isinstance(value, Mapping):
        raise ValueError
    name = next((value[key] for key in ("name", "tool_name") if key in value), None)
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if key in value), None if strict else {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError
    return ToolCall(name, arguments)


def _literal(written: str, quote: str) -> Any:
    """JSON or Python's spelling of it, or JSON with bare keys and with a token for its `quote`."""
    with suppress(*_UNREADABLE):
        return json.loads(written, strict=False, parse_constant=int)  # NaN is a word
    if len(quote) > 1 and re.fullmatch(TAG, quote):
        parts = written.split(quote)
        bare = [re.sub(r"([{,]\s*)([^\s{}\[\],:]+)\s*:", r'\1"\2":', each) for each in parts]
        with suppress(*_UNREADABLE):
            return json.loads("".join(json.dumps(each) if n % 2 else bare[n] for n, each in enumerate(parts)))
    tree = ast.parse(written.strip(), mode="eval")
    words = {"true": True, "false": False, "null": None}

    class JsonWords(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(words[node.id]) if node.id in words else node

    value = ast.literal_eval(JsonWords().visit(tree))
    if isinstance(value, tuple):  # 1,2 is a text
        raise ValueError
    return json.loads(json.dumps(value))
