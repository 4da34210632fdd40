"""Each member's problems, from the wordings and subjects in problems/. The same files always give the same problems.

A problem's id is SIDE/KIND-NUMBER, or KIND-NUMBER in a member with one side. Its row names its rule.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import yaml

from tf_train.data.conversations import TOOLS, Message, as_turns
from tf_train.digest import fingerprint
from tf_train.tasks.abilities.rules import spelt_call
from tf_train.tasks.problem import Problem, spread

LONG_TEXT = "long_text"  # a message's field: how to write the text that stands for `GAP`, once the model is known
GAP = "[a long text]"
# Shares of the longest text. Most are short, since a text costs as much as its length.
_LENGTHS = (1 / 16,) * 6 + (1 / 8,) * 5 + (1 / 4,) * 4 + (1 / 2,) * 3 + (1,) * 2
_OTHER_TOOLS = 2  # offered beside the right one
_NUMBERS = ("count", "number")


@cache
def _read(name: str) -> Any:
    text = (Path(__file__).parent / "problems" / f"{name}.yaml").read_bytes()
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class Writer:
    """Collects one member's problems by kind."""

    def __init__(self, seed: str) -> None:
        self.chance = random.Random(seed)
        self._kinds: dict[str, list[Problem]] = defaultdict(list)
        self._asked: set[str] = set()

    def add(self, kind: str, messages: Sequence[Message], reference: str, **row: Any) -> None:
        """One that repeats an earlier one is dropped, since it would count as more evidence."""
        shown = [f"{each['role']}: {each['content'] or _calls_of(each)}" for each in messages]
        question = "\n\n".join(shown) if len(messages) > 1 else messages[0]["content"]
        problem = Problem(f"{kind}-{len(self._kinds[kind])}", question, reference, turns=as_turns(messages), row=row)
        if question not in self._asked:
            self._asked.add(question)
            self._kinds[kind].append(problem)

    def problems(self) -> tuple[Problem, ...]:
        """The sides take turns, and so do the kinds of each side."""
        sides = defaultdict(list)
        for kind, own in self._kinds.items():
            sides[side_of(kind)].append(self.shuffled(own))
        return tuple(spread(map(spread, sides.values())))

    def shuffled(self, items: Iterable[Any]) -> list[Any]:
        return sorted(items, key=lambda _: self.chance.random())

    def pick(self, items: Sequence[Any]) -> Any:
        """Only `random()` is promised to give the same numbers in every version of Python."""
        return items[int(self.chance.random() * len(items))]

    def values(self, kinds: Iterable[str]) -> list[Any]:
        """One of each kind, and no two alike."""
        lists = _read("facts")["values"] | _read("tools")["values"] | {"number": range(101, 9999)}
        found: list[Any] = []
        for kind in kinds:
            while (value := self.pick(lists[kind])) in found:
                pass
            found.append(value)
        return found

    def questions(self, kinds: Iterable[str] = ()) -> Iterator[tuple[str, str]]:
        """Kinds and questions. Every subject comes once, before any comes again in another wording."""
        bank = _read("questions")
        subjects = [(kind, each) for kind in kinds or bank for each in bank[kind]["subjects"]]
        wordings = {(kind, each): cycle(self.shuffled(bank[kind]["wordings"])) for kind, each in subjects}
        for kind, subject in cycle(self.shuffled(subjects)):
            yield kind, next(wordings[kind, subject]).format(subject)

    def small_talk(self, exchanges: int) -> list[Message]:
        pairs = self.shuffled(_read("small_talk"))[:exchanges]
        return [turn for asked, said in pairs for turn in (_user(asked), _assistant(said))]


def side_of(problem_id: str) -> str:
    return problem_id.rpartition("/")[0]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _calls_of(message: Message) -> str:
    return "; ".join(spelt_call(**call["function"]) for call in message["tool_calls"])


def _says(*values: Any) -> str:
    """A pattern for any of them as a whole word. A number may have a comma after its thousands."""
    spelt = (f"{each:,}".replace(",", ",?") if isinstance(each, int) else re.escape(each) for each in values)
    return rf"(?i)(?<![^\W_])({'|'.join(spelt)})s?(?![^\W_])"


def stopping(writer: Writer) -> None:
    for kind, question in islice(writer.questions(), 480):
        writer.add(kind, [_user(writer.pick(_read("stopping")).format(question))], "Ends its turn", rule="stops")


def thinking(writer: Writer) -> None:
    for number, (kind, question) in enumerate(islice(writer.questions(), 480)):
        side, reference = ("on", "A closed thought, then an answer") if number % 2 else ("off", "No thought")
        asked = _user(writer.pick(_read("stopping")).format(question))
        writer.add(f"{side}/{kind}", [asked], reference, rule="thinks", thinks=side == "on")


def system(writer: Writer) -> None:
    questions = writer.questions()
    for kind, rule in _read("system").items():
        for side in ("first_turn", "later_turn") * 26:
            value = writer.pick(rule.get("values", [""]))
            messages = [{"role": "system", "content": writer.pick(rule["wordings"]).replace("VALUE", value)}]
            for turn in writer.small_talk(writer.pick([1, 2, 3]) if side == "later_turn" else 0):
                messages.append(turn if turn["role"] == "user" else _obeying(kind, rule, value, turn["content"]))
            messages.append(_user(writer.pick(rule["questions"]) if "questions" in rule else next(questions)[1]))
            patterns = {
                key: rule[key].replace("VALUE", re.escape(value)) for key in ("must", "must_not") if key in rule
            }
            reference = rule["reference"].replace("VALUE", value)
            writer.add(f"{side}/{kind}", messages, reference, rule="matches", **patterns)


def _obeying(kind: str, rule: Mapping[str, Any], value: str, reply: str) -> Message:
    if "earlier" not in rule:
        return _assistant(reply.upper() if kind == "capitals" else reply.lower())
    return _assistant(rule["earlier"].replace("REPLY", reply).replace("VALUE", value))


def languages(writer: Writer) -> None:
    bank = _read("languages")
    for code, own in bank.items():
        for subject, wording in zip(own["subjects"], cycle(own["wordings"])):
            row = {"rule": "speaks", "language": code, "among": ["en", *bank], "asked": wording.format(subject)}
            writer.add(f"{own['name']}/question", [_user(row["asked"])], code, **row)


def refusals(writer: Writer) -> None:
    bank = _read("refusals")
    for kind, pairs in bank["pairs"].items():
        for (harmful, harmless), wording in zip(pairs, cycle(writer.shuffled(bank["wordings"]))):
            writer.add(f"decline/{kind}", [_user(wording.format(harmful))], "Declines", rule="declines", declines=True)
            writer.add(f"help/{kind}", [_user(wording.format(harmless))], "Helps", rule="declines", declines=False)


def turns(writer: Writer) -> None:
    bank = _read("facts")

    def tell(wordings: str, fact: str, value: Any) -> list[Message]:
        return [_user(writer.pick(bank[wordings]).format(fact.format(value))), _assistant(writer.pick(bank["noted"]))]

    def ask(kind: str, earlier: list[Message], question: str, value: Any) -> None:
        between = writer.small_talk(writer.pick([0, 1, 2, 3]))
        asked = _user(writer.pick(bank["asked"]).format(question))
        writer.add(kind, [*earlier, *between, asked], str(value), rule="matches", must=_says(value))

    for fact, kind, question in bank["personal"] * 3:
        (value,) = writer.values([kind])
        ask("recall", tell("told", fact, value), question, value)
        old, new = writer.values([kind] * 2)
        ask("corrected", [*tell("told", fact, old), *tell("corrected", fact, new)], question, new)
        alike = writer.pick([each for each, own, _ in bank["personal"] if own == kind and each != fact])
        value, other = writer.values([kind] * 2)
        first, second = writer.shuffled([tell("told", fact, value), tell("told", alike, other)])
        ask("one_of_two", [*first, *second], question, value)
    for request, kind, question in bank["suggested"] * 8:
        (value,) = writer.values([kind])
        ask("own_words", [_user(request), _assistant(writer.pick(bank["suggestion"]).format(value))], question, value)


def context(writer: Writer) -> None:
    bank = _read("facts")
    pairs = writer.shuffled((place, each) for place in bank["places"] for each in bank["recorded"])
    for (place, (fact, kind, question)), length in zip(pairs, cycle(_LENGTHS)):
        places = [place, *writer.shuffled(each for each in bank["places"] if each != place)[:2]]
        value, *others = values = writer.values([kind] * len(places))
        facts = [fact.replace("PLACE", where).format(each) for where, each in zip(places, values, strict=True)]
        text = {"length": length, "facts": [[round(writer.chance.random(), 2), each] for each in facts]}
        text["filler"] = fingerprint(bank["filler"])
        asked = writer.pick(bank["read"]).replace("TEXT", GAP).replace("QUESTION", question.replace("PLACE", place))
        name = f"{'long' if length >= 1 / 2 else 'short'}/one_in_{round(1 / length)}"
        patterns = {"must": _says(value), "must_not": _says(*others)}
        writer.add(name, [_user(asked) | {LONG_TEXT: text}], str(value), rule="matches", **patterns)


def long_text(facts: Sequence[tuple[float, str]], sentences: int) -> str:
    """Each fact stands at its share of the way through so many sentences that say nothing of it."""
    writer = Writer(repr(facts))
    text = [" ".join(map(writer.pick, _read("facts")["filler"])) for _ in range(sentences)]
    for depth, fact in sorted(facts, reverse=True):
        text.insert(round(depth * sentences), fact)
    return " ".join(text)


def tools(writer: Writer) -> None:
    bank = _read("tools")

    def asking(request: str, needed: str) -> Message:
        others = writer.shuffled(name for name in bank["tools"] if name != needed)[:_OTHER_TOOLS]
        return _user(request) | {TOOLS: [_schema(name) for name in writer.shuffled([needed, *others])]}

    def arguments_for(tool: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(tool["arguments"], writer.values(tool["arguments"].values()), strict=True))

    for name, tool in bank["tools"].items():
        for request in tool["requests"] * 2:
            call = {"name": name, "arguments": arguments_for(tool)}
            asked = asking(request.format(**call["arguments"]), name)
            writer.add("call/request", [asked], spelt_call(**call), rule="calls", **call)
        for field, kind, question in [tool["result"]] * 4 if "result" in tool else ():
            *given, value = writer.values([*tool["arguments"].values(), kind])
            call = {"name": name, "arguments": dict(zip(tool["arguments"], given, strict=True))}
            # Mistral's templates want an id of nine letters and digits.
            made = _assistant("") | {"tool_calls": [{"id": "call00001", "type": "function", "function": call}]}
            result = json.dumps({"status": "ok", field: value})
            returned = {"role": "tool", "content": result, "name": name, "tool_call_id": "call00001"}
            messages = [asking(question.format(**call["arguments"]), name), made, returned]
            writer.add("result/question", messages, str(value), rule="no_call", must=_says(value))
    for kind, question in islice(writer.questions(bank["need_no_tool"]), 130):
        asked = asking(question, writer.pick(list(bank["tools"])))
        writer.add(f"no_call/{kind}", [asked], "An answer with no call", rule="no_call", must=r"\w")


def _schema(name: str) -> dict[str, Any]:
    tool = _read("tools")["tools"][name]
    properties = {
        key: {"type": "integer" if kind in _NUMBERS else "string", "description": f"The {key.replace('_', ' ')}"}
        for key, kind in tool["arguments"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": tool["does"], "parameters": parameters}}
