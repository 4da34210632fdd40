"""Inside a trainer: when to save, and what follows each step."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
        self._last_step = self._last_save = time.monotonic()
        self._save_seconds: float | None = None

    def is_due(self, step: int) -> bool:
        overdue = time.monotonic() - self._last_save >= self._job.state_minutes * 60
        return self._job.plan.saves_at(step) or overdue or self._job.save_request.exists()

    @contextmanager
    def saving(self, step: int) -> Iterator[Path | None]:
        """The block writes VERL's state, and a checkpoint too if a folder is yielded for one."""
        self._check_lease()
        started = time.monotonic()
        yield checkpoint_commit.staging_folder(self._job, step) if self._job.plan.saves_at(step) else None
        atomic.flush(self._job.state_folder(step))
        self._last_save = time.monotonic()
        self._save_seconds = self._last_save - started

    def end_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Called by one process only."""
        self._check_lease()
        now = time.monotonic()
        timing = {"seconds": now - self._last_step, "save_seconds": self._save_seconds or 0.0}
        checkpoint_commit.log_step(self._job, step, timing | dict(metrics))
        if self._save_seconds is not None:
            checkpoint_commit.commit(self._job, step)
            self._job.save_request.unlink(missing_ok=True)
        if step in self._job.waits_at:
            self._job.waiting.touch()
            while self._job.waiting.exists():
                time.sleep(0.1)
            now = time.monotonic()
        self._last_step, self._save_seconds = now, None

    def _check_lease(self) -> None:
        """Ctrl-Z stops the command and its heartbeat, but not us, and another host may then take the run."""
        if Lease(self._job.run.path, "train").token() not in (None, self._job.lease_token):
            raise RunError("another command has taken over this run")
