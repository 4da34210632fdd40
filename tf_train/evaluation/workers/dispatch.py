"""Keep every worker fed, pass its replies on, and try a lost shard once more."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tf_train.engines.interface import EngineSpec, Job
from tf_train.errors import RunError
from tf_train.evaluation.workers.crew import Crew, Hand
from tf_train.evaluation.workers.scratch import Scratch
from tf_train.evaluation.workers.shards import Lack, Shard, ShardQueue, cut
from tf_train.evaluation.workers.worker import Update
from tf_train.terminal import warn
from tf_train.trajectory.checkpoint import Checkpoint

_WAIT_SECONDS = 0.2
# If so many checkpoints crash their worker before anything has worked, the fault is not theirs.
_CRASHES_BEFORE_GIVING_UP = 3


class Dispatcher:
    def __init__(
        self,
        crew: Crew,
        spec: EngineSpec,
        scratch: Scratch,
        on_replies: Callable[[Shard, list[Any]], None],
        log: Path,
        stall_minutes: float,
        on_failure: Callable[[int, Exception], None],
    ) -> None:
        self.spec, self._crew, self._scratch, self._on_replies = spec, crew, scratch, on_replies
        self._log, self._stall_seconds, self._on_failure = log, 60 * stall_minutes, on_failure
        self.queue = ShardQueue(crew.staffing.workers, lambda one, other: self.spec.together(one, other))
        self.done = self.total = self._crashes = 0
        self._last_heard = time.monotonic()

    def add(self, lacks: list[Lack]) -> None:
        rank = max([self.spec.adapter_rank, *(checkpoint.rank for checkpoint, *_ in lacks)])
        self.spec = replace(self.spec, adapter_rank=rank)
        self.queue.add(cut(lacks, self._crew.staffing.workers))
        self.total += sum(len(slots) for *_, slots in lacks)
        self._last_heard = time.monotonic()

    def drop(self, step: int) -> None:
        self.total -= self.queue.drop(step)

    @property
    def busy(self) -> bool:
        """Even work that is no longer wanted is waited for, so that the crew can serve another sweep."""
        return bool(self.queue.unfinished) or any(self.queue.held_by(hand) for hand in self._crew.hands)

    def turn(self) -> None:
        """Wait a moment for answers."""
        at_hand: dict[int, Checkpoint] = {}
        for step, made in self._scratch.stock(self.queue.unfinished.values()).items():
            if isinstance(made, Exception):
                self._fail(step, made)
            else:
                at_hand[step] = made
        for hand in self._crew.hands:
            if hand.question is None:
                self._feed(hand, at_hand)
        for hand, answer in self._crew.answers(_WAIT_SECONDS, self._stall_seconds):
            if isinstance(answer, str):
                self._lose(hand, answer)
            else:
                self._hear(hand, answer)
        self._check_staffed()

    def _feed(self, hand: Hand, at_hand: dict[int, Checkpoint]) -> None:
        job = None
        if hand.has_room and (shard := self.queue.take(hand, at_hand)):
            requests = shard.exam.requests(shard.checkpoint, shard.slots)
            job = Job(shard.key, at_hand[shard.checkpoint.step], requests, shard.exam.decoding)
        if self.queue.held_by(hand):
            self._crew.ask(hand, self.spec, self._log, job, until_room=bool(job) or not hand.has_room)

    def _hear(self, hand: Hand, update: Update) -> None:
        hand.has_room = update.has_room
        for key, replies in update.replies.items():
            if isinstance(replies, Exception):
                checkpoint = self.queue.held_by(hand)[key].checkpoint
                if self.queue.unfinished.get(checkpoint.step) is checkpoint:
                    self._fail(checkpoint.step, replies)
                self.queue.finish(hand, key)
            elif shard := self.queue.finish(hand, key):
                self._on_replies(shard, replies)
                self.done += len(shard.slots)
        if update.needs_new_process:
            self.queue.take_back(hand)
            self._crew.replace(hand)

    def _lose(self, hand: Hand, cause: str) -> None:
        shards = self.queue.take_back(hand)
        self._crew.replace(hand)
        for shard in shards:
            step = shard.checkpoint.step
            if shard.failed_once and step in self.queue.unfinished:
                failed = f"{shard.checkpoint.name} (step {step}) failed twice on {shard.exam.name}: {cause}."
                self._fail(step, RunError(f"{failed} Log: {self._log}"))
                self._crashes += 1
            shard.failed_once = True
        if again := sorted({shard.checkpoint.step for shard in shards} & self.queue.unfinished.keys()):
            warn(f"trying part of step {', '.join(map(str, again))} again: {cause}.")
        self._crashes += not shards and not self.done
        if not self.done and self._crashes >= _CRASHES_BEFORE_GIVING_UP * self._crew.staffing.workers:
            raise RunError(f"no worker has scored anything: {cause}. Log: {self._log}")

    def _fail(self, step: int, error: Exception) -> None:
        self.drop(step)
        self._on_failure(step, error)

    def _check_staffed(self) -> None:
        if not self.queue.unfinished or any(hand.greeted for hand in self._crew.hands):
            self._last_heard = time.monotonic()
        elif time.monotonic() - self._last_heard > max(self._stall_seconds, 120):
            raise RunError("Ray has had no free GPU for eval.stall_minutes. Finished results are kept.")
