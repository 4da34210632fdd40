"""The one writer of what a run's state says of its sweeps, and what a new sweep must not contradict."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tf_train import atomic
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.lineage import first_difference, thinned
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.weights import copy_small_files
from tf_train.config.schema import Eval
from tf_train.data.sources import names_a_file
from tf_train.errors import UserError
from tf_train.results.schema import LIKELIHOODS, OUTCOMES
from tf_train.results.store import OutcomeStore, stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import EvaluatedTask, EvaluationState, HubRecord
from tf_train.tasks.catalog import absolute_task
from tf_train.tasks.measurements import PreparedTask


def check_task_sources(prepared_tasks: Sequence[PreparedTask], run: RunFolder) -> None:
    """A file under another path may take a task's name only as a copy or a revision of it."""
    evaluated = run.state.evaluation.evaluated
    for prepared, *_ in _by_task(prepared_tasks):
        name, source = prepared.name, absolute_task(prepared.task.source)
        before = evaluated[name].source if name in evaluated else source
        if before != source and (names_a_file(before) or names_a_file(source)):
            ours = {(name, problem.content) for problem in prepared.task.problems}
            if prepared.store is LIKELIHOODS:
                ours = {(name, prepared.content(problem)) for problem in prepared.problems.values()}
            if ours.isdisjoint(OutcomeStore(run, prepared.store).distinct(["task", "problem_content"])):
                raise UserError(f"{source}: the run has another task named {name}, from {before}. Rename the file.")


def record_training(run: RunFolder, abandoned: Sequence[int], losses: Mapping[int, str]) -> None:
    """By its losses, a later command knows more checkpoints of this training, even once these are gone."""
    known = run.state.evaluation.sweep.losses
    is_shorter = max(losses, default=0) < max(known, default=0) and first_difference(known, losses) is None
    update(run, abandoned=list(abandoned), losses=known if is_shorter else thinned(losses))


def record_rewind(run: RunFolder, last_kept: int, abandoned: Collection[int]) -> None:
    """A trainer goes on from an earlier step. What is known of the later ones is of a training that it gave up."""
    sweep = run.state.evaluation.sweep
    by_step = {
        name: {step: each for step, each in getattr(sweep, name).items() if step <= last_kept}
        for name in ("losses", "doubts", "chat_formats")
    }
    own_template = [step for step in sweep.own_template_steps if step <= last_kept]
    update(run, abandoned=sorted({*sweep.abandoned, *abandoned}), own_template_steps=own_template, **by_step)


def record_put_off(run: RunFolder, tasks: Sequence[str]) -> None:
    update(run, put_off=list(tasks))


def record_left_over(run: RunFolder, stamps: Mapping[int, str]) -> None:
    update(run, left_over=dict(stamps))


def record_tasks(tasks: Sequence[PreparedTask], settings: Eval, model: ModelUnderTest, run: RunFolder) -> None:
    earlier, protocol = run.state.evaluation, tasks[0].protocol
    evaluated = {
        each.name: EvaluatedTask(
            source=absolute_task(each.task.source),
            protocol=each.protocol.fingerprint,
            problems=len(each.all_problems),
            samples=each.samples,
            group=each.task.group,
            group_size=each.task.group_size,
            stores={
                one.store.folder: one.protocol.fingerprint for one in (each, *more) if more or one.store is not OUTCOMES
            },
            scored=len(each.problems) if each.stops_early else None,
            not_checked=each.not_checked or None,
        )
        for each, *more in _by_task(tasks)
    }
    sweep = earlier.sweep
    # Where the user asks for float32, the engine follows from that and not from the machine.
    if not (sweep.default_engine or settings.engine or settings.dtype == "float32"):
        sweep = replace(sweep, default_engine=protocol.engine)
    if not settings.dtype:
        sweep = replace(sweep, default_dtype=protocol.dtype)
    run.save_evaluation(EvaluationState(earlier.evaluated | evaluated, sweep))
    if (model.chat or not model.base) and not run.tokenizer.exists():  # the trainer may delete its checkpoint
        copy_small_files(model.template_folder, partial := run.path / ".tokenizer")
        for index in partial.glob("*.index.json"):
            index.unlink()
        atomic.move(partial, run.tokenizer)
    for protocol in (each.protocol for each in tasks):
        atomic.write_text(run.protocols / f"{protocol.fingerprint}.json", json.dumps(protocol.record(), indent=2))


def record_steps(run: RunFolder, steps: Collection[int], failed: Mapping[int, Exception]) -> None:
    """For `status` and the report, which must not take a missing step for the end of training."""
    causes = {step: str(error) for step, error in sorted(failed.items())}
    commits = run.state.evaluation.sweep.commits
    if any(pin.step in failed for pin in commits.values()):  # one that gave no outcome may be mended on the hub
        scored = {weights for _, weights in stored_weights(run)}
        commits = {name: pin for name, pin in commits.items() if pin.step not in failed or pin.weights in scored}
    update(run, steps=sorted({*steps, *failed}), failed=causes, commits=commits)


def forget_failures(run: RunFolder) -> None:
    """Before a sweep whose own failures are watched for."""
    update(run, failed={})


def record_checkpoints(run: RunFolder, checkpoints: Sequence[Checkpoint]) -> None:
    """Like a step's outcomes, the doubts about it outlive its checkpoint."""
    earlier = run.state.evaluation.sweep
    doubts = earlier.doubts | {each.step: list(each.doubts) for each in checkpoints if each.doubts is not None}
    commits = {
        each.name: HubRecord(each.commit, each.step, each.weights, each.rank, each.phase, each.kind)
        for each in checkpoints
        if each.commit
    }
    overridden = {each.overridden_base for each in checkpoints if each.overridden_base}
    update(
        run,
        commits=earlier.commits | commits,
        doubts={step: said for step, said in sorted(doubts.items()) if said},
        overridden_bases=sorted({*earlier.overridden_bases, *overridden}),
    )


def _by_task(prepared_tasks: Sequence[PreparedTask]) -> list[list[PreparedTask]]:
    return [list(own) for _, own in groupby(prepared_tasks, lambda each: each.name)]


def update(run: RunFolder, **changes: Any) -> None:
    """`changes` are fields of `SweepRecord`."""
    earlier = run.state.evaluation
    run.save_evaluation(replace(earlier, sweep=replace(earlier.sweep, **changes)))
