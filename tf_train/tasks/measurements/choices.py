"""Given texts after a context: the options of multiple choice, or the one completion that a model must find."""

from collections.abc import Iterator
from typing import Any

from tf_train.errors import UserError
from tf_train.prompting.requests import Continuation
from tf_train.results.store import Outcome
from tf_train.tasks.measurements.prepared_task import PreparedTask, ProblemTokens
from tf_train.tasks.problem import Choice, Problem, Task


class _GivenText(PreparedTask):
    def _split(self, problem: Problem, choice: Choice) -> tuple[list[int], list[int]]:
        """The tokens of the context, and those of the text after it."""
        context_length = self.protocol.context_length
        context, text = self._renderer.continuation(
            choice.context, choice.continuation, self._chat, choice.turns, choice.gaps[self._chat]
        )
        if not context or not 0 < len(text) <= (self.decoding.max_tokens if self.decoding else context_length):
            raise UserError(
                f"task {self.name}, problem {problem.id}: a choice of {len(text)} tokens after {len(context)} "
                f"cannot be scored by a model that reads {context_length}."
            )
        return context, text


class MultipleChoice(_GivenText):
    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return super().applies_to(task) and task.multiple_choice

    def _tokenise(self, problem: Problem) -> ProblemTokens:
        pairs = [self._split(problem, choice) for choice in problem.choices]
        room = self.protocol.context_length + 1  # the last token is predicted, but never read
        return ProblemTokens(
            continuations=[Continuation(context[-(room - len(text)) :], text) for context, text in pairs],
            truncated=any(len(context) + len(text) > room for context, text in pairs),
        )

    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        return {
            "choices": [choice.text for choice in problem.choices],
            "choice_log_probs": [next(replies) for _ in problem.choices],
        }


class GreedyCompletion(_GivenText):
    """As in LAMBADA: greedy decoding must give the text, token for token."""

    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return super().applies_to(task) and task.problems[0].completion is not None

    def _tokenise(self, problem: Problem) -> ProblemTokens:
        assert problem.completion
        context, text = self._split(problem, problem.completion)
        prompt = self._fitted(context)
        return ProblemTokens(prompt, [Continuation(prompt, text)], truncated=len(prompt) < len(context))

    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        (wanted,) = self.tokens(problem).continuations
        written = next(replies).tokens[: len(wanted.tokens)]
        return {"response": self._renderer.tokenizer.decode(written), "response_tokens": len(written)}
