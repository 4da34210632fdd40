"""Keep every worker fed, pass its replies on, and try a lost shard once more: for a sweep, or for a judge's job."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, error_type
from tf_train.evaluation.workers.checkpoint_cache import CheckpointCache
from tf_train.evaluation.workers.pool import WorkerHandle, WorkerPool
from tf_train.evaluation.workers.shards import MissingWork, RequestSource, Shard, ShardQueue, cut_into_shards
from tf_train.evaluation.workers.worker import Update
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.terminal import warn

_WAIT_SECONDS = 0.2
# If so many checkpoints crash their worker before anything has worked, the fault is not theirs.
_CRASHES_BEFORE_GIVING_UP = 3


class Dispatcher:
    def __init__(
        self,
        pool: WorkerPool,
        spec: EngineSpec,
        cache: CheckpointCache,
        on_replies: Callable[[Shard, list[Any]], None],
        log: Path,
        stall_minutes: float,
        on_failure: Callable[[int, Exception], None],
    ) -> None:
        self.spec, self._pool, self._cache, self._on_replies = spec, pool, cache, on_replies
        self._log, self._stall_seconds, self._on_failure = log, 60 * stall_minutes, on_failure
        self.queue = ShardQueue(pool.resources.workers, lambda one, other: self.spec.together(one, other))
        self.done = self.total = self._crashes = 0
        self._last_heard = time.monotonic()
        self._pace = Pace()
        self._timed_until: float | None = None  # the clock starts once an engine has, which can take minutes

    def add(self, missing: list[MissingWork]) -> None:
        rank = max([self.spec.adapter_rank, *(checkpoint.rank for checkpoint, *_ in missing)])
        self.spec = replace(self.spec, adapter_rank=rank)
        self.queue.add(cut_into_shards(missing, self._pool.resources.workers))
        self.total += sum(len(slots) for *_, slots in missing)
        self._last_heard = time.monotonic()

    def drop(self, step: int) -> None:
        self.total -= self.queue.drop(step)

    @property
    def busy(self) -> bool:
        """Even work that is no longer wanted is waited for, so that the pool can serve another sweep."""
        return bool(self.queue.unfinished) or any(self.queue.held_by(worker) for worker in self._pool.workers)

    def seconds_left(self) -> float | None:
        return self._pace.seconds_left(self.queue.left)

    def turn(self) -> None:
        """Wait a moment for answers."""
        stop_request.honour()
        available: dict[int, Checkpoint] = {}
        for step, made in self._cache.prefetch(self.queue.unfinished.values()).items():
            if isinstance(made, Exception):
                self._fail(step, made)
            else:
                available[step] = made
        if not self.queue.unfinished:  # a watched trainer has written nothing new
            self._timed_until = None
        for worker in self._pool.workers:
            if worker.call is None:
                self._feed(worker, available)
        for worker, answer in self._pool.answers(_WAIT_SECONDS, self._stall_seconds):
            self._time_the_work()
            if isinstance(answer, str):
                self._lose(worker, answer)
            else:
                self._hear(worker, answer)
        self._check_workers_started()

    def _time_the_work(self) -> None:
        now, held = time.monotonic(), [s for each in self._pool.workers for s in self.queue.held_by(each).values()]
        if self._timed_until is not None:
            self._pace.spend(now - self._timed_until, held)
        if held:
            self._timed_until = now

    def _feed(self, worker: WorkerHandle, available: dict[int, Checkpoint]) -> None:
        job = None
        if worker.has_room and (shard := self.queue.take(worker, available)):
            requests = shard.prepared.requests(shard.checkpoint, shard.slots)
            job = EngineJob(shard.key, available[shard.checkpoint.step], requests, shard.prepared.decoding)
        if self.queue.held_by(worker):
            self._pool.ask(worker, self.spec, self._log, job, until_room=bool(job) or not worker.has_room)

    def _hear(self, worker: WorkerHandle, update: Update) -> None:
        worker.has_room = update.has_room
        for key, replies in update.replies.items():
            if isinstance(replies, Exception):
                checkpoint = self.queue.held_by(worker)[key].checkpoint
                if self.queue.unfinished.get(checkpoint.step) is checkpoint:
                    self._fail(checkpoint.step, replies)
                self.queue.finish(worker, key)
            elif shard := self.queue.finish(worker, key):
                self._pace.finish(shard)
                self._on_replies(shard, replies)
                self.done += len(shard.slots)
        if update.needs_new_process:
            self.queue.take_back(worker)
            self._pool.replace(worker)

    def _lose(self, worker: WorkerHandle, cause: str) -> None:
        shards = self.queue.take_back(worker)
        self._pool.replace(worker)
        for shard in shards:
            step = shard.checkpoint.step
            if shard.failed_once and step in self.queue.unfinished:
                failed = f"{shard.checkpoint.name} (step {step}) failed twice on {shard.prepared.name}: {cause}."
                self._fail(step, RunError(f"{failed} Log: {self._log}"))
                self._crashes += 1
            shard.failed_once = True
        if again := sorted({shard.checkpoint.step for shard in shards} & self.queue.unfinished.keys()):
            warn(f"trying part of step {', '.join(map(str, again))} again: {cause}.")
        if not shards and not self.done:
            self._crashes += 1
        if not self.done and self._crashes >= _CRASHES_BEFORE_GIVING_UP * self._pool.resources.workers:
            raise RunError(f"no worker has scored anything: {cause}. Log: {self._log}")

    def _fail(self, step: int, error: Exception) -> None:
        self.drop(step)
        self._on_failure(step, error)

    def _check_workers_started(self) -> None:
        if not self.queue.unfinished or any(worker.is_ready for worker in self._pool.workers):
            self._last_heard = time.monotonic()
        elif time.monotonic() - self._last_heard > max(self._stall_seconds, 120):
            cause = "Ray has had no free GPU" if self._pool.resources.on_ray else "the worker has not started"
            raise RunError(f"{cause} for eval.stall_minutes. Finished results are kept.")


class Pace:
    """The time left. An answer can take a thousand times as long as a choice, so each task has its own pace."""

    def __init__(self) -> None:
        self._under_way: dict[Shard, float] = {}  # the seconds that each has had so far
        self._seconds, self._done = defaultdict[RequestSource, float](float), Counter[RequestSource]()

    def spend(self, seconds: float, held: Collection[Shard]) -> None:
        """Shards that run at once share the time, each by what it is expected to take."""
        expected = {shard: self._expected(shard) for shard in held}
        known = [each for each in expected.values() if each]
        weights = {shard: own or max(known, default=1.0) for shard, own in expected.items()}
        total = sum(weights.values())
        self._under_way = {shard: self._under_way.get(shard, 0) + seconds * weights[shard] / total for shard in held}

    def finish(self, shard: Shard) -> None:
        if seconds := self._under_way.pop(shard, 0):
            self._seconds[shard.prepared] += seconds
            self._done[shard.prepared] += len(shard.slots)

    def seconds_left(self, left: Mapping[RequestSource, int]) -> float | None:
        """None until each kind of work that is left has been timed."""
        total = 0.0
        for source, outcomes in left.items():
            if outcomes:
                if (each := self._seconds_an_outcome(source)) is None:
                    return None
                total += outcomes * each
        return max(0.0, total - sum(self._under_way.values()))

    def _expected(self, shard: Shard) -> float:
        return len(shard.slots) * (self._seconds_an_outcome(shard.prepared) or 0)

    def _seconds_an_outcome(self, source: RequestSource) -> float | None:
        """A task that has not had its turn goes by those that decode alike, as the subjects of MMLU do."""
        alike = [source] if source in self._done else [each for each in self._done if each.decoding == source.decoding]
        return sum(self._seconds[each] for each in alike) / sum(self._done[each] for each in alike) if alike else None


OnReplies = Callable[[Sequence[Any], list[Any]], None]


@dataclass(eq=False)
class _Items:
    name: str
    requests_of: Callable[[Any], list[Any]]
    decoding: Decoding | None = None
    most_slots: int = 64

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Any]) -> list[Any]:
        return [request for item in slots for request in self.requests_of(item)]


@dataclass
class ScoringJob:
    name: str
    model: BaseModel
    resources: WorkerResources
    run: RunFolder
    stall_minutes: float
    longest: int | None = None
    vllm_options: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None  # of `model`, to ask in its place

    @contextmanager
    def generating(self) -> Iterator[Callable[[Sequence[Prompt], Decoding], list[Generation]]]:
        with self.workers() as ask:

            def generate(requests: Sequence[Prompt], decoding: Decoding) -> list[Generation]:
                replies: dict[int, Generation] = {}
                ask(
                    range(len(requests)),
                    lambda number: [requests[number]],
                    lambda numbers, given: replies.update(zip(numbers, given, strict=True)),
                    decoding,
                )
                return [replies[number] for number in range(len(requests))]

            yield generate

    @contextmanager
    def workers(self) -> Iterator[Callable[..., None]]:
        """Yield `ask(items, requests_of, on_replies[, decoding])`. The workers start with its first item."""
        resources, log = self.resources, self.run.log("eval.log")
        spec = EngineSpec(resources.engine, self.model.folder, resources.dtype, resources.gpus, self.longest)
        asked = self.checkpoint or self.model.as_step_zero()
        spec = replace(spec, options=self.vllm_options, adapter_rank=asked.rank)

        def fail(_: int, error: Exception) -> None:
            raise error_type([error])(f"{self.name}: {error}")

        def ask(
            items: Sequence[Any],
            requests_of: Callable[[Any], list[Any]],
            on_replies: OnReplies,
            decoding: Decoding | None = None,
        ) -> None:
            if not items:
                return

            def take(shard: Shard, replies: list[Any]) -> None:
                on_replies(shard.slots, replies)

            pool.start()
            dispatcher = Dispatcher(pool, spec, cache, take, log, self.stall_minutes, fail)
            dispatcher.add([(asked, _Items(self.name, requests_of, decoding), items)])
            while dispatcher.busy:
                dispatcher.turn()

        with WorkerPool(resources) as pool, CheckpointCache(self.run.scratch, 0, 1, resources.dtype) as cache:
            yield ask
