"""How likely a model finds a given text: a document, a held-out response or a reference solution."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tf_train.data.conversations import answered, as_messages
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.prompting.requests import Continuation, Passage, PassageScore
from tf_train.prompting.supervised import last_response
from tf_train.results.schema import LIKELIHOODS
from tf_train.results.store import Outcome
from tf_train.tasks.measurements.prepared_task import PreparedTask, ProblemTokens
from tf_train.tasks.problem import Measure, Problem
from tf_train.tasks.protocol import Protocol

_STORED_CHARACTERS = 300
_CHARACTERS_A_SHARD = 100_000


def rolling_windows(context: list[int], tokens: list[int], size: int) -> list[Continuation]:
    """As in lm-eval: each token is predicted once, and the last window reaches back as far as the model reads.

    A `context` that leaves too little room loses its start.
    """
    whole, start = context + tokens, len(context)
    end, windows = max(size + 1, start + size // 2), list[Continuation]()
    while start < len(whole):
        end = min(end, len(whole))
        windows.append(Passage(whole[max(0, end - size - 1) : start], whole[start:end]))
        start, end = end, end + size
    return windows


class Likelihood(PreparedTask):
    store = LIKELIHOODS

    @abstractmethod
    def _split(self, problem: Problem) -> tuple[list[int], list[int]]:
        """The tokens before the text, and the text's."""

    @abstractmethod
    def _text(self, problem: Problem) -> str: ...

    def _protocol(self) -> Protocol:
        return Protocol.of_likelihood(self.task, self._own, self._renderer, self._engine, self._dtype)

    def _tokenise(self, problem: Problem) -> ProblemTokens:
        context, tokens = self._split(problem)
        if not tokens:
            raise UserError(f"task {self.name}, problem {problem.id}: the text to score has no tokens.")
        windows = rolling_windows(context, tokens, self.protocol.context_length)
        return ProblemTokens(continuations=windows, truncated=len(windows[0].context) < len(context))

    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        scores: list[PassageScore] = [next(replies) for _ in self.tokens(problem).continuations]
        text, tokens = self._text(problem), sum(each.tokens for each in scores)
        return {
            "text": text[:_STORED_CHARACTERS],
            "bytes": problem.size or len(text.encode()),
            "tokens": tokens,
            "log_prob": sum(each.log_prob for each in scores),
            "first_log_prob": scores[0].first_log_prob,
            "log_rank": sum(each.log_rank for each in scores) / tokens,
        }


class _WrittenText(Likelihood):
    """A text that the task gives."""

    def content(self, problem: Problem) -> str:
        return self._contents[problem.id]

    @cached_property
    def _contents(self) -> dict[str, str]:
        # Which choice is right decides the text of multiple choice.
        return {
            name: fingerprint(each.content, each.solution, each.size, each.reference if each.choices else None)
            for name, each in self.all_problems.items()
        }

    @property
    def most_slots(self) -> int:  # type: ignore[override]
        texts = [each.solution["content"] for each in self.all_problems.values() if each.solution]
        longest = max(map(len, texts), default=0)
        return max(1, min(PreparedTask.most_slots, _CHARACTERS_A_SHARD // max(longest, 1)))


class DocumentLikelihood(_WrittenText):
    measure = Measure.DOCUMENTS

    def _text(self, problem: Problem) -> str:
        assert problem.solution
        return problem.solution["content"]

    def _split(self, problem: Problem) -> tuple[list[int], list[int]]:
        # Where the tokenizer adds a BOS, lm-eval predicts that too. Its own tasks do, to compare with published scores.
        # In a short text that one token would outweigh the change in all the others.
        encode = self._renderer.encode if problem.size else self._renderer.encode_more
        return [self._renderer.start_token], encode(self._text(problem))


class SolutionLikelihood(_WrittenText):
    measure = Measure.LIKELIHOOD

    def _split(self, problem: Problem) -> tuple[list[int], list[int]]:
        if choice := problem.completion or problem.right_choice:
            gap = choice.gaps[self._chat]
            return self._renderer.continuation(choice.context, choice.continuation, self._chat, choice.turns, gap)
        assert problem.solution
        asked = as_messages(problem.turns if self._chat and problem.turns else [("user", problem.question)])
        *history, last = answered(asked, problem.solution["content"])
        return last_response(self._renderer, [*history, dict(problem.solution) | last], self._chat)

    def _text(self, problem: Problem) -> str:
        if choice := problem.completion or problem.right_choice:
            return choice.continuation
        assert problem.solution
        if problem.solution.keys() <= {"role", "content"}:
            return problem.solution["content"]
        # Tool calls and reasoning are text only once the template has written them.
        tokens = [token for window in self.tokens(problem).continuations for token in window.tokens]
        return self._renderer.tokenizer.decode(tokens)
