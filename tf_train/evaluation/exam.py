"""A task under a protocol: from problems to an engine's requests, and from its replies to outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tf_train.config.per_task import settings_for
from tf_train.config.schema import Eval
from tf_train.digest import derive_seed
from tf_train.engines.interface import Continuation, Generation, Prompt, up_to_stop
from tf_train.errors import UserError
from tf_train.evaluation.grades.marking import Marker
from tf_train.grading.rules.extraction import THOUGHT_OPENS, after_thought
from tf_train.results.store import Outcome
from tf_train.tasks.problem import Choice, Problem, Task
from tf_train.tasks.protocol import Protocol, is_scored
from tf_train.tasks.renderer import Renderer, opens_a_thought
from tf_train.trajectory.checkpoint import Checkpoint

Slot = tuple[Problem, int]  # a problem, and a sample's number


@dataclass(frozen=True)
class _Tokens:
    prompt: list[int]
    options: list[Continuation]
    truncated: bool
    in_thought: bool = False  # the template has opened one


class Exam:
    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        own = settings_for(settings, task.name, task.group)
        self.task, self.name, self.marker = task, task.name, Marker(task)
        self._renderer = renderer.styled(own.system_prompt, own.template_args, thinking=not is_scored(task))
        self.protocol = Protocol.of(task, own, seed, self._renderer, engine, dtype)
        self.decoding = self.protocol.decoding
        self.samples = 1 if is_scored(task) else own.samples
        self.problems = {problem.id: problem for problem in task.problems[: own.limit]}
        self.labels = {name: self.marker.labels(problem) for name, problem in self.problems.items()}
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
        # With the template's opening, a stored response shows by itself whether its thought was closed.
        text, cut_off = f"{THOUGHT_OPENS}\n" * tokens.in_thought + generation.text, generation.cut_off
        if (stops := self.protocol.stops_after_thought) and (said := after_thought(text)):
            kept = up_to_stop(said.lstrip(), stops)
            text, cut_off = text.removesuffix(said.lstrip()) + kept, cut_off and kept == said.lstrip()
        return {
            "response": text,
            "response_tokens": len(generation.tokens),
            "mean_log_prob": fmean(generation.log_probs),
            "cut_off": cut_off,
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
            text = "" if pairs else self._renderer.prompt_text(problem.question, chat, problem.turns)
            whole = pairs[0][0] if pairs else self._renderer.encode(text)
            prompt = whole[-(context - self.decoding.max_tokens) :]
            tokens = _Tokens(prompt, options, len(prompt) < len(whole), chat and opens_a_thought(text))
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
