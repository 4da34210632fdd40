"""Training rows that match a test problem, or an earlier phase's data."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from tf_train.errors import UserError
from tf_train.run_folder.state import Overlap, PhaseRecord
from tf_train.tasks.problem import Task
from tf_train.terminal import warn
from tf_train.training.data.examples import Example, load_examples, random_subset

# Words, numbers and operators. Spacing, punctuation, letter case and LaTeX's brackets make no difference.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[-+*/=<>^]")
# A shorter statement must be the whole row, since it could lie inside another question by chance.
_OPENING = 12
_MOST_IDS = 10


def _tokens(statement: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(statement.casefold()))


class Statements:
    """Finds any of many statements inside a row, in time that grows with the row alone."""

    def __init__(self, statements: Iterable[str]) -> None:
        # For each opening, the statements that start so, by their length: their hashes, and the places of each.
        self._known: dict[tuple[str, ...], dict[int, dict[int, list[int]]]] = defaultdict(lambda: defaultdict(dict))
        for place, tokens in enumerate(map(_tokens, statements)):
            if tokens:
                self._known[tokens[:_OPENING]][len(tokens)].setdefault(hash(tokens), []).append(place)

    def match(self, rows: Iterable[tuple[str, ...]]) -> tuple[int, list[int]]:
        """How many rows hold a statement, and the places of the statements that they hold."""
        matching, found = 0, dict[int, list[int]]()
        for row in rows:
            own = {
                places[0]: places
                for start in range(max(1, len(row) - _OPENING + 1))
                for length, hashes in self._known.get(row[start : start + _OPENING], {}).items()
                if (places := hashes.get(hash(row[start : start + length])))
            }
            matching += bool(own)
            found |= own
        return matching, sorted(place for places in found.values() for place in places)


def count_overlaps(
    phases: Mapping[str, Sequence[Example]], inherited: Mapping[str, Sequence[Example]], tasks: Sequence[Task]
) -> list[Overlap]:
    """A count for each phase against each task and each phase before it, zeros included."""
    tested = [(task, Statements(p.statement or p.question for p in task.problems)) for task in tasks]
    earlier, counts = dict[str, Statements](), list[Overlap]()
    for name, examples in {**inherited, **phases}.items():
        if name in phases and (tested or earlier):
            rows = [_tokens(example.statement) for example in examples]
            for task, statements in tested:
                matching, places = statements.match(rows)
                ids = [task.problems[place].id for place in places[:_MOST_IDS]]
                counts.append(
                    Overlap(
                        phase=name, task=task.name, rows=matching, of=len(rows), problems=len(places), problem_ids=ids
                    )
                )
            counts += [
                Overlap(phase=name, earlier_phase=other, rows=statements.match(rows)[0], of=len(rows))
                for other, statements in earlier.items()
            ]
        if name != list(phases)[-1]:
            earlier[name] = Statements(example.statement for example in examples)
    return counts


def inherited_examples(phases: Sequence[PhaseRecord], data_dir: str | None) -> dict[str, list[Example]]:
    """The rows of the phases that a branch takes over, from their records."""
    examples: dict[str, list[Example]] = {}
    for phase in phases:
        try:
            for source in phase.data:
                subset = random_subset(phase.max_rows, phase.seed or 0)
                rows = load_examples(source, phase.method, data_dir, subset, own_reward=bool(phase.reward))
                examples.setdefault(phase.name, []).extend(rows)
        except UserError as error:
            warn(f"overlap with the inherited phase {phase.name} is not checked: {error}")
    return examples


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
