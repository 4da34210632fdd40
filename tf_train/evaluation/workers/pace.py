"""How long a sweep has left. An answer can take a thousand times as long as a choice, so each task has its pace."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from tf_train.evaluation.workers.shards import RequestSource, Shard


class Pace:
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
