"""`eval.until_decided`: which of a task's problems are asked for, look by look.

They come in a seeded random order, the same at every checkpoint, since a benchmark's first rows are no fair sample.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from tf_train.analysis.early_stopping import (
    FIRST_LOOK_PROBLEMS,
    FIRST_LOOK_TEXTS,
    ability_look_sizes,
    look_sizes,
    prompt_look_sizes,
)
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.digest import derive_seed
from tf_train.results.schema import DRIFT_RESPONSES, LIKELIHOODS, OUTCOMES
from tf_train.results.store import OutcomeStore, without_format
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.abilities.members import MEMBERS
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.tasks.measurements import PreparedTask


class ProblemSubset:
    """Of one task, or of a group, whose members each give their share."""

    def __init__(self, measurements: Sequence[PreparedTask], seed: int) -> None:
        self._measurements, self._seed = measurements, seed
        self._members = {each.name: each for each in reversed(measurements)}  # by the first measurement of each
        self.whole = self.size = sum(len(each.all_problems) for each in self._members.values())
        for prepared in measurements:
            prepared.stops_early = True
        is_graded = any(each.store is OUTCOMES for each in measurements)
        self._sizes = look_sizes(self.whole, FIRST_LOOK_PROBLEMS if is_graded else FIRST_LOOK_TEXTS)
        if measurements[0].name in MEMBERS:
            self._sizes = ability_look_sizes(self.whole)
        elif any(each.store is DRIFT_RESPONSES for each in measurements):
            self._sizes = prompt_look_sizes(self.whole)

    @property
    def tasks(self) -> set[str]:
        return set(self._members)

    @property
    def next_size(self) -> int:
        return next((size for size in self._sizes if size > self.size), self.whole)

    def resize(self, size: int) -> None:
        self.size = size
        for prepared in self._measurements:
            chosen = set(self._orders[prepared.name][: self._share(prepared, size)])
            prepared.problems = {name: each for name, each in prepared.all_problems.items() if name in chosen}

    def resume(self, run: RunFolder, checkpoints: Collection[Checkpoint]) -> None:
        """At the look that the run has reached, so that the same command computes nothing twice."""
        evaluated, reached = run.state.evaluation.evaluated, {}
        for name, member in self._members.items():
            task = evaluated.get(name)
            if task and (task.protocol, task.problems) == (member.protocol.fingerprint, len(member.all_problems)):
                reached[member] = task.scored
        if reached and not any(reached.values()):  # the whole was asked for, which may have been given up since
            return self.resize(self.whole if self._is_mostly_stored(run, checkpoints) else self._sizes[0])
        return self.resize(
            next(size for size in self._sizes if all(self._share(m, size) >= (n or 0) for m, n in reached.items()))
        )

    def _is_mostly_stored(self, run: RunFolder, checkpoints: Collection[Checkpoint]) -> bool:
        """Whether at least half of the checkpoints have every problem."""
        members, counts = self._members.values(), Counter[tuple[int, str]]()
        for layout in {each.store.folder: each.store for each in members}.values():
            wanted = {(each.name, each.protocol.fingerprint) for each in members if each.store is layout}
            rows = OutcomeStore(run, layout).distinct(["task", "protocol", "step", "weights", "problem_id"])
            counts.update(
                (step, without_format(own)) for task, protocol, step, own, _ in rows if (task, protocol) in wanted
            )
        return 2 * sum(counts[each.step, each.weights] >= self.whole for each in checkpoints) >= len(checkpoints)

    def _share(self, member: PreparedTask, size: int) -> int:
        return max(1, round(len(member.all_problems) * size / self.whole))

    @cached_property
    def _orders(self) -> dict[str, list[str]]:
        """The problems of an ability and of drift have a fair order already, with their kinds in even turns."""
        return {
            name: list(member.all_problems)
            if name in MEMBERS or name == DRIFT
            else sorted(member.all_problems, key=lambda problem: derive_seed(self._seed, member.name, problem))
            for name, member in self._members.items()
        }


def problem_subsets(measurements: Sequence[PreparedTask], seed: int) -> dict[str, ProblemSubset]:
    """By the name that has the verdicts."""
    graded = {each.name for each in measurements if each.store is OUTCOMES}
    with_verdicts = graded | {each.name for each in measurements if each.store in (LIKELIHOODS, DRIFT_RESPONSES)}
    by_name = defaultdict(list)
    for each in measurements:
        if each.name in with_verdicts:
            by_name[each.task.group if each.task.group and each.name in graded else each.name].append(each)
    return {name: ProblemSubset(own, seed) for name, own in by_name.items()}
