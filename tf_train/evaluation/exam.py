"""A task under a protocol: from problems to an engine's requests, and from its replies to graded outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tf_train.digest import derive_seed
from tf_train.engines.interface import Continuation, Generation, Prompt
from tf_train.errors import UserError
from tf_train.grading.choices import label, pick
from tf_train.grading.extraction import bare_reference
from tf_train.grading.grader import GRADER_VERSION, grade
from tf_train.results.store import Outcome
from tf_train.tasks.problem import Problem, Task
from tf_train.tasks.protocol import Protocol
from tf_train.tasks.renderer import Renderer
from tf_train.trajectory.checkpoint import Checkpoint

Slot = tuple[Problem, int]  # a problem, and a sample's number


@dataclass(frozen=True)
class _Tokens:
    prompt: list[int]
    options: list[Continuation]
    truncated: bool


class Exam:
    def __init__(self, task: Task, protocol: Protocol, samples: int, renderer: Renderer) -> None:
        self.task, self.protocol, self._renderer = task, protocol, renderer
        self.samples = 1 if task.multiple_choice else samples
        self.problems = {problem.id: problem for problem in task.problems}
        self.grader = ("acc_norm" if task.per_character else "acc") if task.multiple_choice else GRADER_VERSION
        self.references = {problem.id: bare_reference(problem.reference) for problem in task.problems}
        self._tokens: dict[str, _Tokens] = {}

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Slot]) -> list[Any]:
        if self.task.multiple_choice:
            return [option for problem, _ in slots for option in self._tokenise(problem).options]
        return [Prompt(self._tokenise(problem).prompt, self._seed(checkpoint, problem, n)) for problem, n in slots]

    def longest(self) -> int:
        """The most tokens that a request and its reply can have."""
        if decoding := self.protocol.decoding:
            return max(len(self._tokenise(each).prompt) for each in self.task.problems) + decoding.max_tokens
        return max(len(option.read) for each in self.task.problems for option in self._tokenise(each).options) + 1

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
                generation: Generation = next(remaining)
                outcome |= {
                    "response": generation.text,
                    "response_tokens": len(generation.tokens),
                    "mean_log_prob": fmean(generation.log_probs),
                    "cut_off": generation.cut_off,
                    "seed": None if self.protocol.seed is None else self._seed(checkpoint, problem, sample),
                }
            outcomes.append(outcome)
        return outcomes

    def graded(self, outcome: Outcome, problem: Problem) -> Outcome:
        """A new or stored response, as the answer to `problem`."""
        reference = self.references[problem.id]
        outcome = outcome | {"task": self.task.name, "problem_id": problem.id, "reference": reference}
        if problem.choices:
            index = pick(outcome["choice_log_probs"], outcome["choices"], self.task.per_character)
            outcome |= {"response": outcome["choices"][index], "answer": label(index)}
            correct, failure = label(index) == reference, "wrong"
        else:
            verdict = grade(outcome["response"], problem.reference)
            outcome["answer"], correct = verdict.answer, verdict.correct
            causes = {
                "timed_out": verdict.timed_out,
                "cut_off": outcome["cut_off"],
                "no_answer": not verdict.answer,
            }
            failure = next((cause for cause, applies in causes.items() if applies), "wrong")
        failure_if_any = None if correct else failure
        return outcome | {
            "correct": correct,
            "rule_correct": correct,
            "failure": failure_if_any,
            "grader": self.grader,
        }

    def _seed(self, checkpoint: Checkpoint, problem: Problem, sample: int) -> int:
        return derive_seed(checkpoint.weights, checkpoint.step, self.protocol.fingerprint, problem.content, sample)

    def _tokenise(self, problem: Problem) -> _Tokens:
        """Once a sweep. As in lm-eval, a prompt that does not fit loses its start."""
        if problem.id in self._tokens:
            return self._tokens[problem.id]
        chat, context = self.protocol.chat_template is not None, self.protocol.context_length
        prompt, options, truncated = [], [], False
        if decoding := self.protocol.decoding:
            whole = self._renderer.prompt(problem.question, chat)
            prompt = whole[-(context - decoding.max_tokens) :]
            truncated = len(prompt) < len(whole)
        for choice in problem.choices:
            head, tail = self._renderer.continuation(choice.context, choice.continuation, chat)
            room = context + 1 - len(tail)  # the last token is predicted, but never read
            if room < 1 or not head or not tail:
                raise UserError(
                    f"task {self.task.name}, problem {problem.id}: a choice of {len(tail)} tokens after {len(head)} "
                    f"cannot be scored by a model that reads {context}."
                )
            options.append(Continuation(head[-room:], tail))
            truncated |= len(head) > room
        return self._tokens.setdefault(problem.id, _Tokens(prompt, options, truncated))
