"""The losses that Trainer and TRL keep in each checkpoint. Two checkpoints of one training agree on them."""

from collections.abc import Mapping
from pathlib import Path

from tf_train.checkpoints.locations import Location, trainer_state


def logged_losses(location: Location) -> dict[int, str]:
    """Trainer and TRL keep them in each checkpoint, and two checkpoints of one training agree on them."""
    return losses_in(trainer_state(location.place).get("log_history") if isinstance(location.place, Path) else None)


def losses_in(history: object) -> dict[int, str]:
    """By step, in order. As texts, so that a loss that is not a number equals itself."""
    lines = (line for line in history if isinstance(line, dict)) if isinstance(history, list) else ()
    losses = {line["step"]: str(line["loss"]) for line in lines if "loss" in line and isinstance(line.get("step"), int)}
    return dict(sorted(losses.items()))


def longest_log(locations: Mapping[int, Location]) -> dict[int, str]:
    return next(filter(None, (logged_losses(locations[step]) for step in sorted(locations, reverse=True))), {})


def thinned(losses: Mapping[int, str]) -> dict[int, str]:
    """The first, second, fourth and so on, and the last: enough to know the training by."""
    numbered = enumerate(losses.items(), 1)
    return {step: loss for n, (step, loss) in numbered if n.bit_count() == 1 or n == len(losses)}


def first_difference(ours: Mapping[int, str], theirs: Mapping[int, str]) -> int | None:
    return min((step for step in ours.keys() & theirs.keys() if ours[step] != theirs[step]), default=None)
