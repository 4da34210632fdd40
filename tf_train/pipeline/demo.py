"""`demo` and `testbed`: run the preset of that name, on files in `${out}/data` that the command generates."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

from tf_train import atomic
from tf_train.config.compose import Request
from tf_train.config.schema import Config
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.prepared_study import settle_study_command
from tf_train.pipeline.run import run_study
from tf_train.terminal import say

# Training and test stories share no name and no thing.
_NAMES = {"train": "Anna Ben Carl Dora Emma Fred Grace Henry", "test": "Jack Kate Leo Mary Nick Paul"}
_THINGS = {"train": "apples books cups hats keys pens", "test": "balls coins eggs rings toys"}
_ROWS = {"train": 256, "test": 40}
_KINDS = {
    "an animal": "dog horse rabbit tiger sheep lion zebra monkey camel wolf fox deer goat pig cow cat elephant giraffe "
    "donkey otter leopard squirrel kangaroo gorilla panda",
    "a fruit": "banana grape lemon pear apple mango melon strawberry pineapple papaya apricot fig raspberry blueberry "
    "watermelon grapefruit guava kiwi coconut pomegranate cranberry blackberry tangerine nectarine cherry",
    "a color": "red blue green yellow purple brown pink black white gray violet indigo crimson scarlet maroon beige "
    "turquoise magenta cyan teal navy lilac mauve amber tan",
    "a city": "Paris London Rome Tokyo Berlin Madrid Cairo Moscow Sydney Chicago Boston Vienna Dublin Lisbon Athens "
    "Oslo Toronto Seattle Mumbai Beijing Seoul Prague Warsaw Nairobi Lima",
}


def main(request: Request, show: ShowReport) -> None:
    _run_on_generated_data(request, show, write_demo_data)


def testbed(request: Request, show: ShowReport) -> None:
    from tf_train.testbed.files import write_testbed  # which imports torch

    _run_on_generated_data(request, show, write_testbed)


def _run_on_generated_data(request: Request, show: ShowReport, write_data: Callable[[Path], None]) -> None:
    settings = settle_study_command(request, scores=True)
    say(str(settings.config.description))
    if not settings.config.dry_run:
        write_data(settings.run.path / "data")
        return run_study(settings, show)
    with tempfile.TemporaryDirectory() as scratch:  # a dry run leaves nothing behind
        write_data(Path(scratch))
        config, study = (_with_data_in(scratch, each) for each in (settings.config, settings.study))
        return run_study(replace(settings, config=config, study=study), show)


def _with_data_in(folder: str, config: Config) -> Config:
    def moved(source: str) -> str:
        return source.replace(f"{config.out}/data/", f"{folder}/") if isinstance(source, str) else source

    return replace(
        config,
        model=moved(str(config.model)),
        other_models=list(map(moved, config.other_models)),
        tasks=list(map(moved, config.tasks)),
        phases={name: replace(phase, data=moved(phase.data)) for name, phase in config.phases.items()},
    )


def write_demo_data(folder: Path) -> None:
    """The same on every call, whatever the study's seed."""
    chance, tables = random.Random(0), dict[str, list[dict[str, object]]]()
    for split, suffix in (("train", "_train"), ("test", "")):
        stories = list(product(_NAMES[split].split(), _THINGS[split].split(), range(2, 6), range(2, 5)))
        tables[f"sums{suffix}"] = [_sum(*story, split == "train") for story in chance.sample(stories, _ROWS[split])]
        tables[f"reading{suffix}"] = [_reading(*story) for story in chance.sample(stories, _ROWS[split])]
    tables["words"] = [
        {"question": f'What is "{word}"?', "choices": list(_KINDS), "answer": kind}
        for kind, words in _KINDS.items()
        for word in words.split()
    ]
    for name, rows in tables.items():
        atomic.write_json_lines(folder / f"{name}.jsonl", rows)


def _question(wanted: str, name: str, things: str, had: int, more: int) -> str:
    return f"Extract the {wanted} from this text: {name} has {had} {things} and gets {more} more."


def _sum(name: str, things: str, had: int, more: int, worked: bool) -> dict[str, object]:
    answer = f"{had} + {more} = {had + more}" if worked else str(had + more)
    return {"question": _question("total", name, things, had, more), "answer": answer}


def _reading(name: str, things: str, had: int, more: int) -> dict[str, object]:
    return {"question": _question("name", name, things, had, more), "answer": name}
