"""`train.holdout`: rows that are kept out of training, and written as a task."""

import heapq
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tf_train import atomic
from tf_train.data.conversations import NULL_CONTENT, TOOLS, as_messages, questions_in
from tf_train.digest import derive_seed
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.training.data.example import Example, Examples

_AUTO_SHARE, _AUTO_MOST = 0.1, 500

Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Split:
    kept: Examples
    held_out: Examples
    repeats: int = 0  # further rows that ask what a held-out one asks. They are in neither


def split_off(examples: Examples, holdout: float | str | None, source: str) -> Split:
    """The prompts decide, so every seed, and every order of the file, holds out the same rows."""
    if not holdout:
        return Split(examples, examples[:0])
    keys = [derive_seed("holdout", questions_in(example.messages)) for example in examples]
    first_row = {key: number for number, key in reversed(list(enumerate(keys)))}
    count = _count(holdout, len(first_row))
    if count >= len(first_row):
        raise UserError(
            f"train.holdout={holdout} leaves nothing to train on: {source} has {len(first_row):,} different prompts."
        )
    chosen = {key: first_row[key] for key in heapq.nsmallest(count, first_row)}
    kept = examples.select(number for number, key in enumerate(keys) if key not in chosen)
    return Split(kept, examples.select(chosen.values()), len(examples) - len(kept) - count)


def _count(holdout: float | str, prompts: int) -> int:
    if isinstance(holdout, str):
        return max(1, min(_AUTO_MOST, round(_AUTO_SHARE * prompts)))
    return max(1, round(holdout * prompts)) if holdout < 1 else int(holdout)


def as_records(examples: Sequence[Example]) -> Records:
    """In the form of a user's file."""
    return list(map(_record, examples))


def _record(example: Example) -> dict[str, Any]:
    if example.multiple_choice:
        asked = _conversation(as_messages(example.turns)) if example.turns else {"question": example.bare_question}
        return asked | {"choices": list(example.options), "answer": example.answer}
    record = _conversation(as_messages(example.turns) or example.messages)
    return record | ({"answer": answer} if (answer := example.answer or example.reference) else {})


def _conversation(messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    plain = [
        {name: value for name, value in each.items() if name not in (TOOLS, NULL_CONTENT)}
        | ({"content": None} if NULL_CONTENT in each else {})
        for each in messages
    ]
    return {"messages": plain} | next(({"tools": each[TOOLS]} for each in messages if TOOLS in each), {})


def write_holdout(tasks: Mapping[str, Records], run: RunFolder) -> None:
    for name, records in tasks.items():
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        atomic.write_text(run.holdout / f"{name}.jsonl", lines)
    for path in run.holdout.glob("holdout*.jsonl"):
        if path.stem not in tasks:  # of a phase that was changed before it had saved a step
            path.unlink()
