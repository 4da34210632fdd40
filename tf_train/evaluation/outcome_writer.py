"""Grades and stores replies on a thread of its own, so that no worker waits for it."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.workers.shards import Shard
from tf_train.results.schema import STORES
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.measurements import PreparedTask

_MOST_SHARDS_BEHIND = 256
# Outcomes wait for others to share their file: for a hundredth of the sweep's age, within these bounds.
_LEAST_SECONDS_UNWRITTEN, _MOST_SECONDS_UNWRITTEN = 1.0, 60.0


class OutcomeWriter:
    def __init__(self, run: RunFolder, at_the_end: bool = False, cache: BaseCache | None = None) -> None:
        """`at_the_end` writes one file for each store and step, for a sweep that is one of many."""
        self._at_the_end, self._cache = at_the_end, cache
        self._stores = {layout.folder: OutcomeStore(run, layout) for layout in STORES}
        self._thread = ThreadPoolExecutor(1)
        self._backlog: deque[Future[None]] = deque()
        self._unwritten: dict[tuple[str, int], list[Outcome]] = {}  # by store and step
        self._began = self._written = time.monotonic()

    def __enter__(self) -> "OutcomeWriter":
        return self

    def __exit__(self, *_: object) -> None:
        """However the sweep ends, what the workers finished is kept."""
        try:
            self.catch_up()
        finally:
            self._thread.shutdown(cancel_futures=True)
            if self._cache:
                self._cache.make_room()

    def add(self, shard: Shard, replies: list[Any]) -> None:
        self._later(lambda: self._grade(shard, replies))

    def when_stored(self, action: Callable[[], None]) -> None:
        self._later(self._write)
        self._later(action)

    def tick(self) -> None:
        """Raises what the thread has raised."""
        while self._backlog and (self._backlog[0].done() or len(self._backlog) > _MOST_SHARDS_BEHIND):
            self._backlog.popleft().result()
        if self._unwritten and not self._backlog:
            self._later(self._write_if_due)

    def catch_up(self) -> None:
        self._later(self._write)
        while self._backlog:
            self._backlog.popleft().result()

    def _later(self, action: Callable[[], None]) -> None:
        self._backlog.append(self._thread.submit(action))

    def _grade(self, shard: Shard, replies: list[Any]) -> None:
        prepared = cast(PreparedTask, shard.prepared)
        responses = prepared.responses(shard.checkpoint, shard.slots, replies)
        graded = prepared.finish(responses, [problem for problem, _ in shard.slots])
        self._unwritten.setdefault((prepared.store.folder, shard.checkpoint.step), []).extend(graded)
        self._write_if_due()

    def _write_if_due(self) -> None:
        now = time.monotonic()
        wait = min(max(_LEAST_SECONDS_UNWRITTEN, (now - self._began) / 100), _MOST_SECONDS_UNWRITTEN)
        if not self._at_the_end and now - self._written >= wait:
            self._write()

    def _write(self) -> None:
        while self._unwritten:
            (store, step), rows = self._unwritten.popitem()
            self._stores[store].append(rows)
            if self._cache and step == 0:
                self._cache.add(self._stores[store].layout, rows)
        self._written = time.monotonic()
