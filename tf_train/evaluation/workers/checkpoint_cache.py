"""Bounded disk for checkpoints that must be downloaded or converted. Each is removed once it has been scored."""

import shutil
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.errors import RunError, UserError, disk_full_message, root_cause
from tf_train.runtime.helper_process import HelperProcess


class CheckpointCache:
    def __init__(self, folder: Path, most_bytes: float, most_checkpoints: int, dtype: str, keeps: bool = False) -> None:
        """One that `keeps` its checkpoints, for a later round, removes one only when another needs the room."""
        self._keeps = keeps
        self._folder, self._most_checkpoints, self._dtype = folder, most_checkpoints, dtype
        shutil.rmtree(folder, ignore_errors=True)  # what a killed sweep left
        self._most_bytes = min(most_bytes, 0.8 * shutil.disk_usage(folder.parent).free)
        self._helper = HelperProcess()
        self._entries: dict[tuple[int, str], tuple[int, Future[Checkpoint]]] = {}

    def __enter__(self) -> "CheckpointCache":
        return self

    def __exit__(self, *_: object) -> None:
        self._helper.end()
        shutil.rmtree(self._folder, ignore_errors=True)

    def prefetch(self, wanted: Iterable[Checkpoint]) -> dict[int, Checkpoint | Exception]:
        """Work toward holding the first that fit. Returns, by step, those that can be loaded now or never."""
        by_key = {(each.step, each.weights): each for each in wanted}
        spare = [key for key, (_, made) in self._entries.items() if key not in by_key and made.done()]
        lacking = (each.source.size for key, each in by_key.items() if each.source and key not in self._entries)
        needed = next(lacking, 0)
        # The newest goes first, since a later round begins with the oldest.
        while spare and (not self._keeps or (needed and self._used() + needed > self._most_bytes)):
            del self._entries[key := spare.pop()]
            shutil.rmtree(self._place(key), ignore_errors=True)
        available: dict[int, Checkpoint | Exception] = {}
        for key, checkpoint in by_key.items():
            if not checkpoint.source:
                available[checkpoint.step] = checkpoint
            elif key not in self._entries:
                if self._has_room_for(size := checkpoint.source.size):
                    self._entries[key] = size, self._helper.submit(checkpoint.fetched, self._place(key), self._dtype)
            elif (made := self._entries[key][1]).done():
                error = made.exception()
                available[checkpoint.step] = self._explained(error, checkpoint) if error else made.result()
        return available

    def _has_room_for(self, size: int) -> bool:
        idle = all(made.done() for _, made in self._entries.values())
        are_few = self._keeps or len(self._entries) < self._most_checkpoints
        return not self._entries or (idle and are_few and self._used() + size <= self._most_bytes)

    def _used(self) -> int:
        return sum(size for size, _ in self._entries.values())

    def _place(self, key: tuple[int, str]) -> Path:
        return self._folder / f"step_{key[0]}-{key[1]}"

    def _explained(self, error: BaseException, checkpoint: Checkpoint) -> Exception:
        if full := disk_full_message(str(error), self._folder):
            return RunError(f"{checkpoint.name}: {full}")
        error.__cause__ = None  # the other process's traceback
        return error if isinstance(error, UserError) else RunError(f"{checkpoint.name}: {root_cause(error)}")
