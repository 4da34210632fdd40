"""The missing work in shards, and which worker takes which."""

import math
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.prompting.requests import Decoding


class RequestSource(Protocol):
    """What a checkpoint is asked: a task, or whatever the judge or a reward model has to read."""

    name: str
    decoding: Decoding | None
    most_slots: int  # in a shard

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Any]) -> list[Any]: ...


MissingWork = tuple[Checkpoint, RequestSource, Sequence[Any]]

_MOST_GENERATED_TOKENS = 65_536
_SHARDS_A_WORKER = 4


@dataclass(eq=False)
class Shard:
    checkpoint: Checkpoint
    prepared: RequestSource
    slots: Sequence[Any]
    key: int = field(default_factory=count().__next__)
    failed_once: bool = False


def cut_into_shards(missing: Sequence[MissingWork], workers: int) -> list[Shard]:
    """An engine runs many shards at once, so a small one costs nothing, and lets the workers finish together.

    A shard of multiple choice takes seconds. Its size is fixed, so that the last digit of a score is too.
    """
    generated = sum(len(slots) for _, prepared, slots in missing if prepared.decoding)
    share = math.ceil(generated / (_SHARDS_A_WORKER * workers)) if workers > 1 else generated
    shards = []
    for checkpoint, prepared, slots in missing:
        size = prepared.most_slots
        if decoding := prepared.decoding:
            size = max(1, min(size, share, _MOST_GENERATED_TOKENS // decoding.max_tokens))
        shards += [Shard(checkpoint, prepared, slots[start : start + size]) for start in range(0, len(slots), size)]
    return shards


class ShardQueue:
    """Checkpoints go in the order of their adding. A worker stays with its own, since switching moves weights."""

    def __init__(self, workers: int, together: Callable[[Checkpoint, Checkpoint], bool]) -> None:
        self._workers, self._together = workers, together
        self._waiting: dict[int, deque[Shard]] = {}
        self._held: dict[Hashable, dict[int, Shard]] = {}
        self._step_of: dict[Hashable, int] = {}
        self.left = Counter[RequestSource]()  # outcomes that are waiting or held
        self._left_at: dict[int, Counter[RequestSource]] = {}  # by step
        self.unfinished: dict[int, Checkpoint] = {}

    def add(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            step = shard.checkpoint.step
            self.unfinished[step] = shard.checkpoint
            self._waiting.setdefault(step, deque()).append(shard)
            self._left_at.setdefault(step, Counter())[shard.prepared] += len(shard.slots)
            self.left[shard.prepared] += len(shard.slots)

    def held_by(self, worker: Hashable) -> dict[int, Shard]:
        return self._held.setdefault(worker, {})

    def take(self, worker: Hashable, available: Container[int]) -> Shard | None:
        """The next shard for a worker that has room, from the steps whose weights are `available`."""
        held = self.held_by(worker).values()
        # A worker that started early must not hoard what the others could run beside it.
        if sum(len(shard.slots) for shard in held) * self._workers >= self.left.total():
            return None
        company = {(shard.checkpoint.step, shard.failed_once): shard for shard in held}.values()

        def fits(step: int) -> bool:
            return bool(self._waiting.get(step)) and all(self._may_join(self._waiting[step][0], s) for s in company)

        step = self._step_of.get(worker, -1)
        if step not in available or not fits(step):
            if not (steps := [each for each in self.unfinished if each in available and fits(each)]):
                return None
            # The first checkpoint that nobody has, or else the one with the most work for each worker.
            busy = Counter(self._step_of.values())
            step = self._step_of[worker] = min(steps, key=lambda each: busy[each] / len(self._waiting[each]))
        shard = self._waiting[step].popleft()
        return self.held_by(worker).setdefault(shard.key, shard)

    def finish(self, worker: Hashable, key: int) -> Shard | None:
        """None if its checkpoint was dropped meanwhile."""
        shard = self.held_by(worker).pop(key)
        if not self._is_wanted(shard):
            return None
        step = shard.checkpoint.step
        self._left_at[step][shard.prepared] -= len(shard.slots)
        self.left[shard.prepared] -= len(shard.slots)
        if not self._left_at[step].total():
            self.drop(step)
        return shard

    def take_back(self, worker: Hashable) -> list[Shard]:
        """All that a lost worker held goes to the front."""
        self._step_of.pop(worker, None)
        shards = [shard for shard in self._held.pop(worker, {}).values() if self._is_wanted(shard)]
        for shard in reversed(shards):
            self._waiting[shard.checkpoint.step].appendleft(shard)
        return shards

    def drop(self, step: int) -> int:
        """Give a checkpoint up, and count the outcomes that it lacks."""
        self.unfinished.pop(step, None)
        self._waiting.pop(step, None)
        lacking = self._left_at.pop(step, Counter())
        self.left -= lacking
        return lacking.total()

    def _is_wanted(self, shard: Shard) -> bool:
        return self.unfinished.get(shard.checkpoint.step) is shard.checkpoint

    def _may_join(self, shard: Shard, other: Shard) -> bool:
        """A second try runs beside no other checkpoint, so that a second failure can be blamed on its own."""
        if shard.checkpoint is other.checkpoint:
            return True
        return not (shard.failed_once or other.failed_once) and self._together(shard.checkpoint, other.checkpoint)
