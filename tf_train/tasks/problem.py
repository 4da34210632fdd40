"""`Task` and `Problem`: what a checkpoint is asked."""

from dataclasses import dataclass
from functools import cached_property

from tf_train.digest import fingerprint


@dataclass(frozen=True)
class Choice:
    """One option, scored by the likelihood of `continuation` after `context`.

    Usually the context is the question and the continuation is the option's text. In Winogrande the
    option is part of the context, and the continuation is the rest of the sentence.
    """

    text: str
    context: str
    continuation: str


@dataclass(frozen=True)
class Problem:
    id: str
    question: str
    reference: str  # for multiple choice, the right option's label
    choices: tuple[Choice, ...] = ()
    statement: str = ""  # the question without the prompt around it, where it has one

    @cached_property
    def content(self) -> str:
        """A fingerprint of all that the model sees. Neither the id nor the reference can change a response."""
        return fingerprint(self.question, [(c.text, c.context, c.continuation) for c in self.choices])


@dataclass(frozen=True)
class Task:
    name: str
    problems: tuple[Problem, ...]
    stop: tuple[str, ...] = ()
    per_character: bool = False  # options are compared by likelihood a character, lm-eval's acc_norm

    @property
    def multiple_choice(self) -> bool:
        return bool(self.problems[0].choices)
