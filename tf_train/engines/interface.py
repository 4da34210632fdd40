"""What every engine does. Requests are token ids, so that no engine has a prompt format of its own.

An engine takes jobs while it works on others, so its batch stays full when responses differ in length.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.engines.registry import engine_kind
from tf_train.errors import RunError, UserError
from tf_train.prompting.requests import Decoding, Generation, Passage, PassageScore

if TYPE_CHECKING:
    from tf_train.engines.hf.live import LiveModel

ADAPTERS_PER_BATCH = 8

Replies = list[Any] | UserError | RunError  # of one job


@dataclass(frozen=True)
class EngineJob:
    """A response to each prompt, drawn from the prompt's own seed. With no `decoding`, each continuation's score."""

    key: int
    checkpoint: Checkpoint
    requests: Sequence[Any]
    decoding: Decoding | None = None

    @property
    def has_passages(self) -> bool:
        return isinstance(self.requests[0], Passage)


class NeedsNewProcess(Exception):
    """The engine was started for another kind of checkpoint, and only its process's end frees the GPUs."""


class ProbeFailed(NeedsNewProcess):
    """The engine's numbers are not the model's. The next one starts with the spec's field `give_up` turned off."""

    def __init__(self, message: str, give_up: str) -> None:
        super().__init__(message)
        self.give_up = give_up


class Engine(Protocol):
    def submit(self, job: EngineJob) -> None:
        """UserError if any tensor of its checkpoint would go unused or is missing.

        While the engine is busy, only a checkpoint that `EngineSpec.together` allows may join.
        """

    def step(self) -> Mapping[int, Replies]:
        """Do a little work, and return the replies of the jobs that it finished.

        A job whose weights had to wait for their turn may end with the error that `submit` would have raised.
        """

    @property
    def busy(self) -> bool: ...

    @property
    def has_room(self) -> bool:
        """Whether another job would start at once."""


@dataclass(frozen=True)
class EngineSpec:
    """What a worker needs to start an engine of its own."""

    name: str
    base: Path  # has the tokenizer, and the weights under any adapter
    dtype: str
    gpus: int
    # vLLM sets its memory aside when it starts.
    longest: int | None = None
    adapter_rank: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Path | None = None  # the checkpoints', where prompts are in that and not in the base's
    workers_per_node: int = 1
    live: "LiveModel | None" = None  # in a trainer's process: its tensors serve in place of those in the files
    # A failed probe turns one of these off.
    reloads: bool = True  # other full weights are swapped into a running engine
    shortcuts: bool = True  # without them, it computes as plainly as it can

    def start(self) -> Engine:
        """Unproven. Whatever stores or shows an engine's numbers starts it through `proven_engine.start_proven`."""
        return engine_kind(self.name).load()(self)

    def together(self, one: Checkpoint, other: Checkpoint) -> bool:
        """Whether jobs of both can share a batch."""
        over_base = (each.adapter or (self.adapter_rank and each.folder == self.base) for each in (one, other))
        return one.weights == other.weights or all(over_base)


def require_numbers(replies: Replies, name: str) -> list[Any]:
    """A model that has diverged still picks a choice and writes text, which would be graded as a wrong answer."""
    if isinstance(replies, Exception):
        raise replies
    if not all(math.isfinite(_total(each)) for each in replies):
        raise not_a_number(name)
    return replies


def not_a_number(name: str) -> UserError:
    return UserError(f"{name}: the model's output is not a number. Its weights diverged, or its dtype overflows.")


def _total(reply: Any) -> float:
    if isinstance(reply, Generation):
        return sum(reply.log_probs)
    if isinstance(reply, PassageScore):
        return reply.log_prob
    return sum(reply) if isinstance(reply, list) else reply
