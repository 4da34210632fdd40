"""Which training step a result is of, where its tool records only the model's name. Folders and names must say."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tf_train.checkpoints.locations import step_in
from tf_train.config.arguments import shell_word
from tf_train.errors import UserError

_END_OF_TRAINING = re.compile(r"(?<![a-z])(?:final|last|latest|best|merged)(?![a-z])[^/]*/?$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)[-_](\d{1,9})")
_NOT_A_STEP = re.compile(
    r"(?:seed|run|trial|fold|rep|repeat|shard|part|rank|shots?|\d{4}(?:[-_]\d\d)*)$", re.IGNORECASE
)


@dataclass(frozen=True)
class ScoredModel:
    name: str
    step: int | None = None  # as the user gave it, or as a name says
    run: str | None = None  # the path that has the step, with * for it
    folder: Path | None = None  # that the tool was told to write to
    in_series: tuple[int, str] | None = None  # the step and run, should a folder such as grpo_50 be one of several

    @classmethod
    def found_in(cls, source: Path, folder: Path, stem: str, name: str, step: int | None) -> "ScoredModel":
        """Without a `step`, the innermost counts that the path from `source` to its file has, or else its name's."""
        top, resolved = source.resolve().parent, folder.resolve()
        folders = resolved.relative_to(top).parts if top in resolved.parents else [resolved.name]
        is_a_part = stem.isdecimal() and step_and_run(folders) is not None  # as in step_500/0.json
        found = step_and_run([*folders, "" if is_a_part else stem]) or step_and_run(name.split("/"))
        step, run = found if found and step is None else (step, None)
        return cls(name, step, run, folder, _numbered_folder(folders, name))


def given_step(step: int | None, model: str, base: str | None) -> int | None:
    """0 if it has none and `model=` names it: whole or by its last parts, as a path or as lm-eval's folder for it."""
    own, named = ("/" + str(each).replace("__", "/").strip("/") for each in (model, base))
    return 0 if step is None and base and own.endswith(named) else step


def step_and_run(names: Sequence[str]) -> tuple[int, str] | None:
    """The step in the last of `names` that has one, and the path up to there with * for that step."""
    for place in reversed(range(len(names))):
        if (step := step_in(names[place])) is not None:
            pattern = re.sub(rf"(.*)(?<!\d)0*{step}(?!\d)", r"\1*", names[place], count=1)
            return step, "/".join([*names[:place], pattern])
    return None


def _numbered_folder(folders: Sequence[str], model: str) -> tuple[int, str] | None:
    """As `step_and_run`, for a name that only ends in a number. A model's own name holds no step."""
    for place, name in reversed(list(enumerate(folders))):
        match = _NUMBERED.fullmatch(name)
        if match and not _NOT_A_STEP.search(match[1]) and name not in model.split("/"):
            return int(match[2]), "/".join([*folders[:place], name.removesuffix(match[2]) + "*"])
    return None


def find_steps(tasks: Mapping[ScoredModel, set[str]], notes: list[str]) -> dict[ScoredModel, int]:
    """`tasks` are those scored with each model, oldest first."""
    numbered = {model.in_series for model in tasks if model.in_series}
    is_series = len(numbered) > len({run for _, run in numbered})
    guessed = {model: model.in_series for model in tasks if is_series and model.in_series and model.step is None}
    for _, pattern in list(guessed.values())[:1]:
        notes.append(f"the numbers that end the names of the folders {pattern} are taken for steps.")
    steps, runs = {}, defaultdict[str, set[str]](set)
    for model, own in tasks.items():
        steps[model], run = guessed.get(model, (model.step, model.run))
        if run and steps[model]:
            runs[run] |= own
    labels = {model: model.name if step is None else f"step {step}" for model, step in steps.items()}
    numbers = number_models({labels[model]: step for model, step in steps.items()}, notes)
    _check_one_run(runs)
    if len(numbers) == 1 and None in steps.values():
        notes.append(f"{min(numbers)} names no step, and is taken for step 0. To give another: 'source={{100:PATH}}'.")
    return {model: numbers[label] for model, label in labels.items()}


def number_models(steps: Mapping[str, int | None], notes: list[str]) -> dict[str, int]:
    """`steps` has each model's step where a name gives it, oldest result first."""
    known = {name: step for name, step in steps.items() if step is not None}
    unknown = [name for name in steps if name not in known]
    if len(unknown) == 1 and 0 not in known.values() and not (known and _END_OF_TRAINING.search(unknown[0])):
        if known:
            notes.append(f"{unknown[0]} names no step, and is taken for the base model, step 0.")
        return known | {unknown[0]: 0}
    listed = ", ".join([*unknown[:3], "..."] if len(unknown) > 4 else unknown)
    if unknown and any(known.values()):
        raise UserError(f"nothing says the step of {listed}. Give each its own: 'source={{0:a,100:b}}'.")
    if unknown:
        notes.append(
            f"no name gives a step, so {listed} are steps 1 to {len(unknown)}, in the order of their "
            "evaluation. If training had another order, import them anew with 'source={0:a,100:b}'."
        )
    return known | {name: number for number, name in enumerate(unknown, 1)}


def _check_one_run(runs: Mapping[str, set[str]]) -> None:
    """A folder for each task is still one run."""
    rivals = [run for run, own in runs.items() if any(own & runs[other] for other in runs if other != run)]
    if rivals:
        pattern = shell_word(f"source=.../{min(rivals)}")
        raise UserError(
            f"these results are of {len(rivals)} training runs, {' and '.join(sorted(rivals))}, and a run is one "
            f"lineage. Import each into its own out=, with a pattern such as {pattern}, and set them "
            "side by side with compare=. If they are one run, give the steps: 'source={0:a,100:b}'."
        )
