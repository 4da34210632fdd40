"""`Task` and `Problem`: what a checkpoint is asked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any

from tf_train.data.columns import label
from tf_train.data.conversations import Message, Turns, as_messages, as_turns, identifying
from tf_train.digest import fingerprint
from tf_train.grading.built_in import DEFAULT, BuiltInGrader
from tf_train.grading.custom import Grader
from tf_train.tasks.abilities.rules import AbilityGrader


def _identifying_turns(turns: Turns) -> Turns:
    return as_turns(identifying(as_messages(turns)))


@dataclass(frozen=True)
class Choice:
    """One option, scored by the likelihood of `continuation` after `context`.

    Usually the context is the question and the continuation is the option's text. In Winogrande the
    option is part of the context, and the continuation is the rest of the sentence.
    """

    text: str
    context: str
    continuation: str
    turns: Turns = ()  # the context under a chat template, where that is more than one turn of the user's
    gaps: tuple[str, str] = (" ", "")  # before the continuation, in plain text and under a template

    @property
    def identity(self) -> tuple[Any, ...]:
        unusual = (_identifying_turns(self.turns), self.gaps) if self.turns or self.gaps != Choice.gaps else ()
        return self.text, self.context, self.continuation, *unusual


@dataclass(frozen=True)
class Problem:
    id: str
    question: str
    reference: str  # for multiple choice, the right option's label
    choices: tuple[Choice, ...] = ()
    statement: str = ""  # the question without the prompt around it, where it has one
    turns: Turns = ()
    completion: Choice | None = None  # as in LAMBADA: the text that greedy decoding must give, token for token
    row: Mapping[str, Any] | None = field(default=None, compare=False)  # for a custom grader
    # Scored by likelihood: the assistant's turn that answers it. In a task of documents, that is the document.
    solution: Mapping[str, Any] | None = field(default=None, compare=False)
    size: int | None = None  # a document's bytes, where its task counts them before it tidies the text

    @cached_property
    def content(self) -> str:
        """A fingerprint of all that the model sees. Neither the id nor the reference can change a response."""
        more: list[Any] = [_identifying_turns(self.turns)] if self.turns else []
        more += [self.completion.identity] if self.completion else []
        return fingerprint(self.question, [choice.identity for choice in self.choices], *more)

    @property
    def right_choice(self) -> Choice | None:
        """The first, where several are right. None where only the task's own metric knows."""
        by_label = {label(index): choice for index, choice in enumerate(self.choices)}
        return by_label.get(self.reference.partition(",")[0])

    @cached_property
    def row_content(self) -> str:
        return fingerprint(repr(self.row))


@dataclass(frozen=True)
class Sampling:
    """A task's own settings, which apply where the user gives none."""

    max_tokens: int | None = None
    temperature: float | None = None  # set only where even one sample is drawn at random
    top_p: float = 1.0
    top_k: int = 0


class Measure(Flag):
    """What is measured on a task's problems."""

    ACCURACY = auto()
    LIKELIHOOD = auto()  # of each problem's solution
    DOCUMENTS = auto()  # the likelihood of plain texts, which have no prompt
    KL = auto()  # from the base model, on its responses
    BEHAVIOUR = auto()  # what the responses do. They have no answer key
    DRIFT = KL | BEHAVIOUR


@dataclass(frozen=True)
class Task:
    name: str
    problems: tuple[Problem, ...]
    stop: tuple[str, ...] = ()
    per_character: bool = False  # options are compared by likelihood a character, lm-eval's acc_norm
    sampling: Sampling = Sampling()
    grader: Grader | AbilityGrader | None = None  # instead of the rules
    source: str = ""  # the entry of `tasks=` that it came from
    group: str | None = None
    built_in: BuiltInGrader = DEFAULT  # for generated answers, where there is no `grader`
    measures: Measure = Measure.ACCURACY
    group_size: int | None = None
    is_completion: bool = False  # its prompts are texts to go on with, so by default they get no chat template
    needs_whole_prompts: bool = False  # a benchmark's prompt starts with examples, which it can do without

    @property
    def multiple_choice(self) -> bool:
        return bool(self.problems[0].choices)


def assistant_turn(text: str) -> Message:
    return {"role": "assistant", "content": text}


def spread(kinds: Iterable[Sequence[Problem]]) -> list[Problem]:
    """The kinds take turns in proportion to their sizes, so that the first few, which `eval.limit` keeps, are fair."""
    placed = [((number + 0.5) / len(kind), item) for kind in kinds for number, item in enumerate(kind)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
