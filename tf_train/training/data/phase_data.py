"""A phase with its rows loaded, and the record that says what the phase is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from tf_train.data.conversations import as_messages, as_turns, identifying
from tf_train.data.sources import absolute_if_file
from tf_train.digest import fingerprint, fingerprint_of_lists
from tf_train.grading.user_function import UserFunction
from tf_train.run_folder.state import PhaseRecord
from tf_train.training.data.example import Example, Examples
from tf_train.training.data.replay import ReplayPrompts
from tf_train.training.plan import TrainingPlan
from tf_train.training.verl_config import expected_longest, token_limit

_BYTES_A_TOKEN = 3


@dataclass(frozen=True)
class PhaseData:
    plan: TrainingPlan
    examples: dict[str, Sequence[Example]]  # for each source
    reward: UserFunction | None
    dropped_rows: list[str] = field(default_factory=list)  # as in `PhaseRecord`
    holdout_tasks: list[str] = field(default_factory=list)
    replay_prompts: ReplayPrompts | None = None  # the user's
    holdout_by: str | None = None

    @property
    def rows(self) -> int:
        return sum(map(len, self.examples.values()))

    @cached_property
    def expected_longest(self) -> int:
        """In tokens, for estimates that come before the rows are tokenised. It errs on the long side."""
        if token_limit(self.plan):
            return expected_longest(self.plan)
        rows = (example.messages for examples in self.examples.values() for example in examples)
        longest = max((len(msgspec.json.encode(messages)) for messages in rows), default=0)
        return max(expected_longest(self.plan), longest // _BYTES_A_TOKEN)

    def record(self) -> PhaseRecord:
        columns = ((0, (each.columns for each in rows)) for rows in self.examples.values())
        return replace(
            self.plan.record(),
            data={absolute_if_file(source): share for source, share in self.plan.data.items()},
            rows=self.rows,
            dropped_rows=self.dropped_rows,
            holdout_tasks=self.holdout_tasks,
            holdout_by=self.holdout_by if self.plan.holdout else None,
            data_fingerprint=fingerprint_of_data(self.plan.data, self.examples),
            reward_fingerprint=self.reward.fingerprint if self.reward else None,
            reward_columns_fingerprint=fingerprint_of_lists(columns) if self.reward else None,
            replay_prompts=self.plan.replay_prompts and absolute_if_file(self.plan.replay_prompts),
            replay_fingerprint=self.replay_prompts.fingerprint if self.replay_prompts else None,
            original=self.plan.original and absolute_if_file(self.plan.original),
        )


def without_rows(examples: Mapping[str, Examples], dropped_rows: Sequence[str]) -> dict[str, Examples]:
    kept = dict(examples)
    for (source, rows), listed in zip(examples.items(), dropped_rows, strict=False):
        dropped = set(map(int, listed.split()))
        kept[source] = rows.select(number for number in range(len(rows)) if number not in dropped)
    return kept


def fingerprint_of_data(shares: Mapping[str, float], examples: Mapping[str, Sequence[Example]]) -> str:
    return fingerprint_of_lists((shares[source], map(_fingerprint, rows)) for source, rows in examples.items())


def _fingerprint(example: Example) -> str:
    # Multiple choice has its conversation as plain text in `messages`, which shows neither tools nor their calls.
    unshown = [turn for turn in as_turns(identifying(as_messages(example.turns))) if len(turn) > 2]
    return fingerprint(identifying(example.messages), example.reference, *unshown)
