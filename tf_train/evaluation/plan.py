"""What a sweep still has to compute, given all that the store has ever held."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.workers.shards import MissingWork
from tf_train.results.schema import BASE_SAMPLES, OUTCOMES, STORES
from tf_train.results.store import Outcome, OutcomeStore, without_format
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.measurements import PreparedTask
from tf_train.tasks.measurements.drift import BaseSampleLikelihood
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.problem import Problem

_IDENTITY = ["step", "weights", "protocol", "problem_content", "sample"]


class SweepPlan:
    """Make one store hold what the sweep asks for and nothing else of its tasks, then list what is missing."""

    def __init__(
        self,
        trajectory: Sequence[Checkpoint],
        weights: Mapping[int, str],
        prepared_tasks: Sequence[PreparedTask],
        store: OutcomeStore,
        waiting: Collection[PreparedTask] = (),
    ) -> None:
        """`weights` are the current ones of every step that is known, of which `trajectory` may be a part.

        Tasks that are `waiting` for base samples cannot be planned yet, and keep the rows of their protocol.
        """
        self._trajectory, self._store = trajectory, store
        self._tasks = {each.name: each for each in prepared_tasks if each.store is store.layout and each not in waiting}
        self._waiting = {(each.name, each.protocol.fingerprint) for each in waiting if each.store is store.layout}
        self._named = {each.name for each in prepared_tasks}
        self._weights = dict(weights)
        self._examined = {each.step: each for each in trajectory if each.is_examined}
        self._steps = {each.step for each in trajectory}
        self._answers = {
            name: each
            for name, each in self._tasks.items()
            if isinstance(each, GeneratedAnswer) and each.store is OUTCOMES
        }
        self._denied_room: set[tuple[str, int, str, int]] = set()
        self._done: set[tuple[str, int, str, int]] = set()

    def set_aside_stale(self) -> int:
        columns = [*_IDENTITY, "task", "problem_id", *self._store.layout.labels]
        if self._store.layout is OUTCOMES:
            columns += ["response_tokens", "cut_off"]
            rows = chain.from_iterable(self._store.current(columns, self._is_at_open_limit))
            self._denied_room = {
                _key(row) for row in rows if self._was_denied_room(row, row["task"], row["problem_id"])
            }
        return self._store.keep_only(columns, self._accept)

    def restore(self, related: OutcomeStore | None = None) -> int:
        """Bring back superseded responses that are wanted, graded anew. This is also how a grade is renewed.

        A `related` run gives its responses for the checkpoints that both runs have.
        """

        def stored(is_wanted: Callable[[Outcome], bool]) -> Iterable[list[Outcome]]:
            own = self._store.superseded(_IDENTITY, is_wanted)
            if not related:
                return own
            return chain(own, related.current(_IDENTITY, lambda each: each["step"] in self._steps and is_wanted(each)))

        return self._fill_gaps(stored)

    def take_from(self, cache: BaseCache, tasks: Collection[str]) -> int:
        if not (lacking := {each.name for checkpoint, each, _ in self.missing() if not checkpoint.step} & {*tasks}):
            return 0
        protocols = {self._tasks[name].protocol.fingerprint for name in lacking}
        return self._fill_gaps(lambda is_wanted: cache.rows(self._store.layout, protocols, _IDENTITY, is_wanted))

    def _fill_gaps(self, source: Callable[[Callable[[Outcome], bool]], Iterable[list[Outcome]]]) -> int:
        """`source` gives those of its rows that are wanted."""
        askers: dict[tuple[str, str], list[tuple[PreparedTask, Problem]]] = defaultdict(list)
        for prepared in self._tasks.values():
            for problem in prepared.problems.values():
                askers[prepared.protocol.fingerprint, prepared.content(problem)].append((prepared, problem))

        def gaps(outcome: Outcome) -> list[tuple[PreparedTask, Problem]]:
            step, sample = outcome["step"], outcome["sample"]
            return [
                (prepared, problem)
                for prepared, problem in askers.get((outcome["protocol"], outcome["problem_content"]), [])
                if sample < prepared.samples
                and (prepared.task.name, step, problem.id, sample) not in self._done
                and self._has_current_weights(outcome)
                and self._has_current_format(outcome, prepared, problem)
            ]

        if not askers:
            return 0
        before = len(self._done)
        for outcomes in source(lambda outcome: bool(gaps(outcome))):
            found: dict[PreparedTask, list[tuple[Outcome, Problem]]] = defaultdict(list)
            for outcome in outcomes:
                for prepared, problem in gaps(outcome):
                    name = prepared.name
                    if self._is_past_limit(outcome, name) or self._was_denied_room(outcome, name, problem.id):
                        continue
                    self._done.add((prepared.task.name, outcome["step"], problem.id, outcome["sample"]))
                    found[prepared].append((outcome, problem))
            for prepared, pairs in found.items():
                self._store.append(prepared.finish(*zip(*pairs, strict=True)))
        return len(self._done) - before

    def missing(self) -> list[MissingWork]:
        missing: list[MissingWork] = []
        for checkpoint in self._trajectory:
            for name, prepared in self._tasks.items():
                if prepared.only_base and checkpoint.step:
                    continue
                slots = [
                    (problem, sample)
                    for problem in prepared.problems.values()
                    for sample in range(prepared.samples)
                    if (name, checkpoint.step, problem.id, sample) not in self._done
                ]
                missing += [(checkpoint, prepared.as_asked_of(checkpoint), slots)] if slots else []
        return missing

    def _has_current_weights(self, outcome: Outcome) -> bool:
        """Outcomes outlive a checkpoint that was deleted, but not one that was replaced."""
        weights = without_format(outcome["weights"] or "")
        return self._weights.setdefault(outcome["step"], weights) == weights

    def _has_current_format(self, outcome: Outcome, prepared: PreparedTask, problem: Problem) -> bool:
        checkpoint = self._examined.get(outcome["step"])
        return not checkpoint or outcome["weights"] == prepared.as_asked_of(checkpoint).weights(checkpoint, problem)

    def _is_past_limit(self, outcome: Outcome, task: str) -> bool:
        return task in self._answers and self._answers[task].is_past_limit(outcome)

    def _is_at_open_limit(self, outcome: Outcome) -> bool:
        task = self._answers.get(outcome["task"])
        return bool(task and outcome["step"] in self._steps and task.is_at_open_limit(outcome))

    def _was_denied_room(self, outcome: Outcome, name: str, problem_id: str) -> bool:
        """Where its checkpoint is gone, it stays as the cut-off that it is."""
        task = self._answers.get(name)
        if not task or outcome["step"] not in self._steps or problem_id not in task.problems:
            return False
        return task.was_denied_room(task.problems[problem_id], outcome)

    def _accept(self, outcome: Outcome) -> bool:
        if not self._has_current_weights(outcome):
            return False
        if not (prepared := self._tasks.get(outcome["task"])):
            return outcome["task"] not in self._named or (outcome["task"], outcome["protocol"]) in self._waiting
        problem = prepared.problems.get(outcome["problem_id"])
        key = _key(outcome)
        current = (
            problem is not None
            and key not in self._done
            and key not in self._denied_room
            and not self._is_past_limit(outcome, prepared.name)
            and outcome["sample"] < prepared.samples
            and outcome["protocol"] == prepared.protocol.fingerprint
            and outcome["problem_content"] == prepared.content(problem)
            and tuple(outcome[name] for name in self._store.layout.labels) == prepared.labels[problem.id]
            and self._has_current_format(outcome, prepared, problem)
        )
        if current:
            self._done.add(key)
        return current


def _key(outcome: Outcome) -> tuple[str, int, str, int]:
    return outcome["task"], outcome["step"], outcome["problem_id"], outcome["sample"]


def recheck_rounds(
    checkpoints: Sequence[Checkpoint], prepared_tasks: Sequence[PreparedTask], store: OutcomeStore
) -> list[list[MissingWork]]:
    """Two shuffled halves, one after the other, since an engine would join the shards of one round as before."""
    last = max((each for each in checkpoints if each.kind != "blend"), key=lambda each: each.step)
    plan = SweepPlan(
        [last],
        {last.step: last.weights},
        [prepared for prepared in prepared_tasks if prepared.protocol.seed is None and prepared.store is OUTCOMES],
        store,
    )
    plan.set_aside_stale()
    plan.restore()
    missing = [
        (last, prepared, random.Random(0).sample(list(slots), len(slots))) for _, prepared, slots in plan.missing()
    ]
    rounds = ([(last, prepared, slots[half::2]) for _, prepared, slots in missing if slots[half::2]] for half in (0, 1))
    return [list[MissingWork](each) for each in rounds if each]


def adopt_base_samples(tasks: Sequence[PreparedTask], run: RunFolder) -> list[PreparedTask]:
    """Hand the stored samples to the tasks that score them. Returns those that still lack some."""
    waiting = [each for each in tasks if isinstance(each, BaseSampleLikelihood)]
    files = OutcomeStore(run, BASE_SAMPLES).current(["task"], lambda _: True) if waiting else ()
    samples = [row for rows in files for row in rows]
    return [each for each in waiting if not each.adopt(samples)]


def incomplete_tasks(
    checkpoints: Collection[Checkpoint], tasks: Sequence[PreparedTask], runs: Sequence[RunFolder]
) -> set[str]:
    """Those for which a sweep of the first run would need an engine. Unlike a `SweepPlan`, this changes nothing."""
    without_base_samples = list(tasks)
    for run in runs:
        without_base_samples = adopt_base_samples(without_base_samples, run)
    stored = {
        (layout.folder, *row)
        for run in runs
        for layout in STORES
        for row in OutcomeStore(run, layout).distinct(_IDENTITY, with_superseded=run is runs[0])
    }

    unexamined = {each.step for each in checkpoints if not each.is_examined}
    stored |= {(store, step, without_format(own), *rest) for store, step, own, *rest in stored if step in unexamined}

    def is_stored(task: PreparedTask, checkpoint: Checkpoint) -> bool:
        store, protocol, asked = task.store.folder, task.protocol.fingerprint, task.as_asked_of(checkpoint)
        return bool(task.only_base and checkpoint.step) or all(
            (store, checkpoint.step, asked.weights(checkpoint, problem), protocol, task.content(problem), sample)
            in stored
            for problem in task.problems.values()
            for sample in range(task.samples)
        )

    return {
        task.name
        for task in tasks
        if task in without_base_samples or not all(is_stored(task, each) for each in checkpoints)
    }
