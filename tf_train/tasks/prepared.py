"""A task under a protocol: from problems to an engine's requests, and from its replies to outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.config.per_task import settings_for
from tf_train.config.schema import Eval
from tf_train.digest import derive_seed
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Continuation, Generation, Prompt
from tf_train.prompting.responses import ResponseFormat
from tf_train.results.store import Outcome
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Choice, Problem, Task
from tf_train.tasks.protocol import Protocol, is_scored

Slot = tuple[Problem, int]  # a problem, and a sample's number


@dataclass(frozen=True)
class _Tokens:
    prompt: list[int]
    options: list[Continuation]
    truncated: bool
    response_format: ResponseFormat = field(default_factory=ResponseFormat)


class PreparedTask:
    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        own = settings_for(settings, task.name, task.group)
        self.task, self.name, self.grader = task, task.name, OutcomeGrader(task)
        self._renderer = renderer.styled(own.system_prompt, own.template_args, thinking=not is_scored(task))
        self.protocol = Protocol.of(task, own, seed, self._renderer, engine, dtype)
        self.decoding = self.protocol.decoding
        self.samples = 1 if is_scored(task) else own.samples
        self.problems = {problem.id: problem for problem in task.problems[: own.limit]}
        self.labels = {name: self.grader.labels(problem) for name, problem in self.problems.items()}
        self._tokens: dict[str, _Tokens] = {}

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Slot]) -> list[Any]:
        if self.task.multiple_choice:
            return [option for problem, _ in slots for option in self._tokenise(problem).options]
        return [Prompt(self._tokenise(problem).prompt, self._seed(checkpoint, problem, n)) for problem, n in slots]

    def longest(self) -> int:
        """The most tokens that a request and its reply can have."""
        tokens = list(map(self._tokenise, self.problems.values()))
        if self.decoding:
            return max(len(each.prompt) for each in tokens) + self.decoding.max_tokens
        return max(len(option.read) for each in tokens for option in each.options) + 1

    def responses(self, checkpoint: Checkpoint, slots: Sequence[Slot], replies: Sequence[Any]) -> list[Outcome]:
        """Outcomes that are not graded yet, from the engine's replies to `requests`."""
        outcomes, remaining = [], iter(replies)
        for problem, sample in slots:
            outcome = {
                "step": checkpoint.step,
                "phase": checkpoint.phase,
                "kind": checkpoint.kind,
                "weights": checkpoint.weights,
                "protocol": self.protocol.fingerprint,
                "problem_content": problem.content,
                "sample": sample,
                "question": problem.question,
                "prompt_truncated": self._tokenise(problem).truncated,
            }
            if problem.choices:
                outcome["choices"] = [choice.text for choice in problem.choices]
                outcome["choice_log_probs"] = [next(remaining) for _ in problem.choices]
            else:
                outcome |= self._generated(next(remaining), self._tokenise(problem))
                outcome["seed"] = None if self.protocol.seed is None else self._seed(checkpoint, problem, sample)
            outcomes.append(outcome)
        return outcomes

    def _generated(self, generation: Generation, tokens: _Tokens) -> Outcome:
        if tokens.options:  # as many tokens as the completion has
            written = generation.tokens[: len(tokens.options[0].tokens)]
            return {"response": self._renderer.tokenizer.decode(written), "response_tokens": len(written)}
        text, stopped = tokens.response_format.complete(generation.text)
        return {
            "response": text,
            "response_tokens": len(generation.tokens),
            "mean_log_prob": fmean(generation.log_probs),
            "cut_off": generation.cut_off and not stopped,
        }

    def _seed(self, checkpoint: Checkpoint, problem: Problem, sample: int) -> int:
        return derive_seed(checkpoint.weights, checkpoint.step, self.protocol.fingerprint, problem.content, sample)

    def _tokenise(self, problem: Problem) -> _Tokens:
        """Once a sweep. As in lm-eval, a prompt that does not fit loses its start."""
        if problem.id in self._tokens:
            return self._tokens[problem.id]
        chat, context = self.protocol.chat_template is not None, self.protocol.context_length
        pairs = [
            self._split(problem, each) for each in ([problem.completion] if problem.completion else problem.choices)
        ]
        # The last token is predicted, but never read.
        options = [Continuation(head[-(context + 1 - len(tail)) :], tail) for head, tail in pairs]
        tokens = _Tokens([], options, any(len(head) + len(tail) > context + 1 for head, tail in pairs))
        if self.decoding:
            if pairs:
                whole, response_format = pairs[0][0], ResponseFormat()
            else:
                stops = (*self.decoding.stop_texts, *self.protocol.stops_after_thought)
                asked = self._renderer.generation_prompt(problem.question, chat, problem.turns, stops)
                whole, response_format = asked.tokens, asked.response_format
            prompt = whole[-(context - self.decoding.max_tokens) :]
            tokens = _Tokens(prompt, options, len(prompt) < len(whole), response_format)
        return self._tokens.setdefault(problem.id, tokens)

    def _split(self, problem: Problem, choice: Choice) -> tuple[list[int], list[int]]:
        chat, most = self.protocol.chat_template is not None, self.protocol.context_length
        head, tail = self._renderer.continuation(
            choice.context, choice.continuation, chat, choice.turns, choice.gaps[chat]
        )
        if not head or not 0 < len(tail) <= (self.decoding.max_tokens if self.decoding else most):
            raise UserError(
                f"task {self.name}, problem {problem.id}: a choice of {len(tail)} tokens after {len(head)} "
                f"cannot be scored by a model that reads {most}."
            )
        return head, tail
