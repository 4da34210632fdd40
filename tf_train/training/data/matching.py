"""When a training row asks a test problem, or what another row asks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from tf_train.data.conversations import questions_in
from tf_train.tasks.problem import Measure, Problem, Task
from tf_train.training.data.example import Example

# Words, numbers and operators. Spacing, punctuation, letter case and LaTeX's brackets make no difference.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[-+*/=<>^%\u00d7\u00f7\u221a\u2260\u2264\u2265]|(?<!\\)[()]")
_LABEL = re.compile(r"^\w+:")
# A shorter statement must be the whole row, since it could lie inside another question by chance.
_OPENING = 12

Tokens = tuple[str, ...]


def tokens_of(text: str) -> Tokens:
    return tuple(_TOKEN.findall(text.casefold()))


class Passage:
    """Its tokens, and a hash of the next few from each of them on."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.openings = [hash(tokens[start : start + _OPENING]) for start in range(max(1, len(tokens) - _OPENING + 1))]


class TokenisedRow:
    def __init__(self, example: Example) -> None:
        self.example = example

    @cached_property
    def questions(self) -> list[Passage]:
        """Each turn of a conversation may be a test's question too, and so may its first few together."""
        found, start = {tokens_of(self.example.statement)}, Tokens()
        for turn in map(tokens_of, questions_in(self.example.messages) if len(self.example.messages) > 2 else ()):
            start = start + turn if len(start) < _OPENING else start
            found |= {turn, start}
        return list(map(Passage, found))

    @cached_property
    def turns(self) -> list[Passage]:
        return [Passage(tokens_of(each["content"])) for each in self.example.messages]

    @cached_property
    def options(self) -> frozenset[Tokens]:
        return frozenset(map(tokens_of, self.example.options))

    def holds(self, tokens: Tokens) -> bool:
        return f" {' '.join(tokens)} " in self._text

    @cached_property
    def _text(self) -> str:
        return f" {' '.join(token for turn in self.turns for token in turn.tokens)} "


class Statements:
    """Finds any of many statements inside a row, in time that grows with the row alone. It keeps only hashes."""

    def __init__(self, statements: Iterable[Tokens]) -> None:
        self._lengths: dict[int, tuple[int, ...]] = {}  # of the statements that have this opening
        self._hashes: set[int] = set()
        for tokens in filter(None, statements):
            opening = hash(tokens[:_OPENING])
            if len(tokens) not in (lengths := self._lengths.get(opening, ())):
                self._lengths[opening] = (*lengths, len(tokens))
            self._hashes.add(hash(tokens))

    def found_in(self, passages: Iterable[Passage]) -> Iterator[tuple[Tokens, bool, bool]]:
        """Each statement, with whether the passage starts with it, and whether it ends with it."""
        for passage in (each for each in passages if not self._lengths.keys().isdisjoint(each.openings)):
            for start, opening in enumerate(passage.openings):
                for length in self._lengths.get(opening, ()):
                    if hash(found := passage.tokens[start : start + length]) in self._hashes:
                        yield found, start == 0, start + length >= len(passage.tokens)


class Asked(NamedTuple):
    """All of a problem that matching reads, which leaves out few-shot examples where it can."""

    id: str
    statement: str
    context: list[str]  # the lines of the system prompt, of tools' results and of the last question
    options: list[str]

    @classmethod
    def of(cls, problem: Problem) -> "Asked":
        questions = [turn[1] for turn in problem.turns if turn[0] == "user"] if len(problem.turns) > 1 else []
        last = questions[-1] if questions else problem.question
        shown = [*(turn[1] for turn in problem.turns if turn[0] not in ("user", "assistant")), last]
        options = [choice.text for choice in problem.choices]
        return cls(problem.id, problem.statement or last, "\n".join(shown).splitlines(), options)


class _Sought(NamedTuple):
    place: int
    options: frozenset[Tokens]
    details: frozenset[Tokens]  # what tells it from the other problems with its statement
    starts_passage: bool
    ends_passage: bool

    def is_in(self, row: TokenisedRow, at_start: bool, at_end: bool) -> bool:
        if (self.starts_passage and not at_start) or (self.ends_passage and not at_end):
            return False
        if self.options and row.options and len(self.options & row.options) < max(2, len(self.options) / 2):
            return False
        return all(each in row.options or row.holds(each) for each in self.details)


class TaskMatcher:
    def __init__(self, task: Task) -> None:
        self._has_documents = Measure.DOCUMENTS in task.measures
        alike: dict[Tokens, dict[int, Asked]] = defaultdict(dict)
        for place, asked in enumerate(map(Asked.of, task.problems)):
            alike[tokens_of(asked.statement)][place] = asked
        before, after = _instruction(list(alike))
        self._sought: dict[Tokens, list[_Sought]] = defaultdict(list)
        for statement, problems in alike.items():
            # An instruction neither has to be in the row, nor makes a short question safe to look for inside another.
            own = statement[before : len(statement) - after]
            is_long = len(own) >= _OPENING
            self._sought[own if is_long else statement] += [
                _Sought(place, options, details, not (is_long or before), not (is_long or after))
                for place, options, details in _told_apart(problems)
            ]
        self._statements = Statements(self._sought)

    def places_in(self, row: TokenisedRow) -> set[int]:
        """Those of the task's problems that the row asks. A document may also be its response."""
        return {
            each.place
            for found, at_start, at_end in self._statements.found_in(
                row.turns if self._has_documents else row.questions
            )
            for each in self._sought[found]
            if each.is_in(row, at_start, at_end)
        }


def _instruction(statements: Sequence[Tokens]) -> tuple[int, int]:
    """How many tokens all of them start with, and how many of the rest they all end with."""
    if len(statements) < 2:
        return 0, 0
    before = _shared_start(statements)
    return before, _shared_start([each[before:][::-1] for each in statements])


def _shared_start(statements: Sequence[Tokens]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*statements, strict=False))))


def _told_apart(problems: dict[int, Asked]) -> Iterator[tuple[int, frozenset[Tokens], frozenset[Tokens]]]:
    """Each one's place, its options, and those options and lines of context that not all the others have."""
    parts = {
        place: frozenset(tokens_of(_LABEL.sub("", text)) for text in (*each.context, *each.options)) - {()}
        for place, each in (problems.items() if len(problems) > 1 else ())
    }
    shared = frozenset.intersection(*parts.values()) if parts else frozenset()
    for place, each in problems.items():
        yield place, frozenset(map(tokens_of, each.options)), parts.get(place, shared) - shared
