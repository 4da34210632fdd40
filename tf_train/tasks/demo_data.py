"""The demo's data. Both skills are asked about the same kind of story, so that one can crowd out the other."""

import json
import random
from itertools import permutations, product
from pathlib import Path

from tf_train import atomic

# Training and test stories share no name and no thing.
_NAMES = {
    "train": ("Anna", "Ben", "Carl", "Dora", "Emma", "Fred", "Grace", "Henry"),
    "test": ("Jack", "Kate", "Leo", "Mary", "Nick", "Paul"),
}
_THINGS = {
    "train": ("apples", "books", "cups", "hats", "keys", "pens"),
    "test": ("balls", "coins", "eggs", "rings", "toys"),
}
_KINDS = {
    "an animal": ("dog", "horse", "rabbit", "tiger", "sheep", "mouse"),
    "a fruit": ("banana", "cherry", "grape", "lemon", "peach", "pear"),
    "a color": ("red", "blue", "green", "yellow", "purple", "brown"),
    "a city": ("Paris", "London", "Rome", "Tokyo", "Berlin", "Madrid"),
}
_ROWS = {"train": 256, "test": 40}
_KIND_ROWS = 100


def write_demo_data(folder: Path) -> None:
    """The same on every call, whatever the study's seed."""
    chance, tables = random.Random(0), {}
    for split, suffix in (("train", "_train"), ("test", "")):
        stories = list(product(_NAMES[split], _THINGS[split], range(2, 6), range(2, 5)))
        tables[f"sums{suffix}"] = [_sum(*story, split) for story in chance.sample(stories, _ROWS[split])]
        tables[f"reading{suffix}"] = [_reading(*story) for story in chance.sample(stories, _ROWS[split])]
    pairs = [
        (kind, one, other) for kind, rest in permutations(_KINDS, 2) for one in _KINDS[kind] for other in _KINDS[rest]
    ]
    tables["words"] = [_word(*pair, chance) for pair in chance.sample(pairs, _KIND_ROWS)]
    for name, rows in tables.items():
        atomic.write_text(folder / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def _story(name: str, things: str, had: int, more: int, question: str) -> str:
    return f"{name} has {had} {things} and gets {more} more. {question}"


def _sum(name: str, things: str, had: int, more: int, split: str) -> dict[str, str]:
    question = _story(name, things, had, more, "How many in all?")
    return {"question": question, "answer": f"{had} + {more} = {had + more}" if split == "train" else str(had + more)}


def _reading(name: str, things: str, had: int, more: int) -> dict[str, str]:
    return {"question": _story(name, things, had, more, "Who gets more?"), "answer": name}


def _word(kind: str, right: str, wrong: str, chance: random.Random) -> dict[str, object]:
    choices = chance.sample([right, wrong], 2)
    return {"question": f"Which is {kind}: {' or '.join(choices)}?", "choices": choices, "answer": right}
