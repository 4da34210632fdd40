"""From the names and files in `tasks=` to tasks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tf_train.config.per_task import check_task_names, our_name, settings_for
from tf_train.config.schema import ABILITIES, ABILITY_TASKS, HOLDOUT, Eval
from tf_train.data.columns import read_problem_rows
from tf_train.data.sources import absolute_if_file, names_a_file, names_a_file_or_folder
from tf_train.data.table import Row, data_name
from tf_train.errors import UserError, did_you_mean
from tf_train.grading.built_in import built_in_grader, names_a_function
from tf_train.grading.custom import FunctionGrader
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.abilities.members import ability_task
from tf_train.tasks.competitions import COMPETITIONS, competition_task
from tf_train.tasks.drift_prompts import DRIFT, drift_task
from tf_train.tasks.harness.definitions import NotInDataDir, built_in_folder, definitions, is_built_in, is_yaml
from tf_train.tasks.harness.loading import DEFINITIONS, harness_task, study_task
from tf_train.tasks.own_file import file_task, rows_task
from tf_train.tasks.problem import Measure, Task
from tf_train.tasks.protocol import scores_given_text
from tf_train.terminal import say, warn

KNOWN_TASKS = (*DEFINITIONS, *COMPETITIONS)
RETENTION = "retention"
RETENTION_SUITE = ("mmlu", "hellaswag", "winogrande", "truthfulqa_mc2", "ifeval", "gsm8k", "wikitext", DRIFT)
_OUR_OWN = (DRIFT, HOLDOUT, RETENTION, ABILITIES, *ABILITY_TASKS)

HeldOut = Callable[[], Mapping[str, Sequence[Row]]]  # gives the rows that training kept out, by their task's name


def held_out_of(run: RunFolder) -> HeldOut:
    return lambda: {
        path.stem: read_problem_rows(path, {}) for path in sorted(run.held_out_in.holdout.glob("holdout*.jsonl"))
    }


def load_tasks(
    sources: Sequence[str],
    data_dir: str | None,
    settings: Eval,
    inherited: Collection[str] = (),
    held_out: HeldOut = dict,
) -> list[Task]:
    """`inherited` are names in `settings.per_task` that this command did not give, and that need not be a task."""
    tasks: dict[str, Task] = {}
    for source in distinct_sources(sources, settings):
        for task in load_source(source, data_dir, settings, held_out):
            if (other := tasks.setdefault(task.name, task)).problems != task.problems:
                raise UserError(f"{other.source} and {source} both have a task named {task.name}, and they differ.")
            tasks[task.name] = task if task.group else other
    named = replace(settings, per_task={name: own for name, own in settings.per_task.items() if name not in inherited})
    check_task_names(named, {name for task in tasks.values() for name in (task.name, task.group) if name})
    return list(tasks.values())


def distinct_sources(sources: Sequence[str], settings: Eval) -> list[str]:
    """With the tasks of `retention` and of `abilities` in their place."""
    if not sources:
        raise UserError("tasks is not set. Add 'tasks=[arc_easy]', for example.")
    by_name: dict[str, str] = {}
    suite = (*RETENTION_SUITE, "humaneval") if settings.run_code else RETENTION_SUITE
    suites = {RETENTION: suite, ABILITIES: ABILITY_TASKS}
    for source in (our_name(each) for named in sources for each in suites.get(named, [named])):
        if source not in (*_OUR_OWN, *KNOWN_TASKS, *suite) and not is_own_task(source) and not is_built_in(source):
            known = [*_OUR_OWN, *KNOWN_TASKS, *(path.name for path in built_in_folder().iterdir() if path.is_dir())]
            ours = [name for name in (*_OUR_OWN, *KNOWN_TASKS) if name not in ABILITY_TASKS]
            raise UserError(
                f"unknown task {source}.{did_you_mean(source, known)} "
                f"A task is one of {', '.join(ours)}, any of lm-eval's, "
                "or a .jsonl, .csv, .parquet, .txt or .yaml file."
            )
        if by_name.setdefault(name := name_of(source), source) != source:
            raise UserError(f"the tasks {by_name[name]} and {source} would both be named {name}. Rename a file.")
    return list(by_name.values())


def name_of(source: str) -> str:
    return data_name(Path(source).expanduser()) if is_own_task(source) else our_name(source)


def is_own_task(source: str) -> bool:
    """A file or a folder. A known task keeps its meaning beside a folder of the same name."""
    if source in _OUR_OWN:
        return False
    if names_a_file(source):
        return True
    return names_a_file_or_folder(source) and our_name(source) not in KNOWN_TASKS and not is_built_in(source)


def is_single_task(source: str) -> bool:
    """One of ours or a user's data, as opposed to a name or a YAML file of lm-eval's, which may be a group."""
    return source in (DRIFT, *ABILITY_TASKS, *KNOWN_TASKS) or (is_own_task(source) and not is_yaml(source))


def absolute_task(source: str) -> str:
    return absolute_if_file(source) if is_own_task(source) else source


def load_source(source: str, data_dir: str | None, settings: Eval, held_out: HeldOut = dict) -> list[Task]:
    if source in ABILITY_TASKS:  # no setting gives it another grader or measure. The limit is applied as it is asked
        return [replace(ability_task(source), source=source)]
    if source == HOLDOUT:
        tasks = _held_out_tasks(held_out(), settings)
    elif is_single_task(source):
        tasks = [_single(source, data_dir, settings_for(settings, name_of(source)))]
    else:
        tasks = _harness_tasks(source, data_dir, settings)
    return [_as_asked(replace(task, source=source), settings_for(settings, task.name, task.group)) for task in tasks]


def _held_out_tasks(rows: Mapping[str, Sequence[Row]], settings: Eval) -> list[Task]:
    if not rows:
        raise UserError("the task holdout is the rows that train.holdout keeps out of training, and this run has none.")
    return [rows_task(name, own, settings_for(settings, name), is_held_out=True) for name, own in rows.items()]


def _harness_tasks(source: str, data_dir: str | None, settings: Eval) -> list[Task]:
    members, name = definitions(source), name_of(source)
    group = None if [each.name for each in members] == [name] else name
    tasks, absent = [], []
    for each in members:
        try:
            task = harness_task(each, data_dir, settings_for(settings, each.name, group))
            tasks.append(replace(task, group=group, group_size=len(members) if group else None))
        except NotInDataDir as error:
            absent.append(error)
    if not tasks:
        raise absent[0]
    if absent:
        warn(f"only {len(tasks)} of the {len(members)} tasks of {name} are scored. The first that is not: {absent[0]}")
    return tasks


def _single(source: str, data_dir: str | None, settings: Eval) -> Task:
    if source in DEFINITIONS:
        return study_task(source, data_dir, settings)
    if source == DRIFT:
        return drift_task()
    if settings.few_shot:
        raise UserError(
            f"eval.few_shot: {source} has no examples to show. Set it for other tasks: eval.per_task.NAME.few_shot=5."
        )
    if source in COMPETITIONS:
        return competition_task(source, data_dir, settings.limit)
    task = file_task(Path(source).expanduser(), settings)
    if task.measures == Measure.DRIFT:
        say(f"{source} has no answers, so its prompts measure drift. If it has some, set eval.columns.answer=NAME.")
    return task


def _as_asked(task: Task, settings: Eval) -> Task:
    task = replace(task, problems=task.problems[: settings.limit])
    if task.is_completion and task.grader and settings.chat_template:
        warn(f"{task.name} asks for the rest of a program, which few models give in a chat. Try {task.name}_instruct.")
    if settings.likelihood and task.measures == Measure.ACCURACY:
        if all(each.solution or each.completion or each.right_choice for each in task.problems):
            task = replace(task, measures=task.measures | Measure.LIKELIHOOD)
        else:
            warn(f"eval.likelihood leaves out {task.name}, which does not have a reference solution for each problem.")
    if settings.kl and Measure.DOCUMENTS not in task.measures and not scores_given_text(task):
        task = replace(task, measures=task.measures | Measure.KL)
    return _with_grader(task, settings) if Measure.ACCURACY in task.measures else task


def _with_grader(task: Task, settings: Eval) -> Task:
    if not settings.grader or task.multiple_choice:
        return task
    if names_a_function(settings.grader):
        return replace(task, grader=FunctionGrader.find(settings.grader))
    built_in = built_in_grader(settings.grader)
    for problem in task.problems:
        built_in.check(problem.reference, task.name, problem.id)
    return replace(task, grader=None, built_in=built_in)
