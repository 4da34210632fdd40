"""How many training rows match each task's problems, or an earlier phase's data."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain

from tf_train.run_folder.state import Overlap
from tf_train.tasks.problem import Task
from tf_train.training.data.example import Example
from tf_train.training.data.matching import Statements, TaskMatcher, TokenisedRow, tokens_of

_IDS_SHOWN = 10

Sources = Collection[Sequence[Example]]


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
    matchers, earlier, counts = list(map(TaskMatcher, tasks)), dict[str, Statements](), list[Overlap]()
    for name, sources in {**inherited, **phases}.items():
        if name in phases and (tasks or earlier):
            counts += _count(name, sources, tasks, matchers, earlier)
        if phases and name != list(phases)[-1]:
            earlier[name] = Statements(tokens_of(example.statement) for example in chain(*sources))
    return counts


def _count(
    phase: str,
    sources: Sources,
    tasks: Sequence[Task],
    matchers: Sequence[TaskMatcher],
    earlier: Mapping[str, Statements],
) -> list[Overlap]:
    matching, found, repeated = [0] * len(tasks), [set[int]() for _ in tasks], dict.fromkeys(earlier, 0)
    for row in map(TokenisedRow, chain(*sources)):
        for number, matcher in enumerate(matchers):
            if places := matcher.places_in(row):
                matching[number] += 1
                found[number] |= places
        for name, statements in earlier.items():
            repeated[name] += any(statements.found_in(row.questions))
    total, counts = sum(map(len, sources)), []
    for task, rows, places in zip(tasks, matching, found, strict=True):
        ids = [task.problems[place].id for place in sorted(places)]
        counts.append(Overlap(phase=phase, task=task.name, rows=rows, of=total, problems=len(ids), problem_ids=ids))
    return counts + [Overlap(phase=phase, earlier_phase=name, rows=rows, of=total) for name, rows in repeated.items()]


def overlap_warning(count: Overlap) -> str:
    if count.unchecked:
        return f"overlap of phase {count.phase} with {count.task} is not checked: {count.unchecked}"
    rows = f"{count.rows:,} of the {count.of:,} training rows of phase {count.phase}"
    if count.task is None:
        return f"{rows} match the data of phase {count.earlier_phase}. That is replay, if you meant it."
    ids = count.problem_ids[:_IDS_SHOWN]
    which = f" (problem_id {', '.join([*ids, '...'] if count.problems > len(ids) else ids)})" if ids else ""
    return f"{rows} match a test problem of {count.task}{which}. Verdicts leave those problems out."
