"""An answer that the model writes. Where the user sets no limit, one that thinks is given room to finish."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from tf_train.config.schema import Eval
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Decoding, Generation
from tf_train.prompting.responses import after_thought, has_thought
from tf_train.results.store import Outcome
from tf_train.tasks.measurements.prepared_task import PreparedTask, ProblemTokens
from tf_train.tasks.problem import Problem, Task
from tf_train.tasks.protocol import THOUGHT_TOKENS

_MARK_TOKENS = 24  # at a prompt's end, enough to spell the opening of a thought
_ROOM_STEP = 64  # responses with the same room share a job


class GeneratedAnswer(PreparedTask):
    decoding: Decoding
    thought_tokens = THOUGHT_TOKENS

    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        super().__init__(task, settings, seed, renderer, engine, dtype)
        self._is_limit_open = self.thinks and self._own.max_tokens is None
        if self._is_limit_open and task.needs_whole_prompts:
            self._check_prompts_fit()

    def _check_prompts_fit(self) -> None:
        context, limit = self.protocol.context_length, self.decoding.max_tokens
        if cut := [each.id for each in self.all_problems.values() if self.tokens(each).truncated]:
            raise UserError(
                f"task {self.name}: {len(cut):,} prompts (first: problem {cut[0]}) leave less than {limit:,} of the "
                f"model's {context:,} tokens for a response, and would lose their start. Shorten or remove them, or "
                "set eval.max_tokens, which cuts any prompt that leaves less than that."
            )

    def _tokenise(self, problem: Problem) -> ProblemTokens:
        return self._tokenise_with(self._renderer, problem)

    def _tokenise_with(self, renderer: Renderer, problem: Problem) -> ProblemTokens:
        stops = (*self.decoding.stop_texts, *self.protocol.stops_after_thought)
        asked = renderer.generation_prompt(problem.question, self._chat, problem.turns, stops)
        prompt = self._fitted(asked.tokens)
        return ProblemTokens(prompt, truncated=len(prompt) < len(asked.tokens), response_format=asked.response_format)

    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        generation, form = next(replies), self.tokens(problem).response_format
        decoded = generation.text
        if stops_wait := bool(form.stop_texts) and self._chat and self._is_thought(problem, generation):
            form = replace(form, stop_texts=(), stops_after_thought=form.stop_texts)
        went_on = len(generation.tokens) > self.decoding.max_tokens
        # The engine decodes each part alone, with step 0's tokenizer, and knows no template's marks.
        if stops_wait or went_on or self._step_0 or form.marks:
            decoded = form.decode(self._renderer.tokenizer, generation.tokens, self.decoding.stop_tokens)
        text, stopped = form.complete(decoded)
        return {
            "response": text,
            "response_tokens": len(generation.tokens),
            "mean_log_prob": fmean(generation.log_probs),
            "cut_off": generation.cut_off and not stopped,
        }

    def longest(self) -> int:
        expects_thoughts = self._chat and self._renderer.may_think
        return self.longest_with_thoughts() if expects_thoughts else super().longest()

    def longest_with_thoughts(self) -> int:
        return max(len(self.tokens(each).prompt) + self._room(each) for each in self.all_problems.values())

    def _room(self, problem: Problem) -> int:
        """The most tokens of a response that thinks."""
        left = (self.protocol.context_length - len(self.tokens(problem).prompt)) // _ROOM_STEP * _ROOM_STEP
        return max(self.decoding.max_tokens, min(self.thought_tokens, left) if self._is_limit_open else 0)

    def _is_thought(self, problem: Problem, response: Generation | str) -> bool:
        """Whether it thinks, and so may go on."""
        if self._room(problem) == self.decoding.max_tokens:
            return False
        decode = self._renderer.tokenizer.decode
        text = response if isinstance(response, str) else decode(response.tokens)
        tokens = self.tokens(problem)
        if marks := tokens.response_format.marks:
            text = marks.as_stored(marks.opens * tokens.response_format.in_thought + text)
        return has_thought(decode(tokens.prompt[-_MARK_TOKENS:]), text)

    def decoding_of_rest(self, problem: Problem, begun: Generation) -> Decoding | None:
        """For a thought that the default limit or a stop text has interrupted. None for any other response."""
        if begun.tokens[-1] in self.decoding.stop_tokens or not self._is_thought(problem, begun):
            return None
        read = self._read(problem, iter([begun]))
        has_answer = bool((after_thought(read["response"]) or "").strip())
        if not (read["cut_off"] or (self._chat and not has_answer)):
            return None
        rest = self._room(problem) - self.decoding.max_tokens
        return replace(self.decoding, max_tokens=rest, stop_texts=() if self._chat else self.decoding.stop_texts)

    def is_past_limit(self, row: Outcome) -> bool:
        return not self._is_limit_open and (row["response_tokens"] or 0) > self.decoding.max_tokens

    def is_at_open_limit(self, row: Outcome) -> bool:
        return self._is_limit_open and bool(row["cut_off"]) and row["response_tokens"] == self.decoding.max_tokens

    def was_denied_room(self, problem: Problem, row: Outcome) -> bool:
        """A limit that the user sets has the protocol of a default one of the same size, so only the row tells."""
        return self.is_at_open_limit(row) and self._is_thought(problem, row["response"])
