"""Jobs in turn, each by the quickest path that its model allows."""

from collections import deque
from typing import Any

from tf_train.engines.added_tokens import EngineTokenizer
from tf_train.engines.hf import passages, plain, prefix_tree
from tf_train.engines.hf.batching import Work
from tf_train.engines.hf.continuous_batch import ContinuousBatch
from tf_train.engines.hf.packing import can_pack
from tf_train.engines.hf.swapping import SwappableModel
from tf_train.engines.interface import EngineJob, EngineSpec


class TransformersEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._tokens = EngineTokenizer(spec)
        self._tokenizer = self._tokens.tokenizer
        self._held = SwappableModel(spec.base, spec.dtype, spec.gpus)
        self._batch: ContinuousBatch | None = None
        self._queue: deque[EngineJob] = deque()
        self._work: Work[list[Any]] | None = None  # on the first job in the queue

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._batch)

    @property
    def has_room(self) -> bool:
        return not self._queue and not (self._batch and self._batch.waiting)

    def submit(self, job: EngineJob) -> None:
        if not self._held.holds(job.checkpoint):
            assert not self.busy, "other weights are in use"
            self._held.switch(job.checkpoint)
        self._queue.append(self._tokens.readable(job))

    def step(self) -> dict[int, list[Any]]:
        while self._queue and self._joins_batch(self._queue[0]):
            self._queue.popleft()
        if self._batch:
            done = self._batch.step()
            self._batch = self._batch if self._batch.busy else None
            return done
        self._work = self._work or self._begin(self._queue[0])
        try:
            next(self._work)
        except StopIteration as finished:
            self._work = None
            return {self._queue.popleft().key: finished.value}
        return {}

    def _joins_batch(self, job: EngineJob) -> bool:
        if not job.decoding or (self._batch and self._batch.decoding != job.decoding):
            return False
        if not can_pack(self._held.model, max(len(each.tokens) for each in job.requests) + job.decoding.max_tokens):
            return False
        self._batch = self._batch or ContinuousBatch(self._held.model, self._tokenizer, job.decoding)
        self._batch.add(job.key, job.requests)
        return True

    def _begin(self, job: EngineJob) -> Work[list[Any]]:
        model = self._held.model
        if job.decoding:
            return plain.generate(model, self._tokenizer, job.requests, job.decoding)
        if job.has_passages:
            return passages.score(model, job.requests)
        packed = can_pack(model, max(len(each.read) for each in job.requests))
        return (prefix_tree if packed else plain).score(model, job.requests)
