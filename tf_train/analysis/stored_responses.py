"""The stored responses at both ends of each fall in accuracy."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.causes import Cause, cause_of_fall
from tf_train.analysis.change import Change
from tf_train.results.schema import IDENTITY
from tf_train.results.store import OutcomeStore
from tf_train.tasks.competitions import statement_in

_MOST_PROBLEMS, _MOST_SAMPLES = 1000, 2
_TEXTS = ["question", "response", "answer", "reference", "correct", "cut_off", "choice_log_probs"]


def causes_of(falls: Sequence[Change], store: OutcomeStore) -> Iterator[Cause]:
    """For falls in accuracy, from the responses at both ends, in one pass over the store. Of many, a seeded sample."""
    if not falls:
        return
    keys = list(map(_sampled_problems, falls))
    tasks, problems = (sorted({name for own in keys for name in own[column]}) for column in ("task", "problem_id"))
    steps = sorted({step for fall in falls for step in (fall.from_step, fall.to_step)})
    rows = store.load([*IDENTITY, *_TEXTS], tasks, steps, problems, range(_MOST_SAMPLES)).dropna(subset="correct")
    rows = rows.assign(question=rows["question"].fillna("").map(statement_in), correct=rows["correct"].astype(bool))
    for fall, own in zip(falls, keys, strict=True):
        before, after = (
            own.merge(rows[rows["step"] == step]).set_index(["task", "problem_id", "sample"])
            for step in (fall.from_step, fall.to_step)
        )
        before, after = before.align(after, join="inner", axis=0)
        is_sample = len(after) < fall.series.count * fall.series.samples(fall.from_step, fall.to_step)
        yield cause_of_fall(before.reset_index(), after.reset_index(), is_sample, fall.series.is_ability)


def _sampled_problems(fall: Change) -> pd.DataFrame:
    grid = fall.series.grid
    assert grid
    ids = np.random.default_rng(0).permutation(grid.problems)[:_MOST_PROBLEMS]
    pairs = [name.split("/", 1) if grid.pooled else (grid.task, name) for name in ids]
    return pd.DataFrame(pairs, columns=["task", "problem_id"])
