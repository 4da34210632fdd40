"""Do a sweep's missing work: size the engine, keep the workers fed, and grade and store their replies."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

from tf_train.checkpoints.base_model import size_without_download
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.tokenizer_files import adds_tokens
from tf_train.config.schema import Eval
from tf_train.engines.interface import EngineSpec
from tf_train.engines.registry import engine_kind
from tf_train.engines.resources import WorkerResources
from tf_train.engines.vllm_options import with_room_to_score
from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.plan import SweepPlan, task_of
from tf_train.evaluation.watch import Watch
from tf_train.evaluation.workers.checkpoint_cache import CheckpointCache
from tf_train.evaluation.workers.dispatch import Dispatcher
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.evaluation.workers.shards import MissingWork, Shard
from tf_train.grading.rules.pool import shared_pool
from tf_train.prompting.renderer import Renderer
from tf_train.results.schema import OUTCOMES, STORES
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.preflight import gpu_memory
from tf_train.tasks.measurements import PreparedTask
from tf_train.tasks.measurements.long_thoughts import sort_replies
from tf_train.terminal import number_of, progress, say, warn

_ROOM_FOR_SPELLING = 256
_MOST_SHARDS_BEHIND = 256
# Outcomes wait for others to share their file: for a hundredth of the sweep's age, within these bounds.
_LEAST_SECONDS_UNWRITTEN, _MOST_SECONDS_UNWRITTEN = 1.0, 60.0


@dataclass(frozen=True)
class Work:
    now: list[MissingWork]
    plan_rest: Callable[[], list[MissingWork]] | None = None  # what can be planned only once that is stored
    expected: list[MissingWork] | None = None  # of both, as far as is known before


class SweepRunner:
    def __init__(self, plan: SweepPlan, settings: Eval, resources: WorkerResources, renderer: Renderer) -> None:
        self._plan, self._settings, self._resources, self._renderer = plan, settings, resources, renderer
        self._longest = 0  # request so far. It never shrinks, since vLLM restarts when it changes
        self._lasting_cache: CheckpointCache | None = None
        self.writes_at_the_end = False  # see `OutcomeWriter`

    @contextmanager
    def keeping_checkpoints(self) -> Iterator[None]:
        with self._new_cache(keeps=True) as self._lasting_cache:
            try:
                yield
            finally:
                self._lasting_cache = None

    def compute(
        self, pool: WorkerPool, spec: EngineSpec, work: Work, watch: Watch | None = None, into: RunFolder | None = None
    ) -> None:
        """Results go to the plan's run, unless they are to go `into` another folder."""
        plan, log, plan_rest = self._plan, self._plan.run.log("eval.log"), work.plan_rest
        pool.start()
        if any(each.store is OUTCOMES and each.decoding and each.grader.asks_math_verify for each in plan.tasks):
            shared_pool().warm_up()
        expected = work.now if work.expected is None else work.expected
        # vLLM must start ready for the adapters that follow.
        rank = max((checkpoint.rank for checkpoint, *_ in expected), default=0)
        spec = replace(self._with_room(spec, work.now), adapter_rank=rank)
        total = sum(len(slots) for *_, slots in expected)
        checkpoints = number_of(len({checkpoint.step for checkpoint, *_ in expected}), "checkpoint")
        what = "checkpoints as they appear" if watch else f"{total:,} outcomes at {checkpoints}"
        say(f"Scoring {what} with {spec.name} in {spec.dtype}. Log: {log}")
        with (
            nullcontext(self._lasting_cache) if self._lasting_cache else self._new_cache() as cache,
            OutcomeWriter(into or plan.run, self.writes_at_the_end, None if into else plan.base_cache) as writer,
            progress("eval", total) as update,
        ):

            def take(shard: Shard, replies: list[Any]) -> None:
                task, slots, whole, unfinished = sort_replies(cast(PreparedTask, shard.prepared), shard.slots, replies)
                if slots:
                    writer.add(replace(shard, prepared=task, slots=slots), whole)
                if unfinished:
                    self._add([(shard.checkpoint, *each) for each in unfinished.items()], dispatcher)

            dispatcher = Dispatcher(pool, spec, cache, take, log, self._settings.stall_minutes, plan.fail)
            dispatcher.add(work.now)
            while dispatcher.busy or plan_rest or (watch and not watch.over):
                if plan_rest and not dispatcher.busy:
                    writer.catch_up()
                    self._add(plan_rest(), dispatcher)
                    plan_rest = None
                    continue
                if watch and not plan_rest and (news := watch.news()):
                    self._take_in(news, dispatcher, writer)
                done, unfinished = dispatcher.done, len(dispatcher.queue.unfinished)
                dispatcher.turn()
                writer.tick()
                if dispatcher.done > done and plan_rest:
                    update(dispatcher.done, f"{checkpoints} to go", total, lambda: None)
                elif dispatcher.done > done:
                    left = number_of(len(dispatcher.queue.unfinished), "checkpoint")
                    update(dispatcher.done, f"{left} to go", dispatcher.total, dispatcher.seconds_left)
                if watch and len(dispatcher.queue.unfinished) < unfinished:
                    writer.when_stored(watch.announce)

    def _take_in(self, checkpoints: Sequence[Checkpoint], dispatcher: Dispatcher, writer: "OutcomeWriter") -> None:
        """Oldest first: those are the ones that a trainer deletes."""
        for checkpoint in checkpoints:
            dispatcher.drop(checkpoint.step)
            self._plan.failed.pop(checkpoint.step, None)
        writer.catch_up()
        self._add(self._plan.missing(checkpoints), dispatcher)

    def _add(self, missing: list[MissingWork], dispatcher: Dispatcher) -> None:
        """To a sweep that is under way, whose engine may have too little room for them."""
        if dispatcher.spec.longest and any(task_of(each).longest() > self._longest for each in missing):
            dispatcher.spec = self._with_room(dispatcher.spec, missing)
        dispatcher.add(missing)

    def _with_room(self, spec: EngineSpec, missing: list[MissingWork]) -> EngineSpec:
        """For the longest request of this work and of every task."""
        resources, reserves_memory = self._resources, engine_kind(spec.name).reserves_memory
        if not reserves_memory and not resources.gpus:
            return spec
        asked = {*self._plan.tasks, *map(task_of, missing)}
        longest = self._longest = max(self._longest, *(task.longest() for task in asked))
        size = size_without_download(str(spec.base)) if resources.gpus else None
        if (estimate := resources.estimate(size, longest, "eval.gpus_per_worker")) and not estimate.fits:
            warn(estimate.warning())
        if not reserves_memory:
            return spec
        if spec.tokenizer and adds_tokens(spec.tokenizer, spec.base):  # spelled out for the base, prompts are longer
            longest = min(_ROOM_FOR_SPELLING + 2 * longest, self._renderer.context_length + 1)
        options = self._settings.vllm
        if resources.gpus and (scored := [task.longest() for task in asked if not task.decoding]):
            vocabulary = (size and size.vocabulary) or len(self._renderer.tokenizer)
            options = with_room_to_score(options, max(scored), vocabulary, gpu_memory(resources.machine))
        return replace(spec, longest=longest, options=options)

    def _new_cache(self, keeps: bool = False) -> CheckpointCache:
        resources, room = self._resources, self._settings.scratch_gb * 1e9
        return CheckpointCache(self._plan.run.scratch, room, resources.workers + 2, resources.dtype, keeps)


class OutcomeWriter:
    """Grades and stores replies on a thread of its own, so that no worker waits for it."""

    def __init__(self, run: RunFolder, at_the_end: bool, cache: BaseCache | None) -> None:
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
