"""`status`: what is done, running, failed and left."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.pipeline.report import last_trained_step
from tf_train.pipeline.settings.settle import stored_config
from tf_train.pipeline.study_runs import runs_not_started
from tf_train.results.schema import BASE_SAMPLES, IDENTITY, OUTCOMES, STORES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import EvaluatedTask, RunState, TrainingState
from tf_train.runtime.lease import Lease
from tf_train.terminal import printable, step_list, warn
from tf_train.training.data.overlap import overlap_warning


def main(request: Request) -> None:
    main_run = RunFolder.existing(require(request.config.out, "out", "runs/first"))
    for run in [main_run, *main_run.runs_inside()]:
        if run.has_lost_its_state:
            warn(run.state_file.missing_message())
        state = run.state
        for line in [
            f"Run {run.path}: {state.model or state.checkpoints or 'imported results'}",
            *_training(run, state.training),
            *_evaluation(run, state),
            "",
        ]:
            print(printable(line))
    for name in runs_not_started(main_run):
        print(printable(f"Run {main_run.runs / name}: not started"))


def _activity(run: RunFolder, activity: str) -> str | None:
    if holder := Lease(run.path, activity).holder():
        return f"running ({holder})"
    return f"failed: {failure}" if (failure := run.last_failure(activity)) else None


def _training(run: RunFolder, training: TrainingState) -> Iterator[str]:
    phases, saved, activity = training.trained, last_trained_step(run), _activity(run, "train")
    if stop := run.state.guard:
        keep = f"step {stop.keep}" if stop.keep else "the base model"
        activity = activity or f"ended by the guard. At step {stop.step}: {stop.evidence}. Keep {keep}"
    if not phases:
        yield from [f"  Training: {activity}"] if stop else []
        return
    yield f"  Training: {activity or ('done' if saved >= phases[-1].last_saved else 'stopped')}"
    if origin := training.origin:
        yield f"    branched from step {origin.step} of {origin.run}"
    running = activity is not None and activity.startswith("running")
    reached = max([saved, *(line["step"] for line in run.read_metrics()[0][-1:] if running)])
    for phase in phases:
        start, end = phase.start, phase.last_saved
        if saved >= end:
            state = "done"
        elif reached > start:
            state = f"at step {reached}, {end - reached} left; it would resume after step {max(saved, start)}"
        else:
            state = "not started"
        yield f"    {phase.name} ({phase.method}, steps {start + 1} to {end}): {state}"
    yield f"  Checkpoints: {step_list(saved_steps(run)) or 'none yet'}"
    yield from (f"  Overlap: {overlap_warning(count)}" for count in training.overlap if count.rows or count.unchecked)


def _evaluation(run: RunFolder, state: RunState) -> Iterator[str]:
    if imported := state.imported:
        yield f"  Imported from: {', '.join(imported.contents)}"
        if activity := _activity(run, "eval"):
            yield f"  Grading: {activity}"
        return
    sweep, settings, lines, complete = state.evaluation.sweep, stored_config(run).eval, [], True
    steps = set(sweep.steps or [0])
    if not (settings.steps or settings.every):
        steps.update(saved_steps(run))
    for each in stored_counts(run):
        done, task = sum(min(each.by_step.get(step, 0), each.wanted) for step in steps), each.task
        line = f"    {each.name}: {done:,} of {each.wanted * len(steps):,} {each.store.replace('/', ' ')}"
        if task.asked < task.problems:
            line += f", on {task.asked:,} of its {task.problems:,} problems (eval.until_decided)"
        if left := each.incomplete(steps):
            line, complete = f"{line}; left: steps {step_list(left)}", False
        lines.append(line)
    progress = "done" if complete else "incomplete"
    yield f"  Evaluation: {_activity(run, 'eval') or (progress if lines else 'not started')}"
    yield from lines
    yield from (f"    step {step} failed: {cause}" for step, cause in sweep.failed.items())


@dataclass(frozen=True)
class StoredCounts:
    """One task's results in one store, under its present protocol."""

    name: str
    task: EvaluatedTask
    store: str
    wanted: int  # at each step
    by_step: dict[int, int]

    def incomplete(self, steps: Iterable[int]) -> list[int]:
        return sorted(step for step in steps if self.by_step.get(step, 0) < self.wanted)


def stored_counts(run: RunFolder) -> Iterator[StoredCounts]:
    layouts = (layout for layout in STORES if layout is not BASE_SAMPLES)
    stores = {layout.folder: OutcomeStore(run, layout).load([*IDENTITY, "protocol"]) for layout in layouts}
    for name, task in run.state.evaluation.evaluated.items():
        if task.not_checked:
            continue
        for store, protocol in (task.stores or {OUTCOMES.folder: task.protocol}).items():
            if (rows := stores.get(store)) is not None:
                counts = rows[(rows["task"] == name) & (rows["protocol"] == protocol)].groupby("step").size()
                wanted = task.asked * (task.samples if store == OUTCOMES.folder else 1)
                yield StoredCounts(name, task, store, wanted, counts.to_dict())
