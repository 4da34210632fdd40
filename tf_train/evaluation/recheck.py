"""`eval.recheck`: score the last checkpoint again in other batches. What flips is the engine's own noise."""

import random
from collections.abc import Sequence

from tf_train.evaluation.exam import Exam
from tf_train.evaluation.plan import Plan
from tf_train.evaluation.workers.shards import Lack
from tf_train.results.store import OutcomeStore
from tf_train.trajectory.checkpoint import Checkpoint


def recheck_rounds(checkpoints: Sequence[Checkpoint], exams: Sequence[Exam], store: OutcomeStore) -> list[list[Lack]]:
    """Two shuffled halves, one after the other, since an engine would join the shards of one round as before."""
    last = max((each for each in checkpoints if each.kind != "blend"), key=lambda each: each.step)
    plan = Plan([last], {last.step: last.weights}, [exam for exam in exams if exam.protocol.seed is None], store)
    plan.set_aside_stale()
    plan.restore()
    lacks = [(last, exam, random.Random(0).sample(list(slots), len(slots))) for _, exam, slots in plan.missing()]
    rounds = ([(last, exam, slots[half::2]) for _, exam, slots in lacks if slots[half::2]] for half in (0, 1))
    return [list[Lack](each) for each in rounds if each]
