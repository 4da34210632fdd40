"""The stored responses at both ends of each fall in accuracy, read in one pass over the store."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.losses import Fall
from tf_train.results.schema import IDENTITY
from tf_train.results.store import OutcomeStore
from tf_train.tasks.competitions import statement_in

_MOST_PROBLEMS, _MOST_SAMPLES = 1000, 2
_TEXTS = ["question", "response", "answer", "reference", "correct", "cut_off", "choice_log_probs"]


def responses_around(falls: Sequence[Fall], store: OutcomeStore) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """For each fall, the outcomes before and after it, row by row. Of a large task, a seeded sample."""
    if not falls:
        return
    keys = list(map(_sampled_problems, falls))
    tasks, problems = (sorted({name for own in keys for name in own[column]}) for column in ("task", "problem_id"))
    steps = sorted({int(fall.grid.steps[place]) for fall in falls for place in (fall.start, fall.end)})
    rows = store.load([*IDENTITY, *_TEXTS], tasks, steps, problems, range(_MOST_SAMPLES)).dropna(subset="correct")
    rows = rows.assign(question=rows["question"].fillna("").map(statement_in), correct=rows["correct"].astype(bool))
    for fall, own in zip(falls, keys, strict=True):
        before, after = (
            own.merge(rows[rows["step"] == fall.grid.steps[place]]).set_index(["task", "problem_id", "sample"])
            for place in (fall.start, fall.end)
        )
        before, after = before.align(after, join="inner", axis=0)
        yield before.reset_index(), after.reset_index()


def _sampled_problems(fall: Fall) -> pd.DataFrame:
    grid = fall.grid
    ids = np.random.default_rng(0).permutation(grid.problems)[:_MOST_PROBLEMS]
    pairs = [name.split("/", 1) if grid.pooled else (grid.task, name) for name in ids]
    return pd.DataFrame(pairs, columns=["task", "problem_id"])
