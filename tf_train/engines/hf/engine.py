"""Jobs in turn, each by the quickest path that its model allows. Responses of several adapters share one batch."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from tf_train.engines.added_tokens import EngineTokenizer
from tf_train.engines.hf import passages, plain, prefix_tree
from tf_train.engines.hf.batching import Work
from tf_train.engines.hf.continuous_batch import ContinuousBatch
from tf_train.engines.hf.mixed_lora import Lora
from tf_train.engines.hf.packing import can_pack
from tf_train.engines.hf.swapping import SwappableModel
from tf_train.engines.interface import ADAPTERS_PER_BATCH, EngineJob, EngineSpec
from tf_train.errors import UserError

_TOKENS_THAT_REPAY_A_MERGE = 5000


class TransformersEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._tokens = EngineTokenizer(spec)
        self._tokenizer = self._tokens.tokenizer
        self._held = SwappableModel(spec)
        self._shortcuts = spec.shortcuts
        self._batch: ContinuousBatch | None = None
        self._queue: deque[EngineJob] = deque()
        self._work: Work[list[Any]] | None = None  # on the first job in the queue
        self._lora: Lora | None = None  # of that job
        self._needs_other_weights = False  # that job must wait for the batch to end

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._batch)

    @property
    def has_room(self) -> bool:
        batch = self._batch
        return not self._queue and not (batch and (batch.waiting or batch.adapters >= ADAPTERS_PER_BATCH))

    def submit(self, job: EngineJob) -> None:
        job = self._tokens.spell_out_added_tokens(job)
        if not self._held.serves(job.checkpoint) and not self.busy:
            self._held.switch(job.checkpoint)
        self._queue.append(job)

    def step(self) -> Mapping[int, list[Any] | UserError]:
        try:
            self._start_what_can_start()
        except UserError as error:
            return {self._queue.popleft().key: error}
        return self._step_job(self._work) if self._work else self._step_batch()

    def _start_what_can_start(self) -> None:
        while self._queue and not self._work and self._can_serve(self._queue[0]):
            if self._joins_batch(job := self._queue[0]):
                self._queue.popleft()
            elif job.decoding and self._batch:
                break  # two caches might not fit
            else:
                self._work, self._lora = self._begin(job), self._held.lora(job.checkpoint)
                if not job.decoding and sum(len(each.read) for each in job.requests) >= _TOKENS_THAT_REPAY_A_MERGE:
                    self._held.merge_copy(self._lora)

    def _can_serve(self, job: EngineJob) -> bool:
        """Other weights wait for the batch to end."""
        if self._batch:
            self._needs_other_weights = self._needs_other_weights or not self._held.serves(job.checkpoint)
            return not self._needs_other_weights
        self._needs_other_weights = False
        if not self._held.serves(job.checkpoint):
            self._held.switch(job.checkpoint)
        return True

    def _step_batch(self) -> dict[int, list[Any]]:
        assert self._batch
        done = self._batch.step()
        self._batch = self._batch if self._batch.busy else None
        return done

    def _step_job(self, work: Work[list[Any]]) -> dict[int, list[Any]]:
        try:
            with self._held.applying([(self._lora, slice(None))]):
                next(work)
        except StopIteration as finished:
            self._work = self._lora = None
            return {self._queue.popleft().key: finished.value}
        return {}

    def _joins_batch(self, job: EngineJob) -> bool:
        if not job.decoding or not self._may_pack(job):
            return False
        self._batch = self._batch or ContinuousBatch(self._held, self._tokenizer)
        self._batch.add(job.key, job.requests, job.decoding, self._held.lora(job.checkpoint))
        return True

    def _begin(self, job: EngineJob) -> Work[list[Any]]:
        model = self._held.model
        if job.decoding:
            return plain.generate(model, self._tokenizer, job.requests, job.decoding)
        start = self._held.cached_prefix(self._held.lora(job.checkpoint)) if self._may_pack(job) else None
        if job.has_passages:
            return passages.score(model, job.requests, start)
        return prefix_tree.score(model, job.requests, start) if start else plain.score(model, job.requests)

    def _may_pack(self, job: EngineJob) -> bool:
        lengths = (
            len(each.tokens) + job.decoding.max_tokens if job.decoding else len(each.read) for each in job.requests
        )
        return self._shortcuts and can_pack(self._held.model, max(lengths))
