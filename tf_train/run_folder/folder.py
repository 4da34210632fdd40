"""The run folder: where each thing lives, and the record in config.yaml that says whose folder it is."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from tf_train import atomic
from tf_train.errors import RunError, UserError
from tf_train.runtime.lease import Lease

FORMAT_VERSION = 2
_PACKAGES = {"tf-train", "torch", "transformers", "peft", "verl", "ray", "lm-eval", "math-verify", "vllm"}


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path}: its format version is {version}, and this release reads up to {FORMAT_VERSION}. Upgrade tf-train."
        )


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self.trainer = self.path / "trainer"
        self.metrics = self.path / "metrics.jsonl"
        self.outcomes = self.path / "outcomes"
        self.superseded = self.path / "superseded"
        self.protocols = self.path / "protocols"
        self.scores = self.path / "scores.parquet"
        self.recheck = self.path / "recheck"
        self.verdicts = self.path / "verdicts"
        self.tokenizer = self.path / "tokenizer"
        self.scratch = self.path / ".scratch"
        self.report = self.path / "report"
        self.runs = self.path / "runs"
        self.logs = self.path / "logs"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        run = cls(path)
        if not run.record():
            raise UserError(f"{path}: there is no run here (no config.yaml). Set out= to a run's folder.")
        return run

    def record(self) -> dict[str, Any]:
        """The content of config.yaml: empty for a new run, and an error for a folder that is someone else's."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"out={self.path} is a file. Name a folder.")
        if not self.config.exists():
            for ours in (self.checkpoints, self.trainer, self.metrics, self.outcomes, self.report):
                if ours.exists():
                    raise UserError(f"{self.path} holds {ours.name}, but no tf-train run. Choose another out=.")
            return {}
        try:
            record = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError:
            record = None
        if not isinstance(record, dict) or "format_version" not in record:
            raise UserError(f"{self.config} is damaged, or is not tf-train's. Choose another out=.")
        check_format(record["format_version"], self.config)
        return record

    def update_record(self, values: dict[str, Any]) -> None:
        with Lease(self.path, "record").on_this_host():
            versions = {
                name: package.version for name in sorted(_PACKAGES) for package in metadata.distributions(name=name)
            }
            record = {**self.record(), **values, "format_version": FORMAT_VERSION, "versions": versions}
            atomic.write_text(self.config, yaml.safe_dump(record, sort_keys=False, allow_unicode=True))

    def read_metrics(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines of metrics.jsonl from byte `offset` on, and the offset after them."""
        if not self.metrics.exists():
            return [], 0
        with self.metrics.open("rb") as file:
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        return [json.loads(line) for line in lines], offset + sum(map(len, lines))

    def metrics_up_to(self, step: int) -> bytes:
        """The start of metrics.jsonl, without a line that a crash cut short."""
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        return b"".join(line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= step)

    def log(self, name: str) -> Path:
        self.logs.mkdir(parents=True, exist_ok=True)
        return self.logs / name

    def nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def runs_inside(self) -> list["RunFolder"]:
        """A study's controls and other models, and any branch that was put beside them."""
        return [RunFolder(path.parent) for path in sorted(self.runs.glob("*/config.yaml"))]

    @contextmanager
    def working(self, activity: str) -> Iterator[int]:
        """Be the only one at `activity`, and leave word of a failure. Yields the lock's file descriptor."""
        with Lease(self.path, activity).held() as descriptor:
            self._failure(activity).unlink(missing_ok=True)
            try:
                yield descriptor
            except (RunError, OSError) as error:
                with suppress(OSError):
                    atomic.write_text(self._failure(activity), str(error))
                raise

    def last_failure(self, activity: str) -> str | None:
        return self._failure(activity).read_text("utf-8") if self._failure(activity).exists() else None

    def _failure(self, activity: str) -> Path:
        return self.logs / f"{activity}.failed"
