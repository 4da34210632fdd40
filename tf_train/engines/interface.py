"""What every engine does. Requests are token ids, so that no engine has a prompt format of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tf_train.trajectory.checkpoint import Checkpoint


@dataclass(frozen=True)
class Continuation:
    context: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    seed: int


@dataclass(frozen=True)
class Decoding:
    """All that steers generation. A model's generation_config.json never applies."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    stop_tokens: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Generation:
    text: str  # up to the first stop text, without special tokens
    tokens: list[int]  # with the token that ended it
    log_probs: list[float]  # of each token, at the sampling temperature (1 when greedy), before top-p and top-k
    cut_off: bool


def up_to_stop(text: str, stop_texts: Sequence[str]) -> str:
    for stop in stop_texts:
        text = text.partition(stop)[0]
    return text


class Engine(Protocol):
    def switch(self, checkpoint: Checkpoint) -> None:
        """Answer as `checkpoint` from now on. Raises if any of its tensors would go unused or is missing."""

    def score(self, continuations: Sequence[Continuation]) -> list[float]:
        """The log-likelihood of each continuation."""

    def generate(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Generation]:
        """One response a prompt, drawn from the prompt's own seed whatever else is in the batch."""


@dataclass(frozen=True)
class EngineSpec:
    """What a worker needs to start an engine of its own."""

    name: str
    base: Path
    dtype: str
    gpus: int

    def start(self) -> Engine:
        from tf_train.engines.transformers_engine import TransformersEngine

        return {"transformers": TransformersEngine}[self.name](self)
