"""What training has durably done: metrics, the state to resume from, and published checkpoints.

A save has three parts: VERL's state, the checkpoints since the last save, and the metrics up to that step. A checkpoint
is first written under trainer/. Replacing trainer/state.json then commits all three at once, and `recover` makes the
run folder agree with that file. It can be repeated after a crash at any point.

So no checkpoint is published that a resume would train again. On GPUs that gives other weights, and whatever had been
scored, exported or branched from the first ones would belong to another trajectory.
"""

import json
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from tf_train import atomic
from tf_train.checkpoints.checkpoint import saved_steps, step_folder, write_manifest
from tf_train.errors import RunError, UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.runtime.lease import Lease
from tf_train.training.job import TrainerJob

_STAGED = "checkpoint"
# The same short names for both trainers, beside VERL's own.
_HEADLINES = {
    "loss": ("loss", "actor/loss", "actor/pg_loss"),
    "reward": ("reward/total",),
    "entropy": ("actor/token_entropy",),
    "response_tokens": ("sampling/response_tokens",),
    "lr": ("lr", "actor/lr"),
    "grad_norm": ("grad_norm", "actor/grad_norm"),
}


@dataclass(frozen=True)
class SavedState:
    step: int
    folder: str  # under trainer/
    device: str
    processes: int


def read_state(run: RunFolder) -> SavedState | None:
    path = run.trainer / "state.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=SavedState) if path.exists() else None
    except msgspec.DecodeError:
        raise UserError(
            f"{path} is damaged. Restore it from a copy, or delete it: checkpoints and outcomes stay, and a phase that "
            "was not finished then goes on only in a new out=, with branch_from= set to its last checkpoint."
        ) from None


def last_step(run: RunFolder) -> int:
    """The newest step that left a trace. trainer/ may have been deleted to save space."""
    state = read_state(run)
    return max([state.step if state else 0, *saved_steps(run)])


def started_phases(run: RunFolder) -> list[PhaseRecord]:
    """Those that have saved a step, and so can no longer change."""
    reached = last_step(run)
    return [phase for phase in run.state.training.trained if phase.start < reached]


def can_resume(run: RunFolder) -> bool:
    state = read_state(run)
    return bool(state and state.step == last_step(run) and (run.trainer / state.folder).is_dir())


def staging_folder(job: TrainerJob, step: int) -> Path:
    return job.state_folder(step) / _STAGED


def _log_step(job: TrainerJob, step: int, metrics: Mapping[str, Any]) -> None:
    numbers = {name: _number(value) for name, value in metrics.items()}
    headlines = {
        short: numbers[name] for short, names in _HEADLINES.items() for name in reversed(names) if name in numbers
    }
    with job.run.metrics.open("a") as file:
        file.write(json.dumps({"step": step, "phase": job.plan.name, **headlines, **numbers}) + "\n")


def commit(job: TrainerJob, step: int) -> None:
    """Called by one process, once all have written their part of the save."""
    run, plan = job.run, job.plan
    # A phase that was given more steps has a checkpoint at its former end too.
    earlier = [saved for saved in saved_steps(run) if plan.start < saved < step]
    for staged in (plan.start + _step_in_phase(path.parent) for path in job.folder.glob(f"global_step_*/{_STAGED}")):
        manifest = {
            "step": staged,
            "phase": plan.name,
            "kind": "trained",
            "parent": max([plan.parent_of(staged), *earlier]),
            "method": plan.method,
            "weights": "lora" if plan.lora_rank else "full",
            "dtype": job.save_dtype,
            "chat_template": job.chat,
            "kl_reference": plan.kl_reference,
            "base": job.base,
        }
        write_manifest(staging_folder(job, staged), manifest)
    atomic.flush(job.folder)
    atomic.flush(run.metrics)
    if run.rollouts.exists():
        atomic.flush(run.rollouts)
    folder = str(job.state_folder(step).relative_to(run.trainer))
    state = SavedState(step, folder, job.placement.device, job.placement.world_size)
    atomic.write_text(run.trainer / "state.json", json.dumps(asdict(state)))
    _publish_and_prune(run, state)


def recover(run: RunFolder) -> None:
    """While no trainer runs: finish the last save, and drop whatever came after it."""
    _publish_and_prune(run, read_state(run))
    if run.metrics.exists():
        kept = len(run.metrics_up_to(last_step(run)))
        if kept < run.metrics.stat().st_size:
            os.truncate(run.metrics, kept)


def _publish_and_prune(run: RunFolder, state: SavedState | None) -> None:
    for folder in sorted(run.trainer.glob("*/global_step_*"), key=_step_in_phase):
        if state and folder.parent == (newest := run.trainer / state.folder).parent:
            step = state.step - _step_in_phase(newest) + _step_in_phase(folder)
            if step <= state.step and (folder / _STAGED).exists():
                run.checkpoints.mkdir(exist_ok=True)
                atomic.move(folder / _STAGED, step_folder(run, step))
            if folder == newest:
                continue
        shutil.rmtree(folder)


def _step_in_phase(folder: Path) -> int:
    return int(folder.name.removeprefix("global_step_"))


def _number(value: Any) -> float | None:
    """JSON has no NaN. A value that comes once for each process is averaged."""
    values = [float(each) for each in value] if isinstance(value, list) else [math.nan if value is None else value]
    mean = float(sum(values)) / len(values)
    return mean if math.isfinite(mean) else None


class Saver:
    """Inside a trainer: when to save, and what follows each step."""

    def __init__(self, job: TrainerJob) -> None:
        self._job = job
        self._last_step = self._last_state = time.monotonic()
        self._save_seconds, self._has_new_state = 0.0, False

    def needs_state(self, step: int) -> bool:
        """A large state is not worth writing with each checkpoint, unless something is waiting to score that."""
        job = self._job
        overdue = time.monotonic() - self._last_state >= job.state_minutes * 60
        if overdue or job.save_request.exists() or step == job.plan.end or step in job.waits_at:
            return True
        return job.plan.saves_at(step) and (not job.has_large_state or bool(Lease(job.run.path, "eval").holder()))

    def save(self, step: int, write_state: Callable[[], None] | None, export: Callable[[Path], None]) -> None:
        """Every process calls this after each step, and all give `write_state` or none does."""
        job, started = self._job, time.monotonic()
        if not (write_state or job.plan.saves_at(step)):
            return
        self._check_lease()
        if write_state:
            write_state()
        if job.plan.saves_at(step):
            export(staging_folder(job, step))
        atomic.flush(job.state_folder(step))
        self._save_seconds, self._has_new_state = time.monotonic() - started, bool(write_state)

    def end_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Called by one process only."""
        self._check_lease()
        now = time.monotonic()
        timing = {"seconds": now - self._last_step, "save_seconds": self._save_seconds}
        _log_step(self._job, step, timing | dict(metrics))
        if self._has_new_state:
            commit(self._job, step)
            self._job.save_request.unlink(missing_ok=True)
            self._last_state = now
        if step in self._job.waits_at:
            self._job.waiting.touch()
            while self._job.waiting.exists():
                time.sleep(0.1)
            now = time.monotonic()
        self._last_step, self._save_seconds, self._has_new_state = now, 0.0, False

    def _check_lease(self) -> None:
        """Ctrl-Z stops the command and its heartbeat, but not us, and another host may then take the run."""
        if Lease(self._job.run.path, "train").token() not in (None, self._job.lease_token):
            raise RunError("another command has taken over this run")
