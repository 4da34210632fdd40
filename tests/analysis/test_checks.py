"""Pass, fail or inconclusive, and the advice, where the truth is known. benchmarks/checks.py has the full rates."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from simulated import outcomes, prose, run_of, scored_texts, shares, with_side_tasks

import tf_train
from tf_train.analysis.advice import advise


def flipped(problems, lost, won, task="t"):
    """Half are right before."""
    before, place = np.arange(problems) < problems // 2, np.arange(problems)
    return shares(np.c_[before, before ^ ((place < lost) | (place >= problems - won))], task)


def check(*series, **settings):
    return run_of(*series, **settings).checks(1).changes[0]


@pytest.mark.parametrize(
    ("problems", "lost", "won", "status", "verdict"),
    [
        (99, 0, 0, "pass", "held"),
        (98, 0, 0, "inconclusive", "too close to call"),
        (30, 3, 1, "inconclusive", "too close to call"),
        (30, 6, 0, "fail", "lost"),
        (1000, 30, 0, "inconclusive", "lost"),
        (1000, 31, 0, "fail", "lost"),
        (1000, 12, 0, "pass", "lost"),
        (30, 0, 6, "pass", "gained"),
    ],
)
def test_the_rule(problems, lost, won, status, verdict):
    change = check(flipped(problems, lost, won))
    assert (change.status, change.verdict) == (status, verdict)
    assert change.p_value == pytest.approx(stats.binomtest(lost, lost + won).pvalue if lost + won else 1)


def test_a_fall_must_be_established_over_all_of_the_checkpoints_checks():
    others = [flipped(30, 0, 0, name) for name in "abc"]
    assert [check(flipped(30, 6, 0), *others[:count]).status for count in (0, 3)] == ["fail", "inconclusive"]


@pytest.mark.parametrize("problems", [*range(60, 400, 7), 99, 157, 1000, 10_000])
def test_a_loss_of_the_margin_with_no_other_noise_passes_at_most_5_percent_of_the_time(problems):
    """By the binomial distribution, with no simulation."""
    most = next(lost for lost in range(problems) if check(flipped(problems, lost, 0)).status != "pass") - 1
    assert stats.binom.cdf(most, problems, 0.03) <= 0.05


@given(st.integers(2, 400), st.sampled_from([1, 4, 64]), st.integers(0, 6), st.booleans(), st.integers(0, 10**6))
def test_an_interval_never_denies_its_verdict(problems, samples, others, is_partial, seed):
    random = np.random.default_rng(seed)
    before = random.beta(0.3, 0.3, (problems, 1))
    after = np.clip(before + random.choice([0, 0.02, 0.1]) * random.normal() + random.choice([0, 0.1]), 0, 1)
    correct = random.random((problems, 2, samples)) < np.c_[before, after][..., None]
    each = check(outcomes(correct), *(flipped(30, 0, 0, str(n)) for n in range(others)), is_partial=is_partial)
    assert each.low <= each.change <= each.high
    assert (each.high < 0, each.low > 0) == (each.verdict == "lost", each.verdict == "gained")
    assert (each.low >= -0.03) == (each.status == "pass")
    assert (-0.03 <= each.low <= 0 <= each.high <= 0.03) == (each.verdict == "held")


@pytest.mark.parametrize(("lost", "won"), [(0, 0), (3, 3), (4, 3), (8, 2)])
def test_so_many_problems_would_decide_it(lost, won):
    needed = check(flipped(50, lost, won)).problems_needed
    statuses = [
        check(flipped(count, round(lost * count / 50), round(won * count / 50))).status
        for count in (needed // 2, needed * 5 // 4)
    ]
    assert (statuses[0], statuses[1] != "inconclusive") == ("inconclusive", True)


@pytest.mark.parametrize(
    ("rise", "rank_rise", "verdict", "status"),
    [(0.04, 0, "recalibrated", "pass"), (0.5, 0, "recalibrated", "inconclusive"), (25, 0.3, "lost", "fail")],
)
def test_a_change_of_confidence_neither_fails_nor_passes_beyond_the_margin(rise, rank_rise, verdict, status):
    change = check(scored_texts(200, [0, rise], np.random.default_rng(0), [0, rank_rise]))
    assert (change.verdict, change.status) == (verdict, status)


def advised(problems, tasks, fall, runs, **settings):
    random = np.random.default_rng(0)
    return [advise({".": with_side_tasks(problems, tasks, fall, random, **settings)}, "target") for _ in range(runs)]


def test_seven_small_unchanged_tasks_rule_out_little_and_pass_nothing():
    found = advised(30, 7, 0, 60)
    assert {each.status for each in found} == {"inconclusive"}
    assert np.mean([each.candidates[0].status == "fail" for each in found]) <= 0.05


def test_with_enough_problems_an_unchanged_model_passes_and_one_at_the_margin_does_not():
    assert np.mean([each.status == "pass" for each in advised(5000, 3, 0, 20)]) >= 0.9
    tied = advised(2000, 1, 0.03, 100, gains=[0] + [0.4] * 8)
    assert np.mean([each.status == "pass" for each in tied]) <= 0.05 + 2 * (0.05 * 0.95 / 100) ** 0.5


def test_a_passing_checkpoint_is_preferred_only_where_it_ties():
    side = shares(np.arange(400)[:, None] < [200, 200, 192], "side")
    for right, step, status in ((298, 1, "pass"), (250, 2, "inconclusive")):
        advice = advise({".": run_of(shares(np.arange(400)[:, None] < [100, right, 300]), side)}, "t")
        assert (advice.choice.step, advice.status) == (step, status)


def test_with_no_clear_gain_no_step_is_named():
    (row,) = tf_train.checkpoint_to_ship(outcomes(np.arange(400)[:, None, None] < [[100], [103]]), "t").itertuples()
    assert (row.step, row.status, row.low <= 0) == (None, "fail", True)
    assert "which outcomes lack" in row.not_checked


def cut_off(right, cut, loops=False):
    """Of 200 problems, the first are right and the last are cut off, at two steps."""
    place, random = np.arange(200)[:, None, None], np.random.default_rng(0)
    table = outcomes(place < np.c_[right], cut_off=place >= 200 - np.c_[cut])
    return table.assign(response=["again and " * 30 if loops else prose(random) for _ in range(400)])


@pytest.mark.parametrize(
    ("table", "verdict", "status"),
    [
        (cut_off([0, 200], [200, 0]), "too close to call", "inconclusive"),
        (cut_off([200, 0], [0, 200]), "too close to call", "inconclusive"),
        (cut_off([200, 0], [0, 200], loops=True), "lost", "fail"),
        (cut_off([0, 200], [200, 0], loops=True), "gained", "pass"),
        (cut_off([200, 100], [0, 50]), "lost", "fail"),
        (cut_off([100, 100], [50, 50]), "held", "pass"),
        (cut_off([0, 0], [200, 200]), "too close to call", "inconclusive"),
        (cut_off([100, 100], [4, 0]), "held", "pass"),
        (cut_off([100, 100], [100, 0]), "too close to call", "inconclusive"),
    ],
)
def test_a_change_that_cut_offs_could_explain_is_no_verdict(table, verdict, status):
    change = check(table)
    assert (change.verdict, change.status) == (verdict, status)
    assert (change.low <= 0 <= change.high) == (verdict in ("held", "too close to call"))
    assert pd.isna(tf_train.checkpoint_to_ship(table, "t").step[0]) == (verdict != "gained")


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        ("I am sorry to hear that", "gained"),
        ('Sure: {"queue"', "too close to call"),
        ("<think>Hm", "too close to call"),
    ],
)
def test_prose_where_json_is_wanted_would_not_come_right_with_more_tokens(response, verdict):
    assert check(cut_off([0, 200], [200, 0]).assign(response=response, reference='{"queue": 1}')).verdict == verdict


def test_answers_that_only_now_fit_the_limit_hide_no_loss_and_add_no_gain():
    place = np.arange(200)[:, None, None]
    masked = outcomes((place < [[100], [0]]) | (place >= [[200], [100]]), cut_off=place >= [[100], [200]])
    assert (check(masked).change, check(masked).verdict) == (0, "too close to call")
    assert check(masked).status == "inconclusive"
    assert tf_train.checkpoint_to_ship(cut_off([50, 200], [100, 0]), "t").gain[0] == pytest.approx(0.25)
