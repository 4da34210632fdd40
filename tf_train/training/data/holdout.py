"""`train.holdout`: rows that are kept out of training, and written as a task."""

import heapq
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tf_train import atomic
from tf_train.config.schema import HOLDOUT
from tf_train.data.conversations import NULL_CONTENT, TOOLS, UNLEARNED, as_messages, questions_in
from tf_train.data.table import Row, data_name
from tf_train.digest import derive_seed
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.training.data.example import Example, Examples

_AUTO_SHARE, _AUTO_MOST = 0.1, 500
_REPLY = re.compile(
    r"\n[#* ]*(?:assistant|ai|bot|gpt|agent|model) ?:.*?(?=\n[#* ]*(?:user|human|customer) ?:|\Z)",
    re.IGNORECASE | re.DOTALL,
)

Records = list[dict[str, Any]]


class Holdout:
    """A study's held-out rows. No phase trains on a row that shares a conversation with one, from whichever source.

    Two rows share one if the questions that end the one open the other. The prompts decide, so every seed, and every
    order of a file, holds out the same rows.
    """

    def __init__(self) -> None:
        self.tasks: dict[str, Records] = {}
        self.task_of: dict[str, str | None] = {}  # by source
        self.by = "conversation"
        self._held, self._seen = _Conversations(), _Conversations()

    def continue_from(self, phases: Sequence[PhaseRecord]) -> None:
        """A study keeps the split that it began with."""
        if not self.task_of:
            self.by = next((phase.holdout_by for phase in phases if phase.holdout_by), self.by)

    def add(self, source: str, examples: Examples, amount: float | str, warn: Callable[[str], None]) -> None:
        """In the order of training. Prompts of an earlier source stay as they are, so that a study can gain a phase."""
        first_row: dict[tuple[float, ...], int] = {}
        seen = _Conversations()
        for number, row in enumerate(map(self._keys, examples)):
            if not self._seen.shares(row):
                # In this order a conversation's rows are adjacent, the longest first, so that few others are lost.
                first_row.setdefault((*row.starts, math.inf), number)
            seen.add(row)
        self._seen.add(seen)
        count = _count(amount, len(first_row))
        if count >= len(first_row) and not self.tasks:
            raise UserError(
                f"train.holdout={amount} leaves nothing to train on: {source} has {len(first_row):,} different prompts."
            )
        if count >= len(first_row):
            warn(f"no row of {source} is held out, since it has only {len(first_row):,} prompts of its own.")
            self.task_of[source] = None
            return
        chosen = [examples[first_row[key]] for key in heapq.nsmallest(count, first_row)]
        for example in chosen:
            self._held.add(self._keys(example))
        name = self.task_of[source] = next_task_name(source, self.tasks)
        self.tasks[name] = list(map(as_record, chosen))

    def kept(self, examples: Examples) -> Examples:
        return examples.select(n for n, keys in enumerate(map(self._keys, examples)) if not self._held.shares(keys))

    def _keys(self, example: Example) -> "_Keys":
        questions = _questions(example) if self.by == "conversation" else [example.statement]
        starts = [_key(questions[:end]) for end in range(1, len(questions) + 1)]
        return _Keys(starts, [starts[-1], *(_key(questions[start:]) for start in range(1, len(questions)))])

    def rows(self) -> dict[str, list[Row]]:
        """As they will be read back from the run's folder."""
        return {
            name: [Row.of(f"{name}, row {number}", record) for number, record in enumerate(records, 1)]
            for name, records in self.tasks.items()
        }

    def write(self, run: RunFolder, only_new: bool = False) -> None:
        """A finished run takes `only_new` ones, from the data of a variant that was added later."""
        for name, records in self.tasks.items():
            if not ((path := run.holdout / f"{name}.jsonl").exists() and only_new):
                atomic.write_json_lines(path, records)
        for path in run.holdout.glob(f"{HOLDOUT}*.jsonl"):
            if path.stem not in self.tasks and not only_new:  # of a phase that changed before it had saved a step
                path.unlink()


def next_task_name(source: str, earlier: Collection[str]) -> str:
    """For a source's held-out rows, given the names of those of the sources before it."""
    name = re.sub(r"\W", "_", f"{HOLDOUT}_{data_name(Path(source)).lower()}") if earlier else HOLDOUT
    return f"{name}_{len(earlier)}" if name in earlier else name


class _Keys(NamedTuple):
    starts: Collection[int]  # of a row's first question, of its first two, and so on
    ends: Collection[int]


@dataclass
class _Conversations:
    starts: set[int] = field(default_factory=set)
    ends: set[int] = field(default_factory=set)

    def add(self, keys: "_Keys | _Conversations") -> None:
        self.starts.update(keys.starts)
        self.ends.update(keys.ends)

    def shares(self, keys: _Keys) -> bool:
        return not (self.starts.isdisjoint(keys.ends) and self.ends.isdisjoint(keys.starts))


def _questions(example: Example) -> list[str]:
    """The user's turns, also where a prompt is a transcript in one text."""
    turns = questions_in(as_messages(example.turns) or example.messages)
    texts = turns if len(turns) > 1 else _REPLY.split(example.statement)
    return [text for text in texts if text.strip()] or [""]


def _key(questions: Sequence[str]) -> int:
    return derive_seed(HOLDOUT, " ".join(" ".join(questions).split()))


def _count(holdout: float | str, prompts: int) -> int:
    if isinstance(holdout, str):
        return max(1, min(_AUTO_MOST, round(_AUTO_SHARE * prompts)))
    return max(1, round(holdout * prompts)) if holdout < 1 else int(holdout)


def as_record(example: Example) -> dict[str, Any]:
    """In the form of a user's file."""
    if example.multiple_choice:
        asked = _conversation(as_messages(example.turns)) if example.turns else {"question": example.bare_question}
        return asked | {"choices": list(example.options), "answer": example.answer}
    record = _conversation(as_messages(example.turns) or example.messages) | json.loads(example.columns or "{}")
    return record | ({"answer": answer} if (answer := example.answer or example.reference) else {})


def _conversation(messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    plain = [
        {name: value for name, value in each.items() if name not in (TOOLS, NULL_CONTENT, UNLEARNED)}
        | ({"content": None} if NULL_CONTENT in each else {})
        for each in messages
    ]
    return {"messages": plain} | next(({"tools": each[TOOLS]} for each in messages if TOOLS in each), {})
