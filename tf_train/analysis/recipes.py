"""Which runs are seeds of one recipe, and in which settings two recipes differ, by what the runs recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from tf_train.run_folder.state import PhaseRecord

_FOLLOW_FROM_THE_SEED = {"seed", "data_fingerprint", "reward_columns_fingerprint", "dropped_rows", "rows"}
_FOLLOW_FROM_OTHER_SETTINGS = {"name", "start", "parent", "holdout_tasks", "kl_reference"}


def seed_of(phases: Sequence[PhaseRecord]) -> int | None:
    return next((phase.seed for phase in reversed(phases) if phase.seed is not None), None)


def grouped_by_recipe(runs: Mapping[str, Sequence[PhaseRecord]]) -> list[list[str]]:
    """A run that recorded no training stands alone, and so does one that repeats a seed: it is no new draw."""
    groups: list[list[str]] = []
    for name, phases in runs.items():
        for group in groups:
            is_new_seed = seed_of(phases) not in {None, *(seed_of(runs[other]) for other in group)}
            if is_new_seed and _is_same_recipe(phases, runs[group[0]]):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _is_same_recipe(one: Sequence[PhaseRecord], two: Sequence[PhaseRecord]) -> bool:
    one, two = without_blends(one), without_blends(two)
    return len(one) == len(two) and all(map(_is_same_phase, one, two))


def _is_same_phase(ours: PhaseRecord, theirs: PhaseRecord) -> bool:
    if not (ours.max_rows or ours.replay or ours.data_fingerprint == theirs.data_fingerprint):
        return False  # a file has changed
    # Each seed picks other rows, of which drop_overlap leaves out more or fewer. An epoch's length follows.
    rows, other_rows = ours.rows or 1, theirs.rows or 1
    if rows != other_rows and abs(ours.steps / rows - theirs.steps / other_rows) < 1 / min(rows, other_rows):
        theirs = replace(theirs, steps=ours.steps, save_every=ours.save_every)
    return _settings([ours]) == _settings([theirs])


def differing_settings(phases: Sequence[PhaseRecord], plain: Sequence[PhaseRecord]) -> str:
    """As in "lr=1e-05 instead of 0.0001"."""
    ours, theirs = _settings(phases), _settings(plain)
    if not ours or not theirs:
        return "not recorded"
    differing = [each for each in theirs | ours if ours.get(each) != theirs.get(each)]
    names, plain_names = ([phase.name for phase in without_blends(each)] for each in (phases, plain))
    if len(names) != len(plain_names):
        return f"phases {', '.join(names)} instead of {', '.join(plain_names)}"
    if not (ours[0, "lora_rank"] and theirs[0, "lora_rank"]):
        differing = [(place, key) for place, key in differing if key != "lora_alpha"]
    parts = [
        f"{names[place]}." * (len(names) > 1)
        + f"{key}={_written(ours.get((place, key)))} instead of {_written(theirs.get((place, key)))}"
        for place, key in differing
    ]
    rows, plain_rows = ([phase.data_fingerprint for phase in without_blends(each)] for each in (phases, plain))
    return "; ".join(parts) or ("the training rows" if rows != plain_rows else "none")


def without_blends(phases: Sequence[PhaseRecord]) -> list[PhaseRecord]:
    return [phase for phase in phases if phase.method != "blend"]


def _settings(phases: Sequence[PhaseRecord]) -> dict[tuple[int, str], Any]:
    """By the place of the phase, and the key. A blend comes after training and does not change it."""
    settings: dict[tuple[int, str], Any] = {}
    for place, phase in enumerate(without_blends(phases)):
        own = asdict(replace(phase, algorithm=phase.algorithm or "VERL's GRPO") if phase.method == "grpo" else phase)
        own |= {f"verl.{key}": value for key, value in own.pop("verl").items()}
        settings |= {(place, k): own[k] for k in own if k not in _FOLLOW_FROM_THE_SEED | _FOLLOW_FROM_OTHER_SETTINGS}
    return settings


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_written(each)}" for key, each in value.items()) + "}"
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
