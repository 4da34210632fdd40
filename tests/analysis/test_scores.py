import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import binomtest

from tf_train.analysis.accuracy import accuracy_table, wilson_interval
from tf_train.analysis.forgetting import forgetting_table
from tf_train.analysis.grid import grids
from tf_train.errors import UserError

CONSTANT = {"task": "t", "phase": "p", "kind": "trained", "protocol": "x", "answer": "1", "failure": None}
CONSTANT |= {"cut_off": False, "prompt_truncated": False}


def outcomes(correct):
    """From an array of problems by steps by samples."""
    return pd.DataFrame(
        CONSTANT | {"problem_id": str(problem), "step": step, "sample": sample, "correct": bool(value)}
        for (problem, step, sample), value in np.ndenumerate(correct)
    )


def scores(frame):
    (grid,) = grids(frame)
    return forgetting_table(grid).iloc[0]


@given(arrays(bool, st.tuples(st.integers(1, 4), st.integers(2, 4), st.integers(1, 3))))
def test_scores_equal_the_mean_over_every_draw_of_one_sample_a_checkpoint(correct):
    draws = np.array([draw for problem in correct for draw in itertools.product(*problem)])
    base, last, ever = draws[:, 0], draws[:, -1], draws[:, 1:].any(axis=1)
    expected = {"final": last, "ever_correct": ever, "temporal_forgetting": ever & ~last}
    expected |= {"lost": base & ~last, "gained": ~base & last}
    row = scores(outcomes(correct))
    assert {name: row[name] for name in expected} == pytest.approx({name: x.mean() for name, x in expected.items()})


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_is_scipys_wilson(problems, share):
    right = round(share * problems)
    expected = binomtest(right, problems).proportion_ci(method="wilson")
    assert wilson_interval(right / problems, problems) == pytest.approx(tuple(expected), abs=1e-9)


def test_samples_are_averaged_and_count_as_one_problem():
    (grid,) = grids(outcomes([[[False, True, True, True]]]))
    row = accuracy_table(grid).iloc[0]
    assert (row.accuracy, row.problems, row.samples) == (0.75, 1, 4)


def test_a_missing_outcome_is_not_a_wrong_one():
    frame = outcomes(np.ones((3, 2, 1))).iloc[:-1]
    assert (scores(frame).final, scores(frame).lost, next(grids(frame)).left_out) == (1, 0, 1)


def test_a_score_that_lacks_its_checkpoint_is_empty():
    frame = outcomes(np.ones((2, 2, 1)))
    assert np.isnan(scores(frame[frame.step > 0]).lost)
    assert scores(frame[frame.step == 0])[["final", "ever_correct", "temporal_forgetting", "lost"]].isna().all()


def test_a_long_trajectory_is_thinned_to_eight():
    assert scores(outcomes(np.ones((1, 17, 1)))).checkpoints == 16
    assert scores(outcomes(np.ones((1, 33, 1)))).steps == "4 8 12 16 20 24 28 32"


def test_a_blend_is_never_the_final_checkpoint():
    frame = outcomes([[[True], [False], [True]]]).assign(kind=["base", "trained", "blend"])
    assert scores(frame)[["final", "ever_correct", "lost", "steps"]].tolist() == [0, 0, 1, "1"]


def test_protocols_are_never_mixed():
    with pytest.raises(UserError, match="several protocols"):
        scores(outcomes(np.ones((1, 2, 1))).assign(protocol=["x", "y"]))
