"""An answer that the model writes."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from tf_train.results.store import Outcome
from tf_train.tasks.measurements.prepared_task import PreparedTask, ProblemTokens
from tf_train.tasks.problem import Measure, Problem, Task


class GeneratedAnswer(PreparedTask):
    @staticmethod
    def applies_to(task: Task) -> bool:
        return Measure.ACCURACY in task.measures

    def _tokenise(self, problem: Problem) -> ProblemTokens:
        assert self.decoding
        stops = (*self.decoding.stop_texts, *self.protocol.stops_after_thought)
        asked = self._renderer.generation_prompt(problem.question, self._chat, problem.turns, stops)
        prompt = self._fitted(asked.tokens)
        return ProblemTokens(prompt, truncated=len(prompt) < len(asked.tokens), response_format=asked.response_format)

    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        generation = next(replies)
        text, stopped = self.tokens(problem).response_format.complete(generation.text)
        return {
            "response": text,
            "response_tokens": len(generation.tokens),
            "mean_log_prob": fmean(generation.log_probs),
            "cut_off": generation.cut_off and not stopped,
        }
