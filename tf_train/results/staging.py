"""How an import becomes visible all at once, though it is many files.

It writes them under `.staged/`, where nobody looks. One write of config.yaml then commits it, by setting
`ImportState.retiring`. From there on readers take the staged files for current and the retiring ones for gone, so the
moves that follow change nothing for them, and can be finished after a crash.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tf_train import atomic
from tf_train.errors import UserError
from tf_train.run_folder.folder import DamagedState, RunFolder
from tf_train.run_folder.state import ImportState

T = TypeVar("T")


def staged(run: RunFolder) -> RunFolder:
    return RunFolder(run.path / ".staged")


def parquet_files(folder: Path) -> list[Path]:
    return list(folder.glob("[!._]*.parquet"))


def current_outcome_files(run: RunFolder) -> list[Path]:
    if (retiring := _retiring(run)) is None:
        return parquet_files(run.outcomes)
    # In this order, a file that moves meanwhile is found at least once.
    by_name = {path.name: path for path in parquet_files(staged(run).outcomes) + parquet_files(run.outcomes)}
    return [path for name, path in by_name.items() if name not in retiring]


def current_scores_file(run: RunFolder) -> Path:
    waiting = staged(run).scores
    return waiting if _retiring(run) is not None and waiting.exists() else run.scores


def move_into_place(run: RunFolder) -> None:
    """Finish a committed import, or discard one that was not committed. For the holder of the "eval" lock."""
    stage = staged(run)
    if (retiring := _retiring(run)) is not None:
        for path in parquet_files(stage.superseded):
            _move(path, run.superseded)
        for name in retiring:  # each of its rows has a copy by now, current or superseded
            (run.outcomes / Path(name).name).unlink(missing_ok=True)
        for path in parquet_files(stage.outcomes):
            _move(path, run.outcomes)
        if stage.scores.exists():
            _move(stage.scores, run.path)
    if stage.path.exists():
        shutil.rmtree(stage.path)


def between_imports(run: RunFolder, read: Callable[[], T]) -> T:
    """What `read` gives when no import commits or moves a file while it reads."""
    while True:
        before = import_progress(run)
        try:
            result = read()
        except UserError:
            if import_progress(run) == before:
                raise
        else:
            if import_progress(run) == before:
                return result


def import_progress(run: RunFolder) -> object:
    """Changes when an import commits, and with each file that it then moves."""
    state, stage = _import_state(run), staged(run)
    if state is None or state.retiring is None:
        return state
    return state, set(parquet_files(stage.outcomes)), stage.scores.exists()


def _import_state(run: RunFolder) -> ImportState | None:
    with suppress(DamagedState):  # outcomes open whatever has become of config.yaml
        return run.state_file.read()[1].imported
    return None


def _retiring(run: RunFolder) -> list[str] | None:
    state = _import_state(run)
    return state.retiring if state else None


def _move(path: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    atomic.move(path, folder / path.name)
