"""Where each thing lives in a run folder, and how config.yaml is read and changed."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tf_train import atomic
from tf_train.config.arguments import shell_word
from tf_train.errors import RunError, UserError, first_line
from tf_train.run_folder.migration import FORMAT_VERSION, check_format, migrate_state
from tf_train.run_folder.state import (
    BaseRecord,
    EvaluationState,
    GuardStop,
    ImportState,
    Overlap,
    RunState,
    TrainingState,
)
from tf_train.runtime.lease import Lease

_PACKAGES = ("lm-eval", "math-verify", "peft", "ray", "tf-train", "torch", "transformers", "verl", "vllm")
# Every store of `results.schema` lies in a folder that one of these matches.
STORE_PATTERNS = ("outcomes", "likelihoods", "drift/*")
STORE_FOLDERS = tuple(pattern.partition("/")[0] for pattern in STORE_PATTERNS)
_OUR_FOLDERS = (*STORE_FOLDERS, "checkpoints", "scores.parquet")
_LAST_KEYS = ("versions", "format_version")


class DamagedState(UserError):
    """The run's outcomes can still be read."""


class StateFile:
    """config.yaml: parsed once for each content, changed under a lock, and named when it is damaged."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.yaml"
        self.backup = folder / ".config.backup.yaml"

    def read(self) -> tuple[dict[str, Any], RunState]:
        """The whole document, which callers must not change, and the state in it. Both are empty with no file."""
        if not self.path.exists():
            return {}, RunState()
        try:
            return _parse(self.path.read_bytes(), self.path)
        except (yaml.YAMLError, msgspec.ValidationError) as error:
            raise self.damaged(first_line(error)) from None

    def update(self, values: Mapping[str, Any]) -> None:
        """Nothing is written if the file already says the same."""
        values = msgspec.to_builtins(values)
        if self.path.exists() and self.read()[0] | values == self.read()[0]:
            return
        with Lease(self.path.parent, "record").on_this_host():
            document = {key: value for key, value in (self.read()[0] | values).items() if key not in _LAST_KEYS}
            # The format version comes last, so that a file which was cut short has none.
            document |= {"versions": _versions(), "format_version": FORMAT_VERSION}
            text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
            atomic.write_text(self.path, text)
            atomic.write_text(self.backup, text)

    def damaged(self, cause: str) -> UserError:
        if not self.backup.exists() and not any((self.path.parent / name).exists() for name in _OUR_FOLDERS):
            return UserError(f"{self.path} is not tf-train's ({cause.rstrip('.')}). Choose another out=.")
        return DamagedState(f"{self.path} is damaged ({cause.rstrip('.')}). {self.way_out()}")

    def missing_message(self) -> str:
        return f"{self.path} is missing. {self.way_out()}"

    def way_out(self) -> str:
        if self.backup.exists():
            return f"Restore it: cp {shell_word(self.backup)} {shell_word(self.path)}"
        return (
            "Restore it from a copy, or move it away: `tf-train report` needs only the outcomes, and `tf-train eval` "
            "with the run's model=, tasks=, seed= and eval keys writes it anew."
        )


@cache
def _versions() -> dict[str, str]:
    return {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}


@lru_cache(maxsize=64)
def _parse(content: bytes, path: Path) -> tuple[dict[str, Any], RunState]:
    document = yaml.safe_load(content)
    if not isinstance(document, dict) or document.get("format_version") is None:
        raise yaml.YAMLError("it has no format_version, as when it was cut short")
    check_format(document["format_version"], path)
    if not content.endswith(b"\n"):
        raise yaml.YAMLError("its last line is cut short")
    migrate_state(document, path.parent)
    return document, RunState.parse(document)


_AGREEMENT = "references_are_own_answers"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.state_file = StateFile(self.path)
        self.checkpoints = self.path / "checkpoints"
        self.trainer = self.path / "trainer"
        self.metrics = self.path / "metrics.jsonl"
        self.outcomes = self.path / "outcomes"
        self.holdout = self.path / "holdout"
        self.replay = self.path / "replay"
        self.rollouts = self.path / "rollouts"
        self.answers = self.path / "answers"
        self.superseded = self.path / "superseded"
        self.protocols = self.path / "protocols"
        self.scores = self.path / "scores.parquet"
        self.recheck = self.path / "recheck"
        self.verdicts = self.path / "verdicts"
        self.tokenizer = self.path / "tokenizer"
        self.base = self.path / "base"
        self.scratch = self.path / ".scratch"
        self.samples = self.path / "samples"
        self.report = self.path / "report"
        self.runs = self.path / "runs"
        self.logs = self.path / "logs"
        self._stores = [self.path / name for name in STORE_FOLDERS]

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        run = cls(path)
        if not run.stored_settings() and not run.holds_results:
            raise UserError(f"{path}: there is no run here (no config.yaml). Set out= to a run's folder.")
        return run

    @property
    def state(self) -> RunState:
        """Empty for a new run, and an error for a folder that is someone else's."""
        self.check_is_ours()
        return self.state_file.read()[1]

    def stored_settings(self) -> dict[str, Any]:
        """For `pipeline.settings` alone."""
        self.check_is_ours()
        return self.state_file.read()[0]

    def save_settings(self, values: Mapping[str, Any]) -> None:
        self.state_file.update(values)

    def save_base(self, base: BaseRecord) -> None:
        self.state_file.update({"base": base})

    def save_training(self, training: TrainingState) -> None:
        if training != self.state.training:
            self.state_file.update(vars(training))

    def save_overlap(self, overlap: list[Overlap]) -> None:
        if overlap != self.state.training.overlap:
            self.state_file.update({"overlap": overlap})

    def save_evaluation(self, evaluation: EvaluationState) -> None:
        if evaluation != self.state.evaluation:
            self.state_file.update(vars(evaluation))

    def save_guard_stop(self, stop: GuardStop | None) -> None:
        if stop != self.state.guard:
            self.state_file.update({"guard_stop": stop})

    def save_import(self, imported: ImportState) -> None:
        self.state_file.update({"imported": imported})

    def note_agreement(self, is_so: bool) -> None:
        if is_so:
            (self.holdout / _AGREEMENT).touch()
        else:
            (self.holdout / _AGREEMENT).unlink(missing_ok=True)

    @property
    def held_out_in(self) -> "RunFolder":
        """A repair is scored on the held-out rows of the run that it lies in."""
        outer = RunFolder(self.path.parent.parent)
        return outer if self.path.parent == outer.runs and not self.holdout.exists() else self

    @property
    def measures_agreement(self) -> bool:
        """Whether the references of the task `holdout` are only a fine-tune's own answers."""
        outer = self.path.parent.parent if self.path.parent.name == self.runs.name else self.path
        return any((each / self.holdout.name / _AGREEMENT).exists() for each in (self.path, outer))

    @property
    def has_outcomes(self) -> bool:
        return any(self.outcomes.glob("*.parquet"))

    @property
    def is_scored(self) -> bool:
        """Whether it has outcomes, likelihoods or drift."""
        return any(any(self.path.glob(f"{store}/*.parquet")) for store in STORE_PATTERNS)

    @property
    def holds_results(self) -> bool:
        """Whether it has files that only tf-train writes, whatever has become of config.yaml."""
        stores = (f"{store}/step_*-*.parquet" for store in STORE_PATTERNS)
        ours = (*stores, "checkpoints/step_*/checkpoint.json", self.scores.name)
        return any(any(self.path.glob(pattern)) for pattern in ours)

    @property
    def has_lost_its_state(self) -> bool:
        return not self.state_file.path.exists() and self.holds_results

    def check_is_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"out={self.path} is a file. Name a folder.")
        if self.state_file.path.exists():
            return
        if not self.holds_results:
            for ours in (self.checkpoints, self.trainer, self.metrics, *self._stores, self.report):
                if ours.exists():
                    raise UserError(f"{self.path} holds {ours.name}, but no tf-train run. Choose another out=.")
        elif self.state_file.backup.exists():
            raise DamagedState(self.state_file.missing_message())

    def read_metrics(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines of metrics.jsonl from byte `offset` on, and the offset after them."""
        lines = self._metric_lines(offset)
        return [self._parse_metrics(line) for line in lines], offset + sum(map(len, lines))

    def metrics_up_to(self, step: int) -> bytes:
        """The start of metrics.jsonl, without a line that a crash cut short."""
        return b"".join(line for line in self._metric_lines(0) if self._parse_metrics(line)["step"] <= step)

    def _metric_lines(self, offset: int) -> list[bytes]:
        if not self.metrics.exists():
            return []
        with self.metrics.open("rb") as file:
            file.seek(offset)
            return [line for line in file if line.endswith(b"\n")]

    def _parse_metrics(self, line: bytes) -> dict[str, Any]:
        try:
            return json.loads(line)
        except ValueError:
            raise UserError(f"{self.metrics} has a damaged line, which starts {line[:40]!r}. Delete it.") from None

    def log(self, name: str) -> Path:
        self.logs.mkdir(parents=True, exist_ok=True)
        return self.logs / name

    def parts(self) -> list[Path]:
        """The files and folders that a run may write, whether they exist or not."""
        named = (each for each in vars(self).values() if isinstance(each, Path) and each != self.path)
        return [*named, *self._stores]

    def nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def runs_inside(self) -> list["RunFolder"]:
        """A study's variants, seeds, controls and other models, and any branch that was put beside them."""
        inside = (RunFolder(path) for path in sorted(self.runs.glob("*/")))
        return [run for run in inside if run.state_file.path.exists() or run.holds_results]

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
