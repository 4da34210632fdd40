"""What an engine is asked and what it replies, all in token ids, so that no engine has a prompt format of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tf_train.prompting.responses import decode_response


@dataclass(frozen=True)
class Continuation:
    context: list[int]
    tokens: list[int]

    @property
    def read(self) -> tuple[int, ...]:
        """What the model reads. The last token is only predicted."""
        return (*self.context, *self.tokens[:-1])


@dataclass(frozen=True)
class Passage(Continuation):
    """A continuation of any length, whose reply is a `PassageScore`."""


@dataclass(frozen=True)
class PassageScore:
    tokens: int
    log_prob: float  # summed over the tokens
    log_rank: float  # likewise. The model's first choice has rank 1
    first_log_prob: float

    @classmethod
    def of(cls, log_probs: Sequence[float], ranks: Sequence[int]) -> "PassageScore":
        # Where the logits are no numbers, no token has a rank.
        return cls(len(log_probs), sum(log_probs), sum(math.log(max(rank, 1)) for rank in ranks), log_probs[0])


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    seed: int
    likeliest: int = 0  # how many of the model's likeliest tokens the reply gives, at each of its own


@dataclass(frozen=True)
class RewardInput:
    """A reward model's input."""

    tokens: list[int]
    marks: list[int] = field(default_factory=list)  # the places of a PRM's step tags
    segments: list[int] = field(default_factory=list)  # for BERT and its kin: which text each token is from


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
    log_probs: list[float]  # of each token, before top-p and top-k. vLLM's are before the temperature too
    cut_off: bool
    likeliest: Sequence[dict[int, float]] = ()  # with their log-probabilities, as those of `log_probs` are

    @classmethod
    def of(
        cls, tokens: list[int], log_probs: list[float], cut_off: bool, tokenizer: Any, decoding: Decoding
    ) -> "Generation":
        text = decode_response(tokenizer, tokens, decoding.stop_tokens, decoding.stop_texts)
        return cls(text, tokens, log_probs, cut_off)


def shared_prefix_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
