"""The two ways in which a command stops with a message instead of a traceback."""

import difflib
import errno
import shutil
from collections.abc import Iterable
from pathlib import Path

_NEARLY_FULL_BYTES = 1 << 20


class UserError(ValueError):
    """Something that the user gave is wrong. The message names the thing, the cause and the way out."""


class RunError(RuntimeError):
    """Work that had started could not finish."""


def error_type(causes: Iterable[BaseException]) -> type[UserError | RunError]:
    """For an error that sums these up. It is the user's mistake only if all of them are."""
    return UserError if all(isinstance(each, UserError) for each in causes) else RunError


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def root_cause(error: BaseException) -> str:
    """One line for the innermost error, which Ray and VERL wrap in several of their own."""
    while inner := getattr(error, "cause", None) or error.__cause__:
        error = inner
    return f"{type(error).__name__}: {first_line(error)}"


def did_you_mean(word: str, known: Iterable[str], closeness: float = 0.6) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=closeness)
    return f" Did you mean {close[0]}?" if close else ""


def unwritable_message(error: OSError, folder: Path) -> str | None:
    """What to tell the user if `error` comes from a folder that they may not change, else None."""
    if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
        return None
    return (
        f"no permission to use {error.filename or folder}: {error.strerror}. The folder may be read-only, or another "
        "user's. Work on a copy (cp -r), or ask its owner for access (chmod -R g+rwX). Reading a run needs no "
        "writing: tf_train.Run(FOLDER) in Python has its findings, tables and figures."
    )


def disk_full_message(cause: str, folder: Path) -> str | None:
    """What to tell the user if a full disk lies behind `cause`, else None."""
    # torch reports a failed write as a stream error, so the free space is asked as well.
    named = "No space left on device" in cause or "Disk quota exceeded" in cause
    if not named and not (folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES):
        return None
    return (
        f"the disk is full: no space left to write {folder}. "
        "All that was saved is intact. Free some space and repeat the command."
    )
