"""Work for one model outside a sweep, such as the judge, on the workers and with the retries of a sweep."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.engines.interface import EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.errors import error_type
from tf_train.evaluation.workers.checkpoint_cache import CheckpointCache
from tf_train.evaluation.workers.dispatch import Dispatcher
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.evaluation.workers.shards import Shard
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.run_folder.folder import RunFolder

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
