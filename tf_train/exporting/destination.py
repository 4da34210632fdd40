"""The folder that an export goes to. It appears whole or not at all, and nothing of a user's in it is ever lost."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tf_train import atomic
from tf_train.checkpoints.weights import is_adapter, sha256, weight_files
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.migration import FORMAT_VERSION
from tf_train.run_folder.state import BaseRecord
from tf_train.runtime.lease import Lease
from tf_train.terminal import in_units

RECORD = "tf_train_export.json"
CARD = "README.md"
# How far an export's predictions may be from the checkpoint's, as a share of how far those are from the base model's.
TOLERANCE = 0.02
# The order of float32's additions alone moves predictions by up to a tenth of this.
ARITHMETIC_NOISE = 1e-4


@dataclass(frozen=True)
class WrittenModel:
    """Each distance is between next-token predictions, from the checkpoint's to another model's."""

    dtype: str
    stop_tokens: list[str]
    checked_tokens: int
    distance: float  # to the written model's
    effect: float | None  # to the base model's, where there is one
    bfloat16_distance: float | None  # to those of a float32 export that is loaded in bfloat16

    @property
    def differs_from_base(self) -> bool:
        """By enough for the check to tell the two apart."""
        return self.effect is not None and self.effect > 2 * ARITHMETIC_NOISE

    @property
    def needs_float32(self) -> bool:
        """Whether loading it in bfloat16 would lose a part of the fine-tune."""
        return self.differs_from_base and self.exceeds_tolerance(self.bfloat16_distance or 0)

    def exceeds_tolerance(self, distance: float) -> bool:
        return distance > tolerated_distance(self.effect)


def tolerated_distance(effect: float | None) -> float:
    return max(TOLERANCE * (effect or 0), ARITHMETIC_NOISE)


def describe_distance(distance: float, effect: float | None) -> str:
    if not effect:
        return f"a Hellinger distance of {distance:.2g}"
    return f"{distance / effect:.1%} of the fine-tune's own effect"


@dataclass(frozen=True)
class ExportRecord:
    step: int
    weights: str
    identity: str  # of all that decides the files, but for the card
    model: WrittenModel
    files: dict[str, str]  # the SHA-256 of each
    original: BaseRecord | None = None  # the model before any fine-tune of ours. A folder has only its last name


def export_folder(out: str | Path, to: str | None) -> Path:
    return Path(to).expanduser() if to else RunFolder(out).path / "export"


class Destination:
    def __init__(self, path: Path) -> None:
        if path.is_symlink() and not path.exists():
            raise UserError(f"export.to={path} is a link that leads nowhere. Remove it, or name another folder.")
        self.path = path.resolve()  # a link stays, and the folder that it leads to is written
        if self._nearest_existing().is_file():
            raise UserError(f"export.to={path}: {self._nearest_existing()} is a file. Name a folder.")

    def check_outside(self, run: RunFolder, trainer_folders: Sequence[Path]) -> None:
        """An export there would pass for a part of a run or a model, or be deleted with one."""
        around = [RunFolder(folder) for folder in self.path.parents]
        innermost = next((each for each in around if each.path == run.path or each.holds_results), None)
        taken = innermost.parts() if innermost else []
        taken += [*trainer_folders, *filter(_holds_weights, self.path.parents)]
        for folder in map(Path.resolve, taken):
            # A trainer's folder may hold a model, its checkpoints and the run that scored them.
            is_around_the_run = innermost and innermost.path.is_relative_to(folder)
            if self.path.is_relative_to(folder) and not is_around_the_run:
                raise UserError(
                    f"export.to={self.path} lies in {folder}, which belongs to a model, its checkpoints or a run. "
                    "Name another folder."
                )

    def record(self) -> ExportRecord | None:
        with suppress(FileNotFoundError, IsADirectoryError, msgspec.DecodeError):
            return msgspec.json.decode((self.path / RECORD).read_bytes(), type=ExportRecord)
        return None

    def holds(self, identity: str) -> ExportRecord | None:
        """Whether this very model is there, whatever has become of its card or was put beside it."""
        record = self.record()
        if record and record.identity == identity:
            return record if all(self._is_as_written(name, record) for name in record.files.keys() - {CARD}) else None
        return None

    def check_replaceable(self) -> None:
        if not self.path.exists():
            return
        record = self.record()
        if not record and any(self.path.iterdir()):
            raise UserError(
                f"export.to={self.path} has files that tf-train export did not write, and is left as it is. "
                "Name a new or empty folder."
            )
        if record and (changed := next(self._users_files(record), None)):
            raise UserError(
                f"export.to={self.path} holds an earlier export, in which {changed} was added or edited. "
                "Move that away, or name another folder."
            )
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise UserError(
                f"export.to={self.path} is the working folder or a mount point, which cannot be replaced in one step. "
                f"Name a folder inside it, such as {self.path / 'model'}."
            )

    def check_free_space(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self._nearest_existing()).free):
            raise UserError(
                f"not enough disk space: the export needs up to {in_units(needed)} for {self.path}, and "
                f"{in_units(free)} is free. Free some space, or set export.to= to another disk."
            )

    def update_card(self, record: ExportRecord, card: str) -> bool:
        """False where the user has edited it."""
        path = self.path / CARD
        # An export that was killed here has written the card, and not yet the record.
        is_current = path.is_file() and path.read_bytes() == card.encode()
        if os.path.lexists(path) and not is_current and not self._is_as_written(CARD, record):
            return False
        atomic.write_text(path, card)
        _write_record(self.path, replace(record, files=record.files | {CARD: sha256(self.path / CARD)}))
        return True

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """An empty folder on the same disk. It is removed afterwards, or by the next export if this one is killed."""
        try:
            with Lease(self._work, "export").held():
                self._clear()
                (scratch := self._work / "scratch").mkdir()
                try:
                    yield scratch
                finally:
                    self._clear()
                    for lock in self._work.glob("*.lock"):
                        lock.unlink()
        finally:
            with suppress(OSError):  # another export is at work in it
                self._work.rmdir()

    def commit(self, staged: Path, record: ExportRecord) -> None:
        files = sorted(path for path in staged.rglob("*") if path.is_file())
        _write_record(staged, replace(record, files={str(path.relative_to(staged)): sha256(path) for path in files}))
        for path in files:  # safetensors makes its files private, whatever the umask says
            shutil.copymode(staged / RECORD, path)
        atomic.flush(staged)
        self.check_replaceable()  # again, since minutes may have passed
        if self.path.exists():
            shutil.copymode(self.path, staged)
            self.path.rename(self._work / "replaced")
        atomic.move(staged, self.path)

    @property
    def _work(self) -> Path:
        return self.path.with_name(f".{self.path.name}.tf-train-export")

    def _clear(self) -> None:
        if (replaced := self._work / "replaced").exists() and not self.path.exists():
            replaced.rename(self.path)
        for name in ("replaced", "scratch"):
            shutil.rmtree(self._work / name, ignore_errors=True)

    def _nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def _users_files(self, record: ExportRecord) -> Iterator[str]:
        for path in sorted(self.path.rglob("*")):
            name = str(path.relative_to(self.path))
            is_our_folder = path.is_dir() and any(each.startswith(f"{name}/") for each in record.files)
            if path.is_symlink() or not (name == RECORD or is_our_folder or self._is_as_written(name, record)):
                yield name

    def _is_as_written(self, name: str, record: ExportRecord) -> bool:
        return name in record.files and (self.path / name).is_file() and sha256(self.path / name) == record.files[name]


def _holds_weights(folder: Path) -> bool:
    if is_adapter(folder):
        return True
    return (folder / "config.json").exists() and any(weight_files(folder, each)[0].exists() for each in (False, True))


def _write_record(folder: Path, record: ExportRecord) -> None:
    fields = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(record)}
    atomic.write_text(folder / RECORD, json.dumps(fields, indent=2) + "\n")
