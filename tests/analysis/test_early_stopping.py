"""When eval.until_decided stops, on models whose truth is known. benchmarks/until_decided.py has the full rates."""

import numpy as np
import pytest
import simulated
from scipy import stats

from tf_train.analysis import early_stopping
from tf_train.analysis.advice import advise
from tf_train.analysis.early_stopping import look_sizes


def undecided(correct, target=None):
    run = simulated.run_of(simulated.outcomes(correct), is_partial=True)
    return bool(early_stopping.undecided(run, target and advise({".": run}, target)))


@pytest.mark.parametrize(("fall", "verdict", "status"), [(0, "held", "pass"), (0.08, "lost", "fail")])
def test_a_fifth_of_a_large_task_decides_it(fall, verdict, status):
    random = np.random.default_rng(0)
    changes = [simulated.accuracy_when_decided(simulated.flipping(10_000, fall, random)) for _ in range(8)]
    assert {(each.verdict, each.status) for each in changes} == {(verdict, status)}
    assert np.mean([each.series.count for each in changes]) < 2000


@pytest.mark.parametrize(
    ("rise", "rank_rise", "verdict"), [(0, 0, "held"), (0.2, 0.2, "lost"), (0.2, 0, "recalibrated")]
)
def test_a_few_texts_decide_a_likelihood(rise, rank_rise, verdict):
    task = simulated.scored_texts(1000, [0, rise], np.random.default_rng(0), [0, rank_rise])
    change = simulated.likelihood_when_decided(task)
    assert (change.verdict, change.series.count <= 100) == (verdict, True)


def test_an_early_look_has_a_higher_bar_than_the_whole_task():
    correct = np.ones((250, 2), bool)
    correct[:14, 1], correct[14:17, 0] = False, False
    plain, early = (
        simulated.run_of(simulated.shares(correct), is_partial=each).checks(1).changes[0] for each in (False, True)
    )
    assert plain.p_value == pytest.approx(stats.binomtest(3, 17).pvalue)
    assert (plain.verdict, early.verdict) == ("lost", "too close to call")
    assert (early.change - early.low) / (plain.change - plain.low) == pytest.approx(
        stats.t.ppf(0.99, 249) / stats.t.ppf(0.975, 249)
    )


def test_a_checkpoint_near_the_margin_is_waited_for_though_the_last_has_its_verdict():
    correct = np.ones((250, 3, 1), bool)
    correct[:100, 2] = False
    assert not undecided(correct)
    correct[:8, 1] = False
    assert undecided(correct)


def test_the_target_goes_on_while_another_checkpoint_may_be_clearly_better():
    correct = np.zeros((250, 3, 1), bool)
    correct[:100, 1], correct[50:152, 2] = True, True
    assert not undecided(correct)
    assert undecided(correct, target="t")


def test_one_model_alone_has_no_verdict_to_decide():
    assert undecided(np.ones((250, 1, 1), bool))


@pytest.mark.parametrize("problems", [1, 250, 312, 313, 1319, 14_042, 10**6])
def test_looks_are_few_and_end_with_the_whole_task(problems):
    sizes = look_sizes(problems, 250)
    assert (sizes[-1], sorted(set(sizes))) == (problems, sizes)
    assert len(sizes) <= 40
    assert (len(sizes) == 1) == (problems <= 312)
