"""What a sweep still has to compute, given all that the store has ever held."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from tf_train.evaluation.exam import Exam
from tf_train.evaluation.workers.shards import Lack
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.tasks.problem import Problem
from tf_train.trajectory.checkpoint import Checkpoint

_IDENTITY = ["step", "weights", "protocol", "problem_content", "sample"]
_LABELS = ["task", "problem_id", "reference", "grader"]


class Plan:
    """Make `outcomes/` hold what the sweep asks for and nothing else of its tasks, then list what is missing."""

    def __init__(
        self, trajectory: Sequence[Checkpoint], weights: Mapping[int, str], exams: Sequence[Exam], store: OutcomeStore
    ) -> None:
        """`weights` are the current ones of every step that is known, of which `trajectory` may be a part."""
        self._trajectory, self._store = trajectory, store
        self._exams = {exam.task.name: exam for exam in exams}
        self._weights = dict(weights)
        self._done: set[tuple[str, int, str, int]] = set()

    def set_aside_stale(self) -> int:
        return self._store.keep_only(_IDENTITY + _LABELS, self._accept)

    def restore(self, related: OutcomeStore | None = None) -> int:
        """Bring back superseded responses that are wanted, graded anew. This is also how a grade is renewed.

        A `related` run gives its responses for the checkpoints that both runs have.
        """
        askers: dict[tuple[str, str], list[tuple[Exam, Problem]]] = defaultdict(list)
        for exam in self._exams.values():
            for problem in exam.problems.values():
                askers[exam.protocol.fingerprint, problem.content].append((exam, problem))

        def gaps(outcome: Outcome) -> list[tuple[Exam, Problem]]:
            step, sample = outcome["step"], outcome["sample"]
            return [
                (exam, problem)
                for exam, problem in askers.get((outcome["protocol"], outcome["problem_content"]), [])
                if sample < exam.samples
                and (exam.task.name, step, problem.id, sample) not in self._done
                and self._has_current_weights(outcome)
            ]

        before = len(self._done)
        own = self._store.superseded(_IDENTITY, lambda outcome: bool(gaps(outcome)))
        steps = {checkpoint.step for checkpoint in self._trajectory}
        theirs = related.current(_IDENTITY, lambda each: each["step"] in steps and bool(gaps(each))) if related else ()
        for outcomes in chain(own, theirs):
            found: dict[Exam, list[tuple[Outcome, Problem]]] = defaultdict(list)
            for outcome in outcomes:
                for exam, problem in gaps(outcome):
                    self._done.add((exam.task.name, outcome["step"], problem.id, outcome["sample"]))
                    found[exam].append((outcome, problem))
            for exam, pairs in found.items():
                self._store.append(exam.marker.mark_all(*zip(*pairs, strict=True)))
        return len(self._done) - before

    def missing(self) -> list[Lack]:
        lacks: list[Lack] = []
        for checkpoint in self._trajectory:
            for name, exam in self._exams.items():
                slots = [
                    (problem, sample)
                    for problem in exam.problems.values()
                    for sample in range(exam.samples)
                    if (name, checkpoint.step, problem.id, sample) not in self._done
                ]
                lacks += [(checkpoint, exam, slots)] if slots else []
        return lacks

    def _has_current_weights(self, outcome: Outcome) -> bool:
        """Outcomes outlive a checkpoint that was deleted, but not one that was replaced."""
        return self._weights.setdefault(outcome["step"], outcome["weights"]) == outcome["weights"]

    def _accept(self, outcome: Outcome) -> bool:
        if not self._has_current_weights(outcome):
            return False
        if not (exam := self._exams.get(outcome["task"])):
            return True
        problem = exam.problems.get(outcome["problem_id"])
        key = outcome["task"], outcome["step"], outcome["problem_id"], outcome["sample"]
        current = (
            problem is not None
            and key not in self._done
            and outcome["sample"] < exam.samples
            and (outcome["protocol"], outcome["problem_content"]) == (exam.protocol.fingerprint, problem.content)
            and (outcome["reference"], outcome["grader"]) == exam.labels[problem.id]
        )
        if current:
            self._done.add(key)
        return current
