"""A task under a protocol: from problems to an engine's requests, and from its replies to outcomes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.config.per_task import settings_for
from tf_train.config.schema import Eval
from tf_train.digest import derive_seed, fingerprint
from tf_train.prompting.renderer import PromptFormat, Renderer
from tf_train.prompting.requests import Continuation, Prompt
from tf_train.prompting.responses import ResponseFormat
from tf_train.results.schema import OUTCOMES, StoreLayout
from tf_train.results.store import Outcome
from tf_train.tasks.outcome_grader import OutcomeGrader
from tf_train.tasks.problem import Measure, Problem, Task
from tf_train.tasks.protocol import Protocol, scores_given_text

Slot = tuple[Problem, int]  # a problem, and a sample's number


@dataclass(frozen=True)
class ProblemTokens:
    prompt: list[int] = field(default_factory=list)  # to generate from
    continuations: list[Continuation] = field(default_factory=list)  # whose likelihood is asked
    truncated: bool = False  # as in lm-eval, a prompt that does not fit loses its start
    response_format: ResponseFormat = field(default_factory=ResponseFormat)


class PreparedTask(ABC):
    store: StoreLayout = OUTCOMES
    measure = Measure.ACCURACY
    thinks = True  # whether a response may open with a thought
    only_base = False  # whether the base model alone is asked
    most_slots = 64  # in a shard
    not_checked = ""  # a clause on why no checkpoint is asked

    def __init__(self, task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> None:
        self.task, self.name, self.grader = task, task.name, OutcomeGrader(task)
        self._own = own = self._settings(task, settings)
        self._seed, self._engine, self._dtype = seed, engine, dtype
        thinking = self.thinks and not scores_given_text(task)
        self._renderer = renderer.styled(own.system_prompt, own.template_args, thinking=thinking)
        self.protocol = self._protocol()
        self.decoding = self.protocol.decoding
        self.samples = own.samples if self.decoding and not scores_given_text(task) else 1
        self.all_problems = {problem.id: problem for problem in task.problems[: own.limit]}
        self.problems = self.all_problems  # those that are asked for now
        self.stops_early = False  # whether `eval.until_decided` chooses them
        self._chat = self.protocol.chat_template is not None
        self._tokens: dict[str, ProblemTokens] = {}
        self._in_formats: dict[PromptFormat, Self] = {}
        self._step_0: Self | None = None  # in a checkpoint's own format: the task as step 0 is asked it
        self._weight_suffixes: dict[str, str] = {}  # what `weights` adds, by the problem's content

    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return cls.measure in task.measures

    @abstractmethod
    def _tokenise(self, problem: Problem) -> ProblemTokens: ...

    @abstractmethod
    def _read(self, problem: Problem, replies: Iterator[Any]) -> Outcome:
        """Take one sample's replies, and give the columns that they fill."""

    def _settings(self, task: Task, settings: Eval) -> Eval:
        return settings_for(settings, task.name, task.group)

    def _protocol(self) -> Protocol:
        return Protocol.of(self.task, self._own, self._seed, self._renderer, self._engine, self._dtype)

    def as_asked_of(self, checkpoint: Checkpoint) -> Self:
        """In the checkpoint's own template and tokens. The protocol is the same, so that a task has one curve."""
        return self._in_format(checkpoint.own_format) if checkpoint.own_format else self

    def _in_format(self, own: PromptFormat) -> Self:
        if own not in self._in_formats:
            other = copy(self)
            other._take_format(own)
            protocol = other._protocol()
            other._chat, other.decoding = protocol.chat_template is not None, self.decoding and protocol.decoding
            other._step_0, other._tokens, other._weight_suffixes = self, {}, {}
            self._in_formats[own] = other
        self._in_formats[own].protocol = self.protocol  # a sweep sets its engine's version
        return self._in_formats[own]

    def _take_format(self, own: PromptFormat) -> None:
        self._renderer = self._renderer.in_format(own)

    def weights(self, checkpoint: Checkpoint, problem: Problem) -> str:
        """The `weights` column. It has a suffix where the checkpoint's own format changes what it is asked."""
        if not self._step_0:
            return checkpoint.weights
        if (content := self.content(problem)) not in self._weight_suffixes:
            own = self._asked(problem)
            self._weight_suffixes[content] = "" if own == self._step_0._asked(problem) else f"+{fingerprint(repr(own))}"
        return checkpoint.weights + self._weight_suffixes[content]

    def _asked(self, problem: Problem) -> object:
        """All that a format can change. The vocabulary decides how a response is read."""
        return self.tokens(problem), self.decoding and (self.decoding, self._renderer.vocabulary)

    @property
    def has_own_template(self) -> bool:
        """Whether a template other than that of step 0 gives some problem other tokens."""
        if not (self._step_0 and self._chat):
            return False
        ours, theirs = (
            (each._renderer.tokenizer.chat_template, each._chat and each._renderer.prompt_text("Q", chat=True))
            for each in (self, self._step_0)
        )
        return ours != theirs and any(
            self.tokens(each) != self._step_0.tokens(each) for each in self.all_problems.values()
        )

    def content(self, problem: Problem) -> str:
        """A fingerprint of all that the model reads of it."""
        return problem.content

    @cached_property
    def labels(self) -> dict[str, tuple[str, ...]]:
        """For each problem, the values that a current row has in the store's `labels`."""
        problems = self.all_problems.items()
        return {name: self.grader.labels(problem) if self.store.labels else () for name, problem in problems}

    def finish(self, rows: Sequence[Outcome], problems: Sequence[Problem]) -> list[Outcome]:
        """New or stored responses as this task's rows, graded where the store has grades."""
        if self.store.labels:
            return self.grader.grade_all(rows, problems)
        return [row | {"task": self.name, "problem_id": each.id} for row, each in zip(rows, problems, strict=True)]

    def tokens(self, problem: Problem) -> ProblemTokens:
        """Tokenised once a sweep."""
        if problem.id not in self._tokens:
            self._tokens[problem.id] = self._tokenise(problem)
        return self._tokens[problem.id]

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Slot]) -> list[Any]:
        if not self.decoding:
            return [each for problem, _ in slots for each in self.tokens(problem).continuations]
        return [Prompt(self.tokens(problem).prompt, self.seed(checkpoint, problem, n)) for problem, n in slots]

    def longest(self) -> int:
        """The most tokens that a request and its reply can have."""
        tokens = list(map(self.tokens, self.all_problems.values()))
        if self.decoding:
            return max(len(each.prompt) for each in tokens) + self.decoding.max_tokens
        return max(len(continuation.read) for each in tokens for continuation in each.continuations) + 1

    def responses(self, checkpoint: Checkpoint, slots: Sequence[Slot], replies: Sequence[Any]) -> list[Outcome]:
        """Outcomes that are not graded yet, from the engine's replies to `requests`."""
        outcomes, remaining = [], iter(replies)
        for problem, sample in slots:
            outcome = {
                "step": checkpoint.step,
                "phase": checkpoint.phase,
                "kind": checkpoint.kind,
                "weights": self.weights(checkpoint, problem),
                "protocol": self.protocol.fingerprint,
                "problem_content": self.content(problem),
                "sample": sample,
                "question": problem.question,
                "prompt_truncated": self.tokens(problem).truncated,
                "seed": None if self.protocol.seed is None else self.seed(checkpoint, problem, sample),
            }
            outcomes.append(outcome | self._read(problem, remaining))
        return outcomes

    def _fitted(self, prompt: list[int]) -> list[int]:
        """Its end, as far as that leaves room for the response."""
        assert self.decoding
        return prompt[-(self.protocol.context_length - self.decoding.max_tokens) :]

    def seed(self, checkpoint: Checkpoint, problem: Problem, sample: int) -> int:
        """The run's seed enters through the protocol."""
        return derive_seed(checkpoint.weights, checkpoint.step, self.protocol.seed_source, problem.content, sample)
