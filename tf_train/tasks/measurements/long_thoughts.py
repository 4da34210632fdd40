"""A response that is interrupted in a thought goes on from its last token, in a second request.

Drawing it anew would favour short responses, since only long ones would get a second draw.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.digest import derive_seed
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.measurements.prepared_task import PreparedTask, Slot
from tf_train.tasks.problem import Problem

Begun = tuple[Problem, int, Generation]  # a slot, with its response so far


@dataclass(unsafe_hash=True)
class LongThoughts:
    task: GeneratedAnswer
    decoding: Decoding | None
    name: str
    most_slots: int

    def requests(self, checkpoint: Checkpoint, slots: Sequence[Begun]) -> list[Prompt]:
        task = self.task
        return [
            Prompt(task.tokens(problem).prompt + begun.tokens, derive_seed(task.seed(checkpoint, problem, n), "rest"))
            for problem, n, begun in slots
        ]

    def longest(self) -> int:
        return self.task.longest_with_thoughts()


class SortedReplies(NamedTuple):
    task: PreparedTask
    slots: Sequence[Slot]  # those that are complete
    replies: list[Any]
    unfinished: dict[LongThoughts, list[Begun]]


def sort_replies(asked: PreparedTask | LongThoughts, slots: Sequence[Any], replies: list[Any]) -> SortedReplies:
    if isinstance(asked, LongThoughts):
        whole = [_joined(begun, rest) for (*_, begun), rest in zip(slots, replies, strict=True)]
        return SortedReplies(asked.task, [slot[:2] for slot in slots], whole, {})
    if not isinstance(asked, GeneratedAnswer):
        return SortedReplies(asked, slots, replies, {})
    complete, unfinished = [], defaultdict(list)
    for (problem, sample), reply in zip(slots, replies, strict=True):
        if decoding := asked.decoding_of_rest(problem, reply):
            unfinished[LongThoughts(asked, decoding, asked.name, asked.most_slots)].append((problem, sample, reply))
        else:
            complete.append(((problem, sample), reply))
    return SortedReplies(asked, [slot for slot, _ in complete], [reply for _, reply in complete], unfinished)


def _joined(begun: Generation, rest: Generation) -> Generation:
    """Its task decodes it anew, since a character may lie across the two parts."""
    return Generation("", begun.tokens + rest.tokens, begun.log_probs + rest.log_probs, rest.cut_off)
