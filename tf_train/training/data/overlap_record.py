"""A run's record of overlap, from which verdicts learn the problems to leave out. Every sweep completes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from tf_train.checkpoints.checkpoint import MANIFEST
from tf_train.checkpoints.locations import Entries, source_run
from tf_train.config.per_task import settings_for, unlimited
from tf_train.config.schema import Eval
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import Overlap, PhaseRecord
from tf_train.tasks.catalog import held_out_of, load_source
from tf_train.tasks.problem import Task
from tf_train.terminal import warn
from tf_train.training.checkpoint_commit import started_phases
from tf_train.training.data.overlap import ProblemText, Sources, count_overlaps, overlap_warning
from tf_train.training.data.study_data import TrainedRows


def training_run(checkpoints: Entries, out: RunFolder) -> RunFolder | None:
    """The run of ours that trained them, even where they are named one by one."""
    if run := source_run(checkpoints, out):
        return run
    listed = checkpoints.values() if isinstance(checkpoints, Mapping) else checkpoints or ()
    names = [checkpoints] if isinstance(checkpoints, str) else listed
    folders = (Path(str(name)).expanduser().resolve() for name in names)
    runs = [RunFolder(each.parent.parent) for each in folders if (each / MANIFEST).exists()]
    return next((run for run in reversed(runs) if run.state_file.path.exists()), None)


def complete_overlaps(
    run: RunFolder, tasks: Sequence[Task], settings: Eval, trained_in: RunFolder, data_dir: str | None
) -> None:
    """The training data is read only for a task that is new or has changed."""
    training = trained_in.state.training
    if not (phases := [phase for phase in training.all_phases if phase.data]):
        return
    known = {_key(each): each for each in (*training.overlap, *run.state.training.overlap)}
    readers, new = TrainedRows.of_run(trained_in, data_dir), list[Overlap]()

    @cache
    def unlimited_tasks(source: str) -> dict[str, Task]:
        with suppress(UserError):
            loaded = load_source(source, data_dir, unlimited(settings), held_out_of(trained_in))
            return {task.name: task for task in loaded}
        return {}

    limits = {task.name: settings_for(settings, task.name, task.group).limit for task in tasks}
    scored = {
        task.name: _task_fingerprint(replace(task, problems=task.problems[: limits[task.name]])) for task in tasks
    }
    for phase in phases:
        marks = {name: _comparison_id(phase, content) for name, content in scored.items()}
        stored = {task.name: known.get((phase.name, task.name, None)) for task in tasks}
        # Whole tasks are compared, so that a higher eval.limit needs no training data.
        due = [
            unlimited_tasks(task.source).get(task.name, task) if len(task.problems) == limits[task.name] else task
            for task in tasks
            if not _is_settled(stored[task.name], marks[task.name], phase)
        ]
        for count in _counts(phase, due, stored, marks, readers[phase.name]):
            new.append(count)
            before = stored[str(count.task)]
            if count.unchecked or (count.rows and (not before or before.problem_ids != count.problem_ids)):
                warn(overlap_warning(count))
    run.save_overlap(list((known | {_key(each): each for each in new}).values()))


def _counts(
    phase: PhaseRecord,
    tasks: Sequence[Task],
    stored: Mapping[str, Overlap | None],
    marks: Mapping[str, str],
    reader: TrainedRows,
) -> Iterator[Overlap]:
    whole, to_count = {task.name: _comparison_id(phase, _task_fingerprint(task)) for task in tasks}, []
    for task in tasks:
        if (count := stored[task.name]) and whole[task.name] in count.compared:
            yield msgspec.structs.replace(count, compared=[*count.compared, marks[task.name]])
        else:
            to_count.append(task)
    try:
        counts = count_overlaps({phase.name: reader.read(phase)}, {}, to_count) if to_count else []
    except UserError as error:
        for task in to_count:  # problems that matched before stay left out
            count = stored[task.name] or Overlap(phase=phase.name, task=task.name, rows=0, of=phase.rows or 0)
            yield msgspec.structs.replace(count, unchecked=str(error), compared=[_attempt_id(marks[task.name], phase)])
        return
    for task, count in zip(to_count, counts, strict=True):
        yield msgspec.structs.replace(count, compared=list(dict.fromkeys([whole[task.name], marks[task.name]])))


def _is_settled(count: Overlap | None, mark: str, phase: PhaseRecord) -> bool:
    """A check that failed is tried again once a file has changed, and each time for data that is no file."""
    if count and count.unchecked:
        return all(Path(source).is_file() for source in phase.data) and _attempt_id(mark, phase) in count.compared
    return bool(count and mark in count.compared)


def _attempt_id(mark: str, phase: PhaseRecord) -> str:
    """Names a comparison that failed, with the data files as they were then."""
    files = (Path(source).stat() for source in phase.data if Path(source).is_file())
    return fingerprint(mark, [(each.st_size, each.st_mtime_ns) for each in files])


def overlaps_before_training(
    run: RunFolder,
    phases: Sequence[PhaseRecord],
    rows: Mapping[str, Sources],
    inherited: Sequence[PhaseRecord],
    tasks: Sequence[Task],
    data_dir: str | None,
) -> list[Overlap]:
    """The run's record, with counts for the `rows` of its `phases`. Those of phases that have trained stay."""
    earlier, reader = {}, TrainedRows(inherited, data_dir)
    for phase in (phase for phase in inherited if phase.data):
        try:
            earlier[phase.name] = reader.read(phase)
        except UserError as error:
            warn(f"overlap with the inherited phase {phase.name} is not checked: {error}")
    training = run.state.training
    may_change = {phase.name for phase in training.trained if phase not in started_phases(run)}
    records, contents = {phase.name: phase for phase in phases}, {task.name: _task_fingerprint(task) for task in tasks}
    kept = {_key(count): count for count in training.overlap if count.phase not in may_change}
    for count in count_overlaps(rows, earlier, tasks):
        compared = [_comparison_id(records[count.phase], contents[count.task])] if count.task else []
        if not (compared and (before := kept.get(_key(count))) and compared[0] in before.compared):
            kept[_key(count)] = msgspec.structs.replace(count, compared=compared)
    return list(kept.values())


def _key(count: Overlap) -> tuple[str, str | None, str | None]:
    return count.phase, count.task, count.earlier_phase


def _task_fingerprint(task: Task) -> str:
    return fingerprint(list(map(ProblemText.of, task.problems)))


def _comparison_id(phase: PhaseRecord, content: str) -> str:
    """`Overlap.compared` lists these, so that the same rows and problems are not compared twice."""
    return fingerprint(phase.data_fingerprint, content)
