"""When a training row asks a test problem or repeats an earlier phase's row, and how many do."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, takewhile
from typing import NamedTuple

from tf_train.data.conversations import questions_in
from tf_train.run_folder.state import Overlap
from tf_train.tasks.problem import Measure, Problem, Task
from tf_train.training.data.example import Example

# Words, numbers and operators. Spacing, punctuation, letter case and LaTeX's brackets make no difference.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[-+*/=<>^%\u00d7\u00f7\u221a\u2260\u2264\u2265]|(?<!\\)[()]")
_LABEL = re.compile(r"^\w+:")
# A shorter statement must be the whole row, since it could lie inside another question by chance.
_OPENING = 12

Tokens = tuple[str, ...]
_IDS_SHOWN = 10

Sources = Collection[Sequence[Example]]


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


class StatementIndex:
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


class ProblemText(NamedTuple):
    """All of a problem that matching reads, which leaves out few-shot examples where it can."""

    id: str
    statement: str
    context: list[str]  # the lines of the system prompt, of tools' results and of the last question
    options: list[str]

    @classmethod
    def of(cls, problem: Problem) -> "ProblemText":
        questions = [turn[1] for turn in problem.turns if turn[0] == "user"] if len(problem.turns) > 1 else []
        last = questions[-1] if questions else problem.question
        shown = [*(turn[1] for turn in problem.turns if turn[0] not in ("user", "assistant")), last]
        options = [choice.text for choice in problem.choices]
        return cls(problem.id, problem.statement or last, "\n".join(shown).splitlines(), options)


class _Pattern(NamedTuple):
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
        self.problems, self._has_documents = task.problems, Measure.DOCUMENTS in task.measures
        alike: dict[Tokens, dict[int, ProblemText]] = defaultdict(dict)
        for place, asked in enumerate(map(ProblemText.of, task.problems)):
            alike[tokens_of(asked.statement)][place] = asked
        before, after = _instruction(list(alike))
        self._patterns: dict[Tokens, list[_Pattern]] = defaultdict(list)
        for statement, problems in alike.items():
            # An instruction neither has to be in the row, nor makes a short question safe to look for inside another.
            own = statement[before : len(statement) - after]
            is_long = len(own) >= _OPENING
            self._patterns[own if is_long else statement] += [
                _Pattern(place, options, details, not (is_long or before), not (is_long or after))
                for place, options, details in _told_apart(problems)
            ]
        self._statements = StatementIndex(self._patterns)

    def places_in(self, row: TokenisedRow) -> set[int]:
        """Those of the task's problems that the row asks. A document may also be its response."""
        passages = row.turns if self._has_documents else row.questions
        return {
            each.place
            for found, at_start, at_end in self._statements.found_in(passages)
            for each in self._patterns[found]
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


def _told_apart(problems: dict[int, ProblemText]) -> Iterator[tuple[int, frozenset[Tokens], frozenset[Tokens]]]:
    """Each one's place, its options, and those options and lines of context that not all the others have."""
    parts = {
        place: frozenset(tokens_of(_LABEL.sub("", text)) for text in (*each.context, *each.options)) - {()}
        for place, each in (problems.items() if len(problems) > 1 else ())
    }
    shared = frozenset.intersection(*parts.values()) if parts else frozenset()
    for place, each in problems.items():
        yield place, frozenset(map(tokens_of, each.options)), parts.get(place, shared) - shared


def overlapping_rows(examples: Iterable[Example], tasks: Sequence[Task]) -> list[int]:
    matchers, rows = list(map(TaskMatcher, tasks)), enumerate(map(TokenisedRow, examples))
    return [number for number, row in rows if any(each.places_in(row) for each in matchers)]


def asks_a_problem_of(tasks: Iterable[Task]) -> Callable[[str], bool]:
    """For prompts that are no training rows yet."""
    matchers = list(map(TaskMatcher, tasks))

    def asks(prompt: str) -> bool:
        row = TokenisedRow(Example(({"role": "user", "content": prompt},)))
        return any(each.places_in(row) for each in matchers)

    return asks


def count_overlaps(
    phases: Mapping[str, Sources], inherited: Mapping[str, Sources], tasks: Sequence[Task]
) -> list[Overlap]:
    """A count for each phase against each task and each phase before it, zeros included."""
    matchers = {task.name: TaskMatcher(task) for task in tasks}
    earlier, counts = dict[str, StatementIndex](), list[Overlap]()
    for phase, sources in {**inherited, **phases}.items():
        if phase in phases and (tasks or earlier):
            counts += _count(phase, sources, matchers, earlier)
        if phases and phase != list(phases)[-1]:
            earlier[phase] = StatementIndex(tokens_of(example.statement) for example in chain(*sources))
    return counts


def _count(
    phase: str, sources: Sources, matchers: Mapping[str, TaskMatcher], earlier: Mapping[str, StatementIndex]
) -> Iterator[Overlap]:
    matching, repeated, found = Counter[str](), Counter[str](), defaultdict[str, set[int]](set)
    for row in map(TokenisedRow, chain(*sources)):
        for task, matcher in matchers.items():
            if places := matcher.places_in(row):
                matching[task] += 1
                found[task] |= places
        for name, statements in earlier.items():
            repeated[name] += any(statements.found_in(row.questions))
    total = sum(map(len, sources))
    for task, matcher in matchers.items():
        ids = [matcher.problems[place].id for place in sorted(found[task])]
        yield Overlap(phase=phase, task=task, rows=matching[task], of=total, problems=len(ids), problem_ids=ids)
    for name in earlier:
        yield Overlap(phase=phase, earlier_phase=name, rows=repeated[name], of=total)


def overlap_warning(count: Overlap) -> str:
    if count.unchecked:
        return f"overlap of phase {count.phase} with {count.task} is not checked: {count.unchecked}"
    rows = f"{count.rows:,} of the {count.of:,} training rows of phase {count.phase}"
    if count.task is None:
        return f"{rows} match the data of phase {count.earlier_phase}. That is replay, if you meant it."
    ids = count.problem_ids[:_IDS_SHOWN]
    which = f" (problem_id {', '.join([*ids, '...'] if count.problems > len(ids) else ids)})" if ids else ""
    return f"{rows} match a test problem of {count.task}{which}. Verdicts leave those problems out."
