"""How far a checkpoint has moved from its base model, on prompts that need no answer key.

The base's responses are drawn once. How much less likely a checkpoint finds them estimates the KL divergence, with one
model in memory. A mean over tokens hides what happens at the first one, so each checkpoint also writes its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tf_train.config.per_task import settings_for
from tf_train.config.schema import Eval
from tf_train.digest import fingerprint
from tf_train.prompting.renderer import PromptFormat, Renderer
from tf_train.results.schema import BASE_SAMPLES, DRIFT_LIKELIHOODS, DRIFT_RESPONSES
from tf_train.results.store import Outcome
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.measurements.likelihood import Likelihood
from tf_train.tasks.problem import Measure, Problem, Sampling, Task
from tf_train.tasks.protocol import Protocol

RESPONSE_TOKENS = 64


class _OpenResponse(GeneratedAnswer):
    """One short response to each prompt, with no thought before it."""

    thinks = False

    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        super().__init__(replace(task, sampling=Sampling(RESPONSE_TOKENS)), settings, seed, renderer, engine, dtype)

    def _settings(self, task: Task, settings: Eval) -> Eval:
        """What a command sets for all tasks is meant for answers. It can shorten these responses, and no more."""
        cap = settings.max_tokens if (settings.max_tokens or RESPONSE_TOKENS) < RESPONSE_TOKENS else None
        shared = replace(settings, max_tokens=cap, temperature=None, top_p=None, top_k=None, stop=None)
        own = settings_for(shared, task.name, task.group)
        if Measure.ACCURACY in task.measures:  # its own settings are for its answers too
            own = replace(own, max_tokens=cap)
        return replace(own, samples=1)


class Behaviour(_OpenResponse):
    store = DRIFT_RESPONSES
    measure = Measure.BEHAVIOUR


class BaseSamples(_OpenResponse):
    store = BASE_SAMPLES
    only_base = True
    measure = Measure.KL

    def _settings(self, task: Task, settings: Eval) -> Eval:
        return replace(super()._settings(task, settings), temperature=1.0, top_p=1.0, top_k=0, stop=[])

    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        generation = next(replies)
        return super()._read(problem, iter([generation])) | {"token_ids": generation.tokens}


class BaseSampleLikelihood(Likelihood):
    """It can be planned only after `adopt`."""

    store = DRIFT_LIKELIHOODS
    measure = Measure.KL

    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        self._drawn = BaseSamples(task, settings, seed, renderer, engine, dtype)
        self._samples: dict[str, Outcome] = {}
        super().__init__(task, settings, seed, renderer, engine, dtype)
        self.samples, self.decoding = 1, None

    def adopt(self, base_samples: Iterable[Outcome]) -> bool:
        """Whether there is one for each problem."""
        own = (row for row in base_samples if (row["task"], row["protocol"]) == (self.name, self.protocol.fingerprint))
        by_id = {row["problem_id"]: row for row in own}
        self._samples.clear()  # in place, since this task in other formats shares them
        self._samples |= {
            name: by_id[name]
            for name, problem in self.problems.items()
            if name in by_id and by_id[name]["problem_content"] == problem.content
        }
        return len(self._samples) == len(self.problems)

    def content(self, problem: Problem) -> str:
        return fingerprint(problem.content, self._samples[problem.id]["token_ids"])

    def longest(self) -> int:
        return self._drawn.longest()

    def _protocol(self) -> Protocol:
        return self._drawn._protocol()

    def _split(self, problem: Problem) -> tuple[list[int], list[int]]:
        tokens = self._samples[problem.id]["token_ids"]
        if self._step_0 and self._chat and tokens[-1] == self._step_0._renderer.end_of_turn:
            tokens = [*tokens[:-1], self._renderer.end_of_answer(chat=True)]  # its own way to end a turn
        return self._drawn.tokens(problem).prompt, tokens

    def _take_format(self, own: PromptFormat) -> None:
        super()._take_format(own)
        self._drawn = self._drawn._in_format(own)

    @property
    def has_own_template(self) -> bool:
        return self._drawn.has_own_template

    def _text(self, problem: Problem) -> str:
        return self._samples[problem.id]["response"]
