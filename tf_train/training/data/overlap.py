"""Training rows that match a test problem, or an earlier phase's data."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tf_train.tasks.problem import Task
from tf_train.training.data.examples import Example

# Words, numbers and operators. Spacing, punctuation, letter case and LaTeX's brackets make no difference.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[-+*/=<>^]")
# A shorter statement must be the whole row, since it could lie inside another question by chance.
_OPENING = 12


def _tokens(statement: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(statement.casefold()))


class Statements:
    """Finds one of many statements inside a row, in time that grows with the row alone."""

    def __init__(self, statements: Iterable[str]) -> None:
        # For each opening, the statements that start so, by their length.
        self._known: dict[tuple[str, ...], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for tokens in filter(None, map(_tokens, statements)):
            self._known[tokens[:_OPENING]][len(tokens)].add(hash(tokens))

    def occur_in(self, row: tuple[str, ...]) -> bool:
        return any(
            hash(row[start : start + length]) in hashes
            for start in range(max(1, len(row) - _OPENING + 1))
            for length, hashes in self._known.get(row[start : start + _OPENING], {}).items()
        )


def count_overlaps(
    phases: Mapping[str, Sequence[Example]], inherited: Mapping[str, Sequence[Example]], tasks: Sequence[Task]
) -> list[dict[str, Any]]:
    """A count for each phase against each task and each phase before it, zeros included."""
    others = {("task", task.name): Statements(p.statement or p.question for p in task.problems) for task in tasks}
    counts = []
    for name, examples in {**inherited, **phases}.items():
        if name in phases:
            rows = [_tokens(example.statement) for example in examples] if others else []
            counts += [
                {"phase": name, kind: other, "rows": sum(map(statements.occur_in, rows)), "of": len(examples)}
                for (kind, other), statements in others.items()
            ]
        if name != list(phases)[-1]:
            others["earlier_phase", name] = Statements(example.statement for example in examples)
    return counts


def overlap_warning(count: dict[str, Any]) -> str:
    rows = f"{count['rows']:,} of the {count['of']:,} training rows of phase {count['phase']}"
    if "task" in count:
        return f"{rows} match a test problem of {count['task']}. Its score may rise by memory."
    return f"{rows} match the data of phase {count['earlier_phase']}. That is replay, if you meant it."
