"""Which training step a result is of, where its tool records only the model's name. Folders and names must say."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tf_train.checkpoints.locations import step_in
from tf_train.config.arguments import shell_word
from tf_train.errors import UserError
from tf_train.importers.imported_results import is_named, number_models

_NUMBERED = re.compile(r"(.+)[-_](\d{1,9})")
_NOT_A_STEP = re.compile(
    r"(?:seed|run|trial|fold|rep|repeat|shard|part|rank|shots?|\d{4}(?:[-_]\d\d)*)$", re.IGNORECASE
)


@dataclass(frozen=True)
class ScoredModel:
    """Where a result lies, and which model it is of."""

    source: Path
    given_step: int | None
    folder: Path  # that the tool was told to write to
    stem: str  # of its file
    model: str

    @property
    def names(self) -> list[str]:
        """Those that may hold a step, from the outside in. The last that does, counts."""
        top = self.source.resolve().parent
        folder = self.folder.resolve()
        inside = folder.relative_to(top).parts if top in folder.parents else [folder.name]
        is_a_part = self.stem.isdecimal() and step_and_run(inside) is not None  # as in step_500/0.json
        return [*inside, "" if is_a_part else self.stem]


def find_steps(tasks: Mapping[ScoredModel, set[str]], base: str | None, notes: list[str]) -> dict[ScoredModel, int]:
    """`tasks` are those scored at each origin, oldest first."""
    series = _numbered_series(list(tasks))
    steps: dict[ScoredModel, int | None] = {}
    runs: dict[str, set[str]] = defaultdict(set)
    for origin, own in tasks.items():
        if origin.given_step is not None or is_named(origin.model, base):
            steps[origin] = origin.given_step or 0
            continue
        found = step_and_run(origin.names) or step_and_run(origin.model.split("/")) or series.get(origin)
        steps[origin] = found[0] if found else None
        if found and found[0]:
            runs[found[1]] |= own
        if found and found is series.get(origin) and not any("taken for steps" in note for note in notes):
            notes.append(f"the numbers that end the names of the folders {found[1]} are taken for steps.")
    check_one_run(runs)
    labels = {origin: origin.model if step is None else f"step {step}" for origin, step in steps.items()}
    numbers = number_models({labels[origin]: step for origin, step in steps.items()}, notes)
    if len(numbers) == 1 and None in steps.values():
        notes.append(f"{min(numbers)} names no step, and is taken for step 0. To give another: 'source={{100:PATH}}'.")
    return {origin: numbers[label] for origin, label in labels.items()}


def step_and_run(names: Sequence[str]) -> tuple[int, str] | None:
    """The step in the last of `names` that has one, and the path up to there with * for that step."""
    for place in reversed(range(len(names))):
        if (step := step_in(names[place])) is not None:
            pattern = re.sub(rf"(.*)(?<!\d)0*{step}(?!\d)", r"\1*", names[place], count=1)
            return step, "/".join([*names[:place], pattern])
    return None


def _numbered_series(origins: Sequence[ScoredModel]) -> dict[ScoredModel, tuple[int, str]]:
    """Folders such as grpo_50 and grpo_100. One alone is no series, and a model's own name holds no step."""
    found = {}
    for origin in origins:
        for place, name in enumerate(origin.names[:-1]):
            match = _NUMBERED.fullmatch(name)
            if match and not _NOT_A_STEP.search(match[1]) and name not in origin.model.split("/"):
                found[origin] = int(match[2]), "/".join([*origin.names[:place], name.removesuffix(match[2]) + "*"])
    steps = defaultdict(set)
    for step, run in found.values():
        steps[run].add(step)
    return found if any(len(own) > 1 for own in steps.values()) else {}


def check_one_run(runs: Mapping[str, set[str]]) -> None:
    """A folder for each task is still one run."""
    rivals = [run for run, own in runs.items() if any(own & runs[other] for other in runs if other != run)]
    if rivals:
        pattern = shell_word(f"source=.../{min(rivals)}")
        raise UserError(
            f"these results are of {len(rivals)} training runs, {' and '.join(sorted(rivals))}, and a run is one "
            f"lineage. Import each into its own out=, with a pattern such as {pattern}, and set them "
            "side by side with compare=. If they are one run, give the steps: 'source={0:a,100:b}'."
        )
