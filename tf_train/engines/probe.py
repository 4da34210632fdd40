"""A few tokens through an engine's decoding and its two kinds of scoring, and whether its numbers are the model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tf_train.prompting.requests import Continuation, Decoding, Generation, Passage, PassageScore, Prompt

_TEXT = "In 1907 a ferry left Bergen with 48 crates of tea, and nobody on board could say why the captain had"
_PROMPT_TOKENS = (18, 18, 7)  # two samples share a prompt, and a third has another length
DECODING = Decoding(max_tokens=6, temperature=1.0)  # at 1, every engine reports the model's own log-probabilities
LONGEST = max(_PROMPT_TOKENS) + DECODING.max_tokens + 1

# All in nats a token. An error below the first always passes, as another order of summing can cause it.
_ALWAYS_ALLOWED = {"float32": 0.002, "float16": 0.005, "bfloat16": 0.02}
# Between an engine's own decoding and its own scoring, where nothing else can compute the model.
_ALLOWED_WITHIN_AN_ENGINE = {"float32": 0.002, "float16": 0.25, "bfloat16": 0.25}
_TIMES_THE_ROUNDING = 5

LogProbs = Sequence[Sequence[float]]  # of each token after a row's first


@dataclass(frozen=True)
class _Reading:
    """The engine's summed log-probability of the tokens from `start` to `end` of a row."""

    path: str
    row: int
    start: int
    end: int
    value: float

    def error(self, log_probs: LogProbs) -> float:
        """Errors of single tokens add up as a random walk does."""
        error = abs(self.value - sum(log_probs[self.row][self.start - 1 : self.end - 1]))
        return error / math.sqrt(self.end - self.start) if math.isfinite(error) else math.inf


@dataclass
class Probe:
    """Ask for `prompts` first. The responses decide `continuations` and `passages`."""

    prompts: list[Prompt]
    rows: list[list[int]] = field(default_factory=list)  # each prompt with its response
    _readings: list[_Reading] = field(default_factory=list)

    @classmethod
    def of(cls, tokenizer: Any) -> "Probe":
        tokens = tokenizer.encode(_TEXT)
        return cls([Prompt(tokens[:length], seed) for seed, length in enumerate(_PROMPT_TOKENS)])

    def read_responses(self, responses: Sequence[Generation]) -> None:
        for row, (prompt, response) in enumerate(zip(self.prompts, responses, strict=True)):
            self.rows.append([*prompt.tokens, *response.tokens])
            places = enumerate(response.log_probs, start=len(prompt.tokens))
            self._readings += [_Reading("decoding", row, place, place + 1, value) for place, value in places]

    @property
    def continuations(self) -> list[Continuation]:
        return [Continuation(self.rows[row][:start], self.rows[row][start:end]) for row, start, end in self._pieces()]

    def read_continuations(self, scores: Sequence[float]) -> None:
        pieces = zip(self._pieces(), scores, strict=True)
        self._readings += [_Reading("scoring of choices", *piece, score) for piece, score in pieces]

    @property
    def passages(self) -> list[Passage]:
        pairs = zip(self.prompts, self.rows, strict=True)
        return [Passage(prompt.tokens, row[len(prompt.tokens) :]) for prompt, row in pairs]

    def read_passages(self, scores: Sequence[PassageScore]) -> None:
        for row, (prompt, score) in enumerate(zip(self.prompts, scores, strict=True)):
            span = len(prompt.tokens), len(self.rows[row])
            self._readings.append(_Reading("scoring of texts", row, *span, score.log_prob))

    def worst_error(self, log_probs: LogProbs) -> tuple[float, str]:
        """The mean error on the engine's worst path, and that path's name."""
        errors: dict[str, list[float]] = {}
        for reading in self._readings:
            errors.setdefault(reading.path, []).append(reading.error(log_probs))
        return max((_robust_mean(own), path) for path, own in errors.items())

    def error_within_the_engine(self) -> tuple[float, str]:
        """Of its scoring of the responses, against the log-probabilities with which it wrote them."""
        decoded = [[0.0] * (len(row) - 1) for row in self.rows]
        for reading in self._readings:
            if reading.path == "decoding":
                decoded[reading.row][reading.start - 1] = reading.value
        of_responses = [each for each in self._readings if each.start >= len(self.prompts[each.row].tokens)]
        return Probe(self.prompts, self.rows, of_responses).worst_error(decoded)

    def _pieces(self) -> list[tuple[int, int, int]]:
        """Of each row: the end of its prompt, its response's first token, and the rest of that."""
        pieces = []
        for row, (prompt, tokens) in enumerate(zip(self.prompts, self.rows, strict=True)):
            start = len(prompt.tokens)
            spans = (max(1, start - 2 - row), start), (start, start + 1), (start + 1, len(tokens))
            pieces += [(row, first, end) for first, end in spans if first < end]
        return pieces


def allowed_error(dtype: str, exact: LogProbs = (), rounded: LogProbs = ()) -> float:
    """What the dtype explains. Models differ a hundredfold in that, so it is measured on the model itself."""
    errors = [abs(a - b) for one, other in zip(exact, rounded, strict=True) for a, b in zip(one, other, strict=True)]
    return _ALWAYS_ALLOWED[dtype] + _TIMES_THE_ROUNDING * fmean(errors or [0])


def allowed_error_within_an_engine(dtype: str) -> float:
    return _ALLOWED_WITHIN_AN_ENGINE[dtype]


def _robust_mean(errors: list[float]) -> float:
    """Without the largest: rounding can send one token to another expert, which changes it a lot."""
    return fmean(sorted(errors)[:-1]) if math.isfinite(max(errors)) else math.inf
