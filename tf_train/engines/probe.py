"""A few tokens through an engine's decoding and its two kinds of scoring, and whether its numbers are the model's."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from tf_train.prompting.requests import Continuation, Decoding, Generation, Passage, PassageScore, Prompt

_TEXT = "In 1907 a ferry left Bergen with 48 crates of tea, and nobody on board could say why the captain had"
_PROMPT_TOKENS = (18, 18, 7)  # two samples share a prompt, and a third has another length
DECODING = Decoding(max_tokens=6, temperature=1.0)  # at 1, every engine reports the model's own log-probabilities
LONGEST = max(_PROMPT_TOKENS) + DECODING.max_tokens + 1

# All in nats a token. An error below the first always passes, as another order of summing can cause it.
_ALWAYS_ALLOWED = {"float32": 0.002, "float16": 0.005, "bfloat16": 0.02}
# Between an engine's own decoding and its own scoring, where nothing else can compute the model.
ALLOWED_WITHIN_AN_ENGINE = {"float32": 0.002, "float16": 0.25, "bfloat16": 0.25}
_TIMES_THE_ROUNDING = 5

LogProbs = Sequence[Sequence[float]]  # of each token after a row's first


class _Span(NamedTuple):
    row: int
    start: int
    end: int

    def error(self, summed: float, log_probs: LogProbs) -> float:
        """Errors of single tokens add up as a random walk does."""
        error = abs(summed - sum(log_probs[self.row][self.start - 1 : self.end - 1]))
        return error / math.sqrt(self.end - self.start) if math.isfinite(error) else math.inf


def prompts(tokenizer: Any) -> list[Prompt]:
    tokens = tokenizer.encode(_TEXT)
    return [Prompt(tokens[:length], seed) for seed, length in enumerate(_PROMPT_TOKENS)]


class Probe:
    """An engine's responses to `prompts`. It then scores `continuations` and `passages`, which are cut from them."""

    def __init__(self, prompts: Sequence[Prompt], responses: Sequence[Generation]) -> None:
        self.rows: list[list[int]] = []  # each prompt with its response
        self._decoded: list[list[float]] = []  # as `LogProbs`, with 0 for the prompt's tokens
        self._choices: list[_Span] = []
        self._texts: list[_Span] = []
        # For each of the engine's paths, its summed log-probability of each span.
        self._readings: dict[str, dict[_Span, float]] = {"decoding": {}}
        for row, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            self.rows.append([*prompt.tokens, *response.tokens])
            start, end = len(prompt.tokens), len(self.rows[row])
            self._decoded.append([0.0] * (start - 1) + response.log_probs)
            for place, value in enumerate(response.log_probs, start):
                self._readings["decoding"][_Span(row, place, place + 1)] = value
            # The end of the prompt, the response's first token, and the rest of it.
            cuts = max(1, start - 2 - row), start, start + 1, end
            self._choices += [_Span(row, first, last) for first, last in pairwise(cuts) if first < last]
            self._texts.append(_Span(row, start, end))
        rows = self.rows
        self.continuations = [Continuation(rows[n][:start], rows[n][start:end]) for n, start, end in self._choices]
        self.passages = [Passage(rows[n][:start], rows[n][start:end]) for n, start, end in self._texts]

    def read_scores(self, of_choices: Sequence[float], of_texts: Sequence[PassageScore]) -> None:
        self._readings["scoring of choices"] = dict(zip(self._choices, of_choices, strict=True))
        self._readings["scoring of texts"] = dict(zip(self._texts, (each.log_prob for each in of_texts), strict=True))

    def worst_error(self, log_probs: LogProbs) -> tuple[float, str]:
        """The mean error on the engine's worst path, and that path's name."""
        return _worst_error(self._readings, log_probs)

    def error_within_the_engine(self) -> tuple[float, str]:
        """Of its scoring of the responses, against the log-probabilities with which it wrote them."""
        of_responses = {
            path: {span: value for span, value in own.items() if span.start >= self._texts[span.row].start}
            for path, own in self._readings.items()
        }
        return _worst_error(of_responses, self._decoded)


def allowed_error(dtype: str, exact: LogProbs = (), rounded: LogProbs = ()) -> float:
    """What the dtype explains. Models differ a hundredfold in that, so it is measured on the model itself."""
    errors = [abs(a - b) for one, other in zip(exact, rounded, strict=True) for a, b in zip(one, other, strict=True)]
    return _ALWAYS_ALLOWED[dtype] + _TIMES_THE_ROUNDING * fmean(errors or [0])


def _worst_error(readings: Mapping[str, Mapping[_Span, float]], log_probs: LogProbs) -> tuple[float, str]:
    errors = {path: [span.error(value, log_probs) for span, value in own.items()] for path, own in readings.items()}
    return max((_robust_mean(own), path) for path, own in errors.items())


def _robust_mean(errors: list[float]) -> float:
    """Without the largest: rounding can send one token to another expert, which changes it a lot."""
    return fmean(sorted(errors)[:-1]) if math.isfinite(max(errors)) else math.inf
