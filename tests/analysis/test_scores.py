import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import binomtest, false_discovery_control, fisher_exact
from simulated import outcomes

import tf_train
from tf_train.analysis.uncertainty import wilson_interval
from tf_train.errors import UserError


def scores(frame):
    return tf_train.forgetting(frame).iloc[0]


@given(arrays(bool, st.tuples(st.integers(1, 4), st.integers(2, 4), st.integers(3, 4))))
def test_scores_equal_the_mean_over_every_draw(correct):
    draws = np.array([draw for problem in correct for draw in itertools.product(*problem)])
    base, last, ever, checkpoints = draws[:, 0], draws[:, -1], draws[:, 1:].any(axis=1), correct.shape[1] - 1
    alone = np.array([draw for problem in correct for draw in itertools.permutations(problem[-1], checkpoints)])
    twice = np.array([draw for problem in correct for draw in itertools.permutations(problem[0], 2)])
    expected = {"final": last, "ever_correct": ever, "temporal_forgetting": ever & ~last}
    expected |= {"lost": base & ~last, "gained": ~base & last, "lost_noise_floor": twice[:, 0] & ~twice[:, 1]}
    expected |= {"noise_floor": alone.any(axis=1) & ~alone[:, 0]}
    expected |= {"forgetting_events": (draws[:, :-1] & ~draws[:, 1:]).sum(1)}
    row = scores(outcomes(correct))
    assert {name: row[name] for name in expected} == pytest.approx({name: x.mean() for name, x in expected.items()})
    assert row.excess == pytest.approx(row.temporal_forgetting - row.noise_floor)
    moves = tf_train.transitions(outcomes(correct))
    assert moves.learned.tolist() == pytest.approx((~draws[:, :-1] & draws[:, 1:]).mean(0).tolist())
    assert moves[["forgot", "learned", "kept", "never"]].sum(axis=1).tolist() == pytest.approx([1] * checkpoints)


def test_forgotten_problems_are_scipys_fisher_and_benjamini_hochberg():
    right = np.random.default_rng(0).integers(0, 17, (40, 4))
    table = tf_train.problems(outcomes(np.arange(16) < right[..., None]))
    tests = [fisher_exact([[r[:-1].max(), 16 - r[:-1].max()], [r[-1], 16 - r[-1]]], "greater").pvalue for r in right]
    expected = false_discovery_control(np.minimum(3 * np.array(tests), 1))
    assert table.p_value.tolist() == pytest.approx(expected[table.problem_id.astype(int)].tolist())
    assert 0 < table.forgotten.sum() == (expected <= 0.05).sum() < 40


def test_a_sure_drop_is_measured_in_full_and_one_sample_measures_none():
    correct = np.zeros((10, 3, 4), bool)
    correct[:3, 1], correct[3:5, 2] = True, True
    row = scores(outcomes(correct))
    reach = 2.2621572 * np.sqrt(np.var([1] * 3 + [0] * 7, ddof=1) / 10 + 1 / 100)
    assert [row.peak_drop_low, row.peak_drop, row.peak_drop_high] == pytest.approx([0.3 - reach, 0.3, 0.3 + reach])
    assert scores(outcomes(correct[..., :1]))[["peak_drop", "noise_floor", "excess", "lost_noise_floor"]].isna().all()


def test_losses_are_split_by_cause():
    correct = [[[True], [False]]] * 4
    answers, cut = ["1", "2", "1", None, "1", None, "1", "2"], [False] * 5 + [True, False, False]
    row = scores(outcomes(correct, answer=answers, cut_off=cut))
    assert row[["lost", "lost_wrong", "lost_no_answer", "lost_cut_off"]].tolist() == [1, 0.5, 0.25, 0.25]
    assert np.isnan(scores(outcomes(correct)).lost_wrong)


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_is_scipys_wilson(problems, share):
    right = round(share * problems)
    expected = binomtest(right, problems).proportion_ci(method="wilson")
    assert wilson_interval(right / problems, problems) == pytest.approx(tuple(expected), abs=1e-9)


def test_samples_are_averaged_and_count_as_one_problem():
    row = tf_train.accuracy(outcomes([[[False, True, True, True]]])).iloc[0]
    assert (row.accuracy, row.problems, row.samples) == (0.75, 1, 4)


def test_a_missing_outcome_is_not_a_wrong_one(capsys):
    frame = outcomes(np.ones((3, 2, 1)))
    for lacking in (frame.iloc[:-1], frame.assign(correct=[True] * 5 + [None])):
        assert scores(lacking)[["final", "lost", "problems"]].tolist() == [1, 0, 2]
        assert "1 problems are left out" in capsys.readouterr().err


def test_a_score_that_lacks_its_checkpoint_is_empty():
    frame = outcomes(np.ones((2, 2, 1)))
    assert np.isnan(scores(frame[frame.step > 0]).lost)
    assert scores(frame[frame.step == 0])[["final", "ever_correct", "temporal_forgetting", "lost"]].isna().all()


def test_a_long_trajectory_is_thinned_to_eight():
    assert scores(outcomes(np.ones((1, 17, 1)))).checkpoints == 16
    assert scores(outcomes(np.ones((1, 33, 1)))).steps == "4 8 12 16 20 24 28 32"


def test_a_blend_is_never_the_final_checkpoint():
    frame = outcomes([[[True], [False], [True]]], kind=["base", "trained", "blend"])
    assert scores(frame)[["final", "ever_correct", "lost", "steps"]].tolist() == [0, 0, 1, "1"]


def test_the_order_of_rows_changes_nothing():
    random = np.random.default_rng(0)
    frame = outcomes(random.random((12, 3, 4)) < 0.5, answer=random.integers(0, 3, 144))
    for analyse in (tf_train.forgetting, tf_train.temporal_sampling):
        pd.testing.assert_frame_equal(analyse(frame), analyse(frame.sample(frac=1, random_state=0)))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"protocol": ["x", "y"]}, "several protocols"),
        ({"correct": [0.5, 1]}, "true and false"),
        ({"step": ["a", "b"]}, "text"),
    ],
)
def test_outcomes_that_cannot_be_analysed(change, said):
    with pytest.raises(UserError, match=said):
        scores(outcomes(np.ones((1, 2, 1))).assign(**change))
