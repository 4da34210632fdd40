"""Work for one model that is no checkpoint, such as the judge, on the workers and with the retries of a sweep."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tf_train.engines.interface import Decoding, EngineSpec
from tf_train.errors import RunError, UserError
from tf_train.evaluation.workers.crew import Crew
from tf_train.evaluation.workers.dispatch import Dispatcher
from tf_train.evaluation.workers.scratch import Scratch
from tf_train.evaluation.workers.staffing import Staffing
from tf_train.run_folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.trajectory.base_model import BaseModel
from tf_train.trajectory.checkpoint import Checkpoint

OnReplies = Callable[[Sequence[Any], list[Any]], None]


@dataclass
class _Items:
    name: str
    requests_of: Callable[[Any], list[Any]]
    decoding: Decoding | None = None

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Any]) -> list[Any]:
        return [request for item in slots for request in self.requests_of(item)]


@dataclass
class Errand:
    name: str
    model: BaseModel
    staffing: Staffing
    run: RunFolder
    stall_minutes: float
    longest: int | None = None

    @contextmanager
    def workers(self) -> Iterator[Callable[[Sequence[Any], Callable[[Any], list[Any]], OnReplies], None]]:
        """Yield `ask(items, requests_of, on_replies)`. Ray starts with its first item."""
        staffing, log = self.staffing, self.run.log("eval.log")
        spec = EngineSpec(staffing.engine, self.model.folder, staffing.dtype, staffing.gpus, self.longest)

        def fail(_: int, error: Exception) -> None:
            raise (UserError if isinstance(error, UserError) else RunError)(f"{self.name}: {error}")

        def ask(items: Sequence[Any], requests_of: Callable[[Any], list[Any]], on_replies: OnReplies) -> None:
            if not items:
                return
            crew.assemble()
            dispatcher = Dispatcher(
                crew,
                spec,
                scratch,
                lambda shard, replies: on_replies(shard.slots, replies),
                log,
                self.stall_minutes,
                fail,
            )
            dispatcher.add([(self.model.as_step_zero(), _Items(self.name, requests_of), items)])
            while dispatcher.busy:
                stop_request.honour()
                dispatcher.turn()

        with Crew(staffing) as crew, Scratch(self.run.scratch, 0, 1, staffing.dtype) as scratch:
            yield ask
