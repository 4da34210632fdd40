"""From the names and files in `tasks=` to tasks."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tf_train.config.per_task import check_task_names, settings_for
from tf_train.config.schema import Eval
from tf_train.data.columns import read_problem_rows
from tf_train.data.sources import absolute_if_file, names_a_file, names_a_file_or_folder
from tf_train.data.table import data_name
from tf_train.errors import UserError, did_you_mean
from tf_train.grading.built_in import built_in_grader, names_a_function
from tf_train.grading.custom import FunctionGrader
from tf_train.tasks.competitions import COMPETITIONS, competition_task, our_name
from tf_train.tasks.from_rows import problems_from_rows
from tf_train.tasks.harness.definitions import built_in_folder, definitions, is_built_in, is_yaml
from tf_train.tasks.harness.loading import DEFINITIONS, harness_task, study_task
from tf_train.tasks.problem import Task

NAMES = (*DEFINITIONS, *COMPETITIONS)


def load_tasks(
    sources: Sequence[str], data_dir: str | None, settings: Eval, inherited: Collection[str] = ()
) -> list[Task]:
    """`inherited` are names in `settings.per_task` that this command did not give, and that need not be a task."""
    tasks: dict[str, Task] = {}
    for source in distinct_sources(sources):
        for task in load_source(source, data_dir, settings):
            if (other := tasks.setdefault(task.name, task)).problems != task.problems:
                raise UserError(f"{other.source} and {source} both have a task named {task.name}, and they differ.")
            tasks[task.name] = task if task.group else other
    named = replace(settings, per_task={name: own for name, own in settings.per_task.items() if name not in inherited})
    check_task_names(named, {name for task in tasks.values() for name in (task.name, task.group) if name})
    return list(tasks.values())


def distinct_sources(sources: Sequence[str]) -> list[str]:
    if not sources:
        raise UserError("tasks is not set. Add 'tasks=[arc_easy]', for example.")
    by_name: dict[str, str] = {}
    for source in map(our_name, sources):
        if source not in NAMES and not is_own_task(source) and not is_built_in(source):
            known = [*NAMES, *(path.name for path in built_in_folder().iterdir() if path.is_dir())]
            raise UserError(
                f"unknown task {source}.{did_you_mean(source, known)} "
                f"A task is one of {', '.join(NAMES)}, any of lm-eval's, or a .jsonl, .csv, .parquet or .yaml file."
            )
        if by_name.setdefault(name := name_of(source), source) != source:
            raise UserError(f"the tasks {by_name[name]} and {source} would both be named {name}. Rename a file.")
    return list(by_name.values())


def name_of(source: str) -> str:
    return data_name(Path(source).expanduser()) if is_own_task(source) else our_name(source)


def is_own_task(source: str) -> bool:
    """A file or a folder. A known task keeps its meaning beside a folder of the same name."""
    if names_a_file(source):
        return True
    return names_a_file_or_folder(source) and our_name(source) not in NAMES and not is_built_in(source)


def absolute_task(source: str) -> str:
    return absolute_if_file(source) if is_own_task(source) else source


def load_source(source: str, data_dir: str | None, settings: Eval) -> list[Task]:
    name = name_of(source)
    if source in NAMES or (is_own_task(source) and not is_yaml(source)):
        tasks = [_single(source, data_dir, settings_for(settings, name))]
    else:
        members = definitions(source)
        group = None if [each.name for each in members] == [name] else name
        tasks = [
            replace(harness_task(each, data_dir, settings_for(settings, each.name, group)), group=group)
            for each in members
        ]
    return [_with_grader(replace(task, source=source), settings_for(settings, task.name, task.group)) for task in tasks]


def _single(source: str, data_dir: str | None, settings: Eval) -> Task:
    if source in DEFINITIONS:
        return study_task(source, data_dir, settings)
    if settings.few_shot:
        raise UserError(
            f"eval.few_shot: {source} has no examples to show. Set it for other tasks: eval.per_task.NAME.few_shot=5."
        )
    if source in COMPETITIONS:
        return competition_task(source, data_dir, settings.limit)
    path = Path(source).expanduser()
    has_own_function = ":" in (settings.grader or "")
    problems = problems_from_rows(read_problem_rows(path, settings.columns), needs_answer=not has_own_function)
    return Task(data_name(path), tuple(problems[: settings.limit]), per_character=settings.metric != "acc")


def _with_grader(task: Task, settings: Eval) -> Task:
    if not settings.grader or task.multiple_choice:
        return task
    if names_a_function(settings.grader):
        return replace(task, grader=FunctionGrader.find(settings.grader))
    built_in = built_in_grader(settings.grader)
    for problem in task.problems:
        built_in.check(problem.reference, task.name, problem.id)
    return replace(task, grader=None, built_in=built_in)
