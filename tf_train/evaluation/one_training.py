"""A run is one training. Outcomes outlive their checkpoints, so those of another would join its curve."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from math import inf

from tf_train.checkpoints.checkpoint import Checkpoint, saved_steps
from tf_train.checkpoints.lineage import first_difference, logged_losses, longest_log
from tf_train.checkpoints.locations import (
    Entries,
    Location,
    absolute_entries,
    beside,
    earlier_locations,
    locate,
    locate_named,
)
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.errors import UserError
from tf_train.results.store import stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import warn


def check_can_hold_sweep(entries: Entries, run: RunFolder) -> None:
    """What is known before any checkpoint is read."""
    if run.state.imported:
        raise UserError(f"{run.path} holds imported results, and a run is one lineage. Choose another out=.")
    if entries and (run.state.training.trained or saved_steps(run)):
        raise UserError(f"{run.path} has checkpoints of its own, and a run is one lineage. Choose another out=.")


class OneTraining:
    """Compares the checkpoints that a command names with those that the run has scored. It changes nothing."""

    def __init__(
        self, entries: Entries, run: RunFolder, model: ModelUnderTest, allow_pickle: bool, watching: bool
    ) -> None:
        self._entries, self._run, self._model, self._allow_pickle = entries, run, model, allow_pickle
        self._watching, self.named = watching, locate_named(entries, run, watching)
        self._scored = {step: weights for step, weights in stored_weights(run) if step} if entries else {}
        self._is_new = run.state.checkpoints not in (None, absolute_entries(entries))
        self._before = earlier_locations(run) | (self._named_before() if self._is_new else {})

    def earlier(self) -> dict[int, Location]:
        """The scored checkpoints that only earlier commands named, wherever they now lie. Refuses another training."""
        state, path = self._run.state, self._run.path
        if isinstance(self._entries, str) and not self._watching:
            self._check_folder()
        found: dict[int, Location] = {}
        moved = beside(self.named.values(), self._before.values()) if self._is_new else ()
        for each in (*self._before.values(), *moved):
            step = each.step or 0
            if step in self._scored and step not in {*self.named, *found} and self._is_scored(step, each):
                found[step] = each
        found = dict(sorted(found.items()))
        if self._is_new and self._scored and (cause := next(self._differences(found), None)):
            raise UserError(
                f"{path} holds the outcomes of other checkpoints, from {state.checkpoints}: {cause}. Choose another "
                "out=. If they are one training, name the old and the new together: 'checkpoints={10:a,20:b}'."
            )
        return found

    def _named_before(self) -> dict[int, Location]:
        """A trainer's folder may have moved or lost checkpoints since."""
        entries, found = self._run.state.checkpoints, {}
        with suppress(UserError):
            found = locate_named(entries, self._run, may_be_empty=True)
        if isinstance(entries, list) and len(entries) == 1:
            entries = entries[0]
        if not isinstance(entries, str):
            return found
        gone = (step for step in self._scored if step not in found)
        return found | {step: Location.gone_from(entries, step) for step in gone}

    def _differences(self, found: Mapping[int, Location]) -> Iterator[str]:
        """Why the named checkpoints are not known to be of the training that was scored."""
        shared = sorted(self.named.keys() & self._scored.keys())
        same = [step for step in shared if self._is_scored(step, self.named[step])]
        left = sorted(self._scored.keys() - self.named.keys())
        if same and not left:
            return
        for step in shared:
            if step not in same and self._read(step, self.named[step]):
                yield f"step {step} has other weights in {self.named[step]}"
        ours, theirs = self._run.state.evaluation.sweep.losses, longest_log(self.named)
        ours = ours or longest_log(found)
        is_listed_with_them = same and not isinstance(self._entries, str)
        if is_listed_with_them:
            return
        if (step_apart := first_difference(ours, theirs)) is not None:
            yield f"their trainers logged different losses at step {step_apart}"
        if ours.keys() & theirs.keys():
            return
        series = {each.series for each in self.named.values()}
        if same:  # a copy of the folder, unless the two went on in different ways
            later = [found[step] for step in found if step > same[-1] and found[step].series not in series]
            if later and max(self.named) > same[-1]:
                yield f"after step {same[-1]}, {later[0]} and {self.named[max(self.named)]} may be two branches"
            return
        if series.isdisjoint(each.series for each in (*self._before.values(), *found.values())):
            yield "no folder, name, weights or trainer's log ties the two together"
        for step in left:
            if step in self._before and step not in found and self._read(step, self._before[step]):
                yield f"{self._before[step]} has other weights than were scored"
        old, new = (self._first(each) for each in (found, self.named))
        if old and new and old.rank != new.rank:
            yield f"{old.name} and {new.name} are not adapters of one rank"

    def _check_folder(self) -> None:
        """A trainer that starts over in its folder leaves the checkpoints that it does not overwrite."""
        logs = ((each, logged_losses(each)) for each in self.named.values())
        for (one, ours), (other, theirs) in pairwise(pair for pair in logs if pair[1]):
            if (step := first_difference(ours, theirs)) is not None:
                raise UserError(
                    f"{one} and {other} are of two trainings: they logged different losses at step {step}. Move the "
                    "older training's checkpoints away, or list those that you mean: 'checkpoints=[a,b]'."
                )

    def _first(self, locations: Mapping[int, Location]) -> Checkpoint | None:
        return next(filter(None, (self._read(step, each) for step, each in locations.items() if step)), None)

    def _is_scored(self, step: int, location: Location) -> bool:
        checkpoint = self._read(step, location)
        return bool(checkpoint and checkpoint.weights == self._scored[step])

    def _read(self, step: int, location: Location) -> Checkpoint | None:
        with suppress(UserError, OSError):
            return Trajectory(self._model, self._allow_pickle).examine(step, location)
        return None


def abandoned_steps(entries: Entries, weights: Mapping[int, str], run: RunFolder) -> list[int]:
    """Steps that are gone from a trainer's folder, and belong to a training that was started over there.

    That shows in new weights at an earlier step, or in the trainer's log.
    """
    sweep = run.state.evaluation.sweep
    abandoned = set(sweep.abandoned) - weights.keys()
    stored = dict(stored_weights(run)) if isinstance(entries, str) else {}
    if stored.keys() - weights.keys() - {0}:
        present = locate(entries, run, may_be_empty=True)
        rewritten = {step for step in stored if step and weights.get(step, stored[step]) != stored[step]}
        apart = first_difference(sweep.losses, longest_log(present))
        together = inf if apart is None else max((step for step in sweep.losses if step < apart), default=0)
        for step in sorted(stored.keys() - present.keys() - {0}):
            follows = max((each for each in stored if each < step and each in present), default=0)
            if follows in rewritten or step > together:
                warn(f"step {step} is gone, and training was started over before it. Its outcomes leave the report.")
                abandoned.add(step)
    return sorted(abandoned)
