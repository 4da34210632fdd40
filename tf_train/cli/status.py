"""What is done, running, failed and left."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.pipeline.study_runs import runs_not_started
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.lease import Lease
from tf_train.terminal import printable, step_list
from tf_train.training import checkpoint_commit
from tf_train.training.data.overlap import overlap_warning


def main(config: Config, given: set[str]) -> None:
    main_run = RunFolder.existing(require(config.out, "out", "runs/first"))
    for run in [main_run, *main_run.runs_inside()]:
        record = run.record()
        for line in [
            f"Run {run.path}: {record.get('model') or record.get('checkpoints') or 'imported results'}",
            *_training(run, record),
            *_evaluation(run, record),
            "",
        ]:
            print(printable(line))
    for name in runs_not_started(main_run):
        print(printable(f"Run {main_run.runs / name}: not started"))


def _activity(run: RunFolder, activity: str) -> str | None:
    if holder := Lease(run.path, activity).holder():
        return f"running ({holder})"
    return f"failed: {failure}" if (failure := run.last_failure(activity)) else None


def _training(run: RunFolder, record: dict[str, Any]) -> Iterator[str]:
    phases, saved, activity = record.get("trained", []), checkpoint_commit.last_step(run), _activity(run, "train")
    if not phases:
        return
    yield f"  Training: {activity or ('done' if saved >= phases[-1]['start'] + phases[-1]['steps'] else 'stopped')}"
    if origin := record.get("origin"):
        yield f"    branched from step {origin['step']} of {origin['run']}"
    running = activity is not None and activity.startswith("running")
    reached = max([saved, *(line["step"] for line in run.read_metrics()[0][-1:] if running)])
    for phase in phases:
        start, end = phase["start"], phase["start"] + phase["steps"]
        if saved >= end:
            state = "done"
        elif reached > start:
            state = f"at step {reached}, {end - reached} left; it would resume after step {max(saved, start)}"
        else:
            state = "not started"
        yield f"    {phase['name']} ({phase['method']}, steps {start + 1} to {end}): {state}"
    yield f"  Checkpoints: {step_list(saved_steps(run)) or 'none yet'}"
    yield from (f"  Overlap: {overlap_warning(count)}" for count in record.get("overlap", []) if count["rows"])


def _evaluation(run: RunFolder, record: dict[str, Any]) -> Iterator[str]:
    if imported := record.get("imported"):
        yield f"  Imported from: {', '.join(imported['contents'])}"
        yield from (f"  Grading: {activity}" for activity in [_activity(run, "eval")] if activity)
        return
    outcomes = OutcomeStore(run).load(["task", "step", "problem_id", "sample", "protocol"])
    sweep, lines, complete = record.get("sweep", {}), [], True
    picked = any(record.get("eval", {}).get(key) for key in ("steps", "every"))
    steps = sorted({*sweep.get("steps", [0]), *([] if picked else saved_steps(run))})
    for task, asked in record.get("evaluated", {}).items():
        current: pd.DataFrame = outcomes[(outcomes["task"] == task) & (outcomes["protocol"] == asked["protocol"])]
        each, counts = asked["problems"] * asked["samples"], current.groupby("step").size()
        done, left = sum(min(counts.get(s, 0), each) for s in steps), [s for s in steps if counts.get(s, 0) < each]
        lines.append(
            f"    {task}: {done:,} of {each * len(steps):,} outcomes" + f"; left: steps {step_list(left)}" * bool(left)
        )
        complete &= not left
    idle = "not started" if not lines else "done" if complete else "incomplete"
    yield f"  Evaluation: {_activity(run, 'eval') or idle}"
    yield from lines
    yield from (f"    step {step} failed: {cause}" for step, cause in sweep.get("failed", {}).items())
