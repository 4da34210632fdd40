"""Training rows that match a test problem, or an earlier phase's data."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain

from tf_train.errors import UserError
from tf_train.run_folder.state import Overlap, PhaseRecord
from tf_train.tasks.problem import Task
from tf_train.terminal import warn
from tf_train.training.data.example import Example, Examples
from tf_train.training.data.examples import load_examples, random_subset
from tf_train.training.data.holdout import Holdout
from tf_train.training.data.phase_data import without_rows

# Words, numbers and operators. Spacing, punctuation, letter case and LaTeX's brackets make no difference.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[-+*/=<>^]")
# A shorter statement must be the whole row, since it could lie inside another question by chance.
_OPENING = 12
_MOST_IDS = 10


def _tokens(statement: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(statement.casefold()))


class Statements:
    """Finds any of many statements inside a row, in time that grows with the row alone. It keeps only hashes."""

    def __init__(self, statements: Iterable[str]) -> None:
        self._lengths: dict[int, tuple[int, ...]] = {}  # of the statements that have this opening
        self._first_place: dict[int, int] = {}
        self._repeats: dict[int, list[int]] = defaultdict(list)  # the other places of a first place's statement
        for place, tokens in enumerate(map(_tokens, statements)):
            if not tokens:
                continue
            opening = hash(tokens[:_OPENING])
            if len(tokens) not in (lengths := self._lengths.get(opening, ())):
                self._lengths[opening] = (*lengths, len(tokens))
            if (first := self._first_place.setdefault(hash(tokens), place)) != place:
                self._repeats[first].append(place)

    def found_in(self, row: "_TokenisedRow") -> set[int]:
        """The first place of each statement that the row holds."""
        hashes = (
            hash(tokens[start : start + length])
            for tokens, openings in row
            if not self._lengths.keys().isdisjoint(openings)
            for start, opening in enumerate(openings)
            for length in self._lengths.get(opening, ())
        )
        return {self._first_place[each] for each in hashes if each in self._first_place}

    def with_repeats(self, places: Iterable[int]) -> list[int]:
        return sorted(each for place in places for each in (place, *self._repeats.get(place, ())))


_TokenisedRow = list[tuple[tuple[str, ...], list[int]]]  # each statement's tokens, and a hash from each of them on


def _tokenised(example: Example) -> _TokenisedRow:
    return [
        (tokens, [hash(tokens[start : start + _OPENING]) for start in range(max(1, len(tokens) - _OPENING + 1))])
        for tokens in map(_tokens, example.statements)
    ]


def _test_statements(tasks: Iterable[Task]) -> Statements:
    return Statements(problem.statement or problem.question for task in tasks for problem in task.problems)


def overlapping_rows(examples: Iterable[Example], tasks: Sequence[Task]) -> list[int]:
    tested = _test_statements(tasks)
    return [number for number, example in enumerate(examples) if tested.found_in(_tokenised(example))]


def asks_a_problem_of(tasks: Iterable[Task]) -> Callable[[str], bool]:
    """For prompts that are no training rows yet."""
    tested = _test_statements(tasks)
    return lambda prompt: bool(tested.found_in(_tokenised(Example(({"role": "user", "content": prompt},)))))


Sources = Collection[Sequence[Example]]


def count_overlaps(
    phases: Mapping[str, Sources], inherited: Mapping[str, Sources], tasks: Sequence[Task]
) -> list[Overlap]:
    """A count for each phase against each task and each phase before it, zeros included."""
    tested = [_test_statements([task]) for task in tasks]
    earlier, counts = dict[str, Statements](), list[Overlap]()
    for name, sources in {**inherited, **phases}.items():
        if name in phases and (tested or earlier):
            rows = sum(map(len, sources))
            matches = _matches(chain(*sources), [*tested, *earlier.values()])
            for task, (matching, places) in zip(tasks, matches, strict=False):
                ids = [task.problems[place].id for place in places[:_MOST_IDS]]
                counts.append(
                    Overlap(phase=name, task=task.name, rows=matching, of=rows, problems=len(places), problem_ids=ids)
                )
            for other, (matching, _) in zip(earlier, matches[len(tasks) :], strict=True):
                counts.append(Overlap(phase=name, earlier_phase=other, rows=matching, of=rows))
        if name != list(phases)[-1]:
            earlier[name] = Statements(example.statement for example in chain(*sources))
    return counts


def _matches(examples: Iterable[Example], known: Sequence[Statements]) -> list[tuple[int, list[int]]]:
    """For each of `known`: how many rows hold one of its statements, and the places of those that they hold."""
    matching, found = [0] * len(known), [set[int]() for _ in known]
    for row in map(_tokenised, examples):
        for number, statements in enumerate(known):
            if places := statements.found_in(row):
                matching[number] += 1
                found[number] |= places
    return [(rows, each.with_repeats(places)) for rows, each, places in zip(matching, known, found, strict=True)]


def inherited_examples(phases: Sequence[PhaseRecord], data_dir: str | None) -> dict[str, Sources]:
    """The rows of the phases that a branch takes over, from their records."""
    inherited, holdout = dict[str, Sources](), Holdout()
    for phase in (phase for phase in phases if phase.data):
        load = partial(
            load_examples,
            method=phase.method,
            data_dir=data_dir,
            own_reward=bool(phase.reward),
            columns=phase.columns,
            in_mixture=len(phase.data) > 1,
            warn=lambda _: None,  # their own run has said it
        )
        try:
            trained = {each: _trained_rows(each, phase, load, holdout) for each in phase.data}
            inherited[phase.name] = without_rows(trained, phase.dropped_rows).values()
        except UserError as error:
            warn(f"overlap with the inherited phase {phase.name} is not checked: {error}")
    return inherited


def _trained_rows(source: str, phase: PhaseRecord, load: Callable[..., Examples], holdout: Holdout) -> Examples:
    subset = random_subset(phase.max_rows, phase.seed or 0)
    if not phase.holdout:
        return load(source, subset=subset)
    whole = load(source)
    if source not in holdout.task_of:
        holdout.add(source, whole, phase.holdout)
    kept = holdout.kept(whole)
    return kept.select(subset(len(kept)))


def updated_overlaps(stored: Sequence[Overlap], new: Sequence[Overlap], started: Collection[str]) -> list[Overlap]:
    """The counts of phases that have trained stay, in their order, unless there are new ones for the same pair."""
    kept = [count for count in stored if count.phase in started]
    return list({(count.phase, count.task, count.earlier_phase): count for count in (*kept, *new)}.values())


def overlap_warning(count: Overlap) -> str:
    rows = f"{count.rows:,} of the {count.of:,} training rows of phase {count.phase}"
    if count.task is None:
        return f"{rows} match the data of phase {count.earlier_phase}. That is replay, if you meant it."
    ids = [*count.problem_ids, "..."] if count.problems > len(count.problem_ids) else count.problem_ids
    which = f" (problem_id {', '.join(ids)})" if count.problem_ids else ""
    return f"{rows} match a test problem of {count.task}{which}. Its score may rise by memory."
