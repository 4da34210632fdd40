"""Which of a store's rows a sweep can use, given all that the store has ever held, and which it lacks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.workers.shards import MissingWork
from tf_train.results.schema import OUTCOMES
from tf_train.results.store import Outcome, OutcomeStore, without_format
from tf_train.tasks.measurements import PreparedTask
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.problem import Problem

# A stored response serves wherever these are the same, whatever its task and its problem are called.
_REUSED_BY = ["step", "weights", "protocol", "problem_content", "sample"]


class StorePlan:
    """Make one store hold what the sweep asks for and nothing else of its tasks, then list what is missing."""

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        weights: Mapping[int, str],
        prepared_tasks: Sequence[PreparedTask],
        store: OutcomeStore,
        waiting: Collection[PreparedTask] = (),
    ) -> None:
        """`weights` are the current ones of every step that is known, of which `checkpoints` may be a part.

        Tasks that are `waiting` for base samples cannot be planned yet, and keep the rows of their protocol.
        """
        self._checkpoints, self._store = checkpoints, store
        self._tasks = {each.name: each for each in prepared_tasks if each.store is store.layout and each not in waiting}
        self._waiting = {(each.name, each.protocol.fingerprint) for each in waiting if each.store is store.layout}
        self._named = {each.name for each in prepared_tasks}
        self._weights = dict(weights)
        self._examined = {each.step: each for each in checkpoints if each.is_examined}
        self._steps = {each.step for each in checkpoints}
        self._answers = {
            name: each
            for name, each in self._tasks.items()
            if isinstance(each, GeneratedAnswer) and each.store is OUTCOMES
        }
        self._denied_room: set[tuple[str, int, str, int]] = set()
        self._done: set[tuple[str, int, str, int]] = set()

    def set_aside_stale(self) -> int:
        columns = [*_REUSED_BY, "task", "problem_id", *self._store.layout.labels]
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
            own = self._store.superseded(_REUSED_BY, is_wanted)
            if not related:
                return own
            return chain(own, related.current(_REUSED_BY, lambda each: each["step"] in self._steps and is_wanted(each)))

        return self._fill_gaps(stored)

    def take_from(self, cache: BaseCache, tasks: Collection[str]) -> int:
        lacking = {each.name for checkpoint, each, _ in self.missing() if not checkpoint.step and each.name in tasks}
        protocols = {self._tasks[name].protocol.fingerprint for name in lacking}
        if not protocols:
            return 0
        return self._fill_gaps(lambda is_wanted: cache.rows(self._store.layout, protocols, _REUSED_BY, is_wanted))

    def count_on(self, store: OutcomeStore, with_superseded: bool) -> None:
        """Take these rows as done, as far as they could be restored. No store is changed."""
        for values in store.distinct(_REUSED_BY, with_superseded) if self._askers else ():
            outcome = dict(zip(_REUSED_BY, values, strict=True))
            self._done.update([_slot(outcome, prepared, problem) for prepared, problem in self._gaps(outcome)])

    def _fill_gaps(self, source: Callable[[Callable[[Outcome], bool]], Iterable[list[Outcome]]]) -> int:
        """`source` gives those of its rows that are wanted."""
        before = len(self._done)
        for outcomes in source(lambda outcome: bool(self._gaps(outcome))) if self._askers else ():
            found: dict[PreparedTask, list[tuple[Outcome, Problem]]] = defaultdict(list)
            for outcome in outcomes:
                for prepared, problem in self._gaps(outcome):
                    name = prepared.name
                    if not (self._is_past_limit(outcome, name) or self._was_denied_room(outcome, name, problem.id)):
                        self._done.add(_slot(outcome, prepared, problem))
                        found[prepared].append((outcome, problem))
            for prepared, pairs in found.items():
                self._store.append(prepared.finish(*zip(*pairs, strict=True)))
        return len(self._done) - before

    @cached_property
    def _askers(self) -> dict[tuple[str, str], list[tuple[PreparedTask, Problem]]]:
        """By protocol and content."""
        askers = defaultdict(list)
        for prepared in self._tasks.values():
            for problem in prepared.problems.values():
                askers[prepared.protocol.fingerprint, prepared.content(problem)].append((prepared, problem))
        return askers

    def _gaps(self, outcome: Outcome) -> list[tuple[PreparedTask, Problem]]:
        """The problems that lack this response."""
        return [
            (prepared, problem)
            for prepared, problem in self._askers.get((outcome["protocol"], outcome["problem_content"]), [])
            if outcome["sample"] < prepared.samples
            and _slot(outcome, prepared, problem) not in self._done
            and self._has_current_weights(outcome)
            and self._has_current_format(outcome, prepared, problem)
        ]

    def missing(self) -> list[MissingWork]:
        missing: list[MissingWork] = []
        for checkpoint in self._checkpoints:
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


def _slot(outcome: Outcome, prepared: PreparedTask, problem: Problem) -> tuple[str, int, str, int]:
    """Its key as that problem's row."""
    return prepared.name, outcome["step"], problem.id, outcome["sample"]
