"""Inside a trainer: when to save, and what follows each step."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.errors import RunError
from tf_train.runtime.lease import Lease
from tf_train.training import checkpoint_commit
from tf_train.training.job import TrainerJob


class Saver:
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
            export(checkpoint_commit.staging_folder(job, step))
        atomic.flush(job.state_folder(step))
        self._save_seconds, self._has_new_state = time.monotonic() - started, bool(write_state)

    def end_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Called by one process only."""
        self._check_lease()
        now = time.monotonic()
        timing = {"seconds": now - self._last_step, "save_seconds": self._save_seconds}
        checkpoint_commit.log_step(self._job, step, timing | dict(metrics))
        if self._has_new_state:
            checkpoint_commit.commit(self._job, step)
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
