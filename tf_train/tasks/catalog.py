"""From the names and files in `tasks=` to tasks."""

from collections.abc import Sequence
from pathlib import Path

from tf_train.errors import UserError, did_you_mean
from tf_train.tasks.columns import HEADER_NAMES, problems_from_rows
from tf_train.tasks.competitions import COMPETITIONS, competition_task
from tf_train.tasks.harness import DEFINITIONS, harness_task
from tf_train.tasks.problem import Task
from tf_train.tasks.sources import names_a_file
from tf_train.tasks.table import read_table

NAMES = (*DEFINITIONS, *COMPETITIONS)


def load_tasks(sources: Sequence[str], data_dir: str | None, limit: int | None) -> list[Task]:
    return [_load(source, data_dir, limit) for source in distinct_sources(sources)]


def distinct_sources(sources: Sequence[str]) -> list[str]:
    if not sources:
        raise UserError("tasks is not set. Add 'tasks=[arc_easy]', for example.")
    by_name: dict[str, str] = {}
    for source in sources:
        if source not in NAMES and not names_a_file(source):
            raise UserError(
                f"unknown task {source}.{did_you_mean(source, NAMES)} "
                f"A task is one of {', '.join(NAMES)}, or a .jsonl, .csv or .parquet file."
            )
        name = Path(source).stem
        if by_name.setdefault(name, source) != source:
            raise UserError(f"the tasks {by_name[name]} and {source} would both be named {name}. Rename a file.")
    return list(by_name.values())


def _load(source: str, data_dir: str | None, limit: int | None) -> Task:
    if source in DEFINITIONS:
        return harness_task(source, data_dir, limit)
    if source in COMPETITIONS:
        return competition_task(source, data_dir, limit)
    path = Path(source).expanduser()
    problems = problems_from_rows(read_table(path, HEADER_NAMES))
    return Task(path.stem, tuple(problems[:limit]), per_character=True)
