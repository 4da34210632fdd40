import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from simulated import draw, outcomes

import tf_train
from tf_train.analysis.uncertainty import holm, sign_flip_p

PHASES = ["base", "math", "recovery"]


def counts(task, right, problems=400, phases=PHASES):
    """The first so many problems are right at each step."""
    return outcomes(np.arange(problems)[:, None, None] < np.array(right)[:, None], phases, task)


@given(st.lists(st.tuples(st.integers(-4, 4), st.sampled_from([4, 6])), min_size=1, max_size=9))
def test_the_sign_flip_test_equals_enumeration(fractions):
    changes = np.array([above / below for above, below in fractions])
    sums = np.abs(np.array(list(itertools.product((1, -1), repeat=len(changes)))) @ changes)
    assert sign_flip_p(changes) == pytest.approx((sums >= abs(changes.sum()) - 1e-9).mean())


def test_single_outcomes_get_mcnemars_exact_test_and_holms_correction():
    assert sign_flip_p(np.array([1] * 400 + [-1] * 450 + [0] * 9)) == pytest.approx(binomtest(400, 850).pvalue)
    assert holm([0.04, 0.01, 0.03]).tolist() == pytest.approx([0.06, 0.03, 0.06])


def test_verdicts_recovery_and_selectivity():
    curves = {"arc": [240, 140, 220], "gsm8k": [40, 200, 160], "swag": [200, 200, 200]}
    frame = pd.concat([*(counts(task, right) for task, right in curves.items()), counts("tiny", [5, 5, 5], 10)])
    table = tf_train.phases(frame).set_index(["phase", "task"])
    assert table.verdict["math"].tolist() == ["degraded", "improved", "stable", "inconclusive"]
    assert table.problems_needed["math", "tiny"] == 3 / 0.03, "the rule of three"
    assert table.backward_transfer["math", "gsm8k"] == pytest.approx(-0.1)
    pairs = tf_train.selective_degradation(frame).query("phase == 'math'").set_index("other")
    assert pairs.selective.to_dict() == {"swag": True, "tiny": False}
    back = tf_train.recovery(frame, control=counts("arc", [240, 260], phases=["base", "recovery"])).set_index("task")
    assert back[["measure", "value"]].values.tolist() == [["recovered_share", pytest.approx(0.8)], ["gain_kept", 0.75]]
    assert back.loc["arc", ["control_after", "against_control"]].tolist() == pytest.approx([0.65, -0.1])
    other = pd.concat([counts("arc", [240, 240, 240]), counts("gsm8k", [40, 200, 195])])
    agreement = tf_train.verdict_agreement({"a": frame, "b": other}).query("phase == 'math'")
    assert agreement.agreement.tolist() == ["disagree", "agree"]


def test_a_curve_with_no_labels_gives_its_decline_and_rebound():
    frame = counts("t", [200, 240, 180, 120, 190, 200], phases=None)
    assert tf_train.phases(frame)[["from_step", "to_step", "verdict"]].values.tolist() == [[0, 5, "stable"]]
    row = tf_train.turning_points(frame).iloc[0]
    assert row[["peak_step", "trough_step", "rebound_step", "declined", "rebounded"]].tolist() == [1, 3, 5, True, True]


def test_lost_problems_that_return_only_because_they_are_near_do_not_count():
    """Recovery adds the same to every margin, and remembers nothing of the baseline."""
    random = np.random.default_rng(0)
    before = random.normal(-0.5, 1, 2000)
    margins = np.stack([before + random.normal(0.7, 0.5, 2000), before, before + random.normal(0.6, 0.5, 2000)], 1)
    frame = outcomes(margins[..., None] > 0, PHASES).assign(reference="A", grader="acc", choices=[["x", "y"]] * 6000)
    row = tf_train.recovery(frame.assign(choice_log_probs=[[each, 0.0] for each in margins.ravel()])).iloc[0]
    assert (row.matched_on, row.return_rate_lost - row.return_rate_others > 0.3) == ("margin", True)
    assert row.return_low < 0 < row.return_high
    margins[:, 2] = margins[:, 0] + random.normal(0, 0.2, 2000)
    frame = frame.assign(correct=margins.ravel() > 0, choice_log_probs=[[each, 0.0] for each in margins.ravel()])
    assert tf_train.recovery(frame).return_low[0] > 0.4


def test_a_blend_is_compared_with_the_last_trained_checkpoint():
    frame = counts("t", [300, 100, 250, 120], phases=["base", "math", "mix", "more"])
    frame["kind"] = frame.step.map({0: "base", 1: "trained", 2: "blend", 3: "trained"})
    assert tf_train.phases(frame)[["from_step", "to_step"]].values.tolist() == [[0, 1], [1, 2], [1, 3]]


def test_the_recovered_shares_interval_covers():
    random = np.random.default_rng(0)
    runs = (outcomes(draw(np.tile([0.7, 0.3, 0.6], (150, 1)), 1, random), PHASES, str(run)) for run in range(150))
    table = tf_train.recovery(pd.concat(runs))
    assert len(table) > 140
    assert ((table.low < 0.75) & (table.high > 0.75)).mean() > 0.92


def test_a_task_that_lacks_the_end_of_one_phase_has_no_verdict_for_the_next():
    frame = pd.concat([counts("arc", [320, 0, 240]).query("step != 1"), counts("gsm8k", [40, 200, 200])])
    assert tf_train.phases(frame).task.tolist() == ["gsm8k"] * 2
