"""The time left, on a sweep whose true times are known."""

from dataclasses import dataclass

import pytest

from tf_train.evaluation.workers.dispatch import Pace
from tf_train.evaluation.workers.shards import ShardQueue, cut_into_shards
from tf_train.prompting.requests import Decoding
from tf_train.terminal import time_left


@dataclass(frozen=True)
class Source:
    name: str
    seconds: float
    decoding: Decoding | None = None
    most_slots: int = 64


@dataclass(frozen=True)
class Step:
    step: int


def test_it_is_right_or_silent_where_tasks_differ_a_thousandfold():
    sizes = {Source("arc", 0.01): 1000, Source("piqa", 0.01): 500, Source("aime", 10.0, Decoding(1000)): 128}
    queue, pace, said = ShardQueue(1, lambda *_: False), Pace(), []
    queue.add(
        cut_into_shards([(step, each, range(size)) for step in map(Step, range(4)) for each, size in sizes.items()], 1)
    )
    truth = 4 * sum(each.seconds * size for each, size in sizes.items())
    while shard := queue.take("worker", queue.unfinished):
        pace.spend(seconds := shard.prepared.seconds * len(shard.slots), [shard])
        pace.finish(queue.finish("worker", shard.key))
        truth -= seconds
        said.append(pace.seconds_left(queue.left))
        assert said[-1] is None or said[-1] == pytest.approx(truth, abs=1e-6)
    assert said.count(None) == 16 + 8, "only until the first shard of aime"


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        (59, "under a minute"),
        (400, "about 7 min"),
        (2520, "about 40 min"),
        (9300, "about 2.5 h"),
        (10**5, "about 28 h"),
    ],
)
def test_it_is_rounded(seconds, said):
    assert time_left(seconds) == f"{said} left"
