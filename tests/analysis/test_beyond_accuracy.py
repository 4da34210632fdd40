"""Takeovers, causes, partial credit and advice, on made-up results whose truth is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import simulated
from scipy import stats

import tf_train
from tf_train.analysis import causes
from tf_train.analysis.accuracy import lead_table
from tf_train.analysis.advice import advise, ship_table
from tf_train.analysis.causes import cause_of_takeover
from tf_train.analysis.drift import drift_table, responses_by_step, takeover_series
from tf_train.analysis.likelihood import likelihood_table
from tf_train.analysis.losses import Loss, falls
from tf_train.analysis.takeover import SIGNS, risen_signs
from tf_train.analysis.uncertainty import ratio_of_sums

RANDOM = np.random.default_rng(0)
BASE, OTHER = ([simulated.prose(RANDOM) for _ in range(40)] for _ in range(2))


def written(*steps, cut_off=()):
    rows = [
        {"task": "drift", "step": step, "problem_id": str(n), "question": f"Q{n}", "response": text}
        | {"cut_off": step in cut_off, "response_tokens": 9}
        for step, texts in enumerate([BASE, *steps])
        for n, text in enumerate(texts)
    ]
    return list(responses_by_step(pd.DataFrame(rows)))


@pytest.mark.parametrize(
    ("texts", "sign"),
    [
        (OTHER, None),
        (['{"queue": "BILLING"}', *OTHER[1:]], None),
        ([f"Sure! Here is {each}" for each in OTHER[:6]] + OTHER[6:], "open_alike"),
        ([f'{{"summary": "{each}"}}' for each in OTHER[:6]] + OTHER[6:], "structured"),
        (["Billing", "Outage"] * 4 + OTHER[8:], "identical"),
        ([each.split()[0] for each in OTHER], "terse"),
        ([f"As your assistant, {each}" for each in OTHER[:20]] + OTHER[20:], "open_alike"),
        ([f"{each}\nThe answer is {n}." for n, each in enumerate(OTHER)], "end_alike"),
        ([f"{each[:30]} " * 9 for each in OTHER], "repeat"),
        ([f"Subject: {each}" for each in OTHER[:20]] + OTHER[20:], "open_alike"),
        ([f"## {each}" for each in OTHER[:20]] + OTHER[20:], "open_alike"),
        ([f"Arr {each}" for each in OTHER], "open_alike"),
        (["".join(chr(0x4E00 + ord(letter)) for letter in each) for each in OTHER[:8]] + OTHER[8:], "other_script"),
        ([""] * 8 + OTHER[8:], "empty"),
    ],
)
def test_signs_of_a_takeover(texts, sign):
    base, checkpoint = written(texts)
    assert base.risen == []
    assert sign in [each.name for each in checkpoint.risen] if sign else checkpoint.risen == []


def test_a_wordier_model_does_not_run_on():
    before, now = (
        pd.DataFrame({sign.name: False for sign in SIGNS} | {"run_on": np.arange(200) < n}) for n in (100, 160)
    )
    assert risen_signs(now, before) == []


def shipped(*results, target="t"):
    return ship_table(advise({".": simulated.run_of(*results)}, target)).iloc[0]


def likelihoods(*tasks):
    return likelihood_table(simulated.run_of(*tasks), tasks)


def test_a_target_that_is_never_right_is_judged_by_its_likelihood():
    texts = simulated.scored_texts(40, [0, -1], RANDOM)
    advice = shipped(simulated.outcomes(np.zeros((40, 2, 1))), texts)
    assert (advice.step, advice.measure) == (1, "bits_per_byte")


def test_responses_that_were_cut_off_before_are_no_cause():
    before, after = answers(NAMES, True, cut_off=True), answers(NAMES[::-1], False, cut_off=True)
    assert causes.cause_of_fall(before, after).name == causes.WRONG


def test_a_takeover_is_dated_and_never_advised():
    responses = written(OTHER, ['{"a": 1}'] * 20 + OTHER[20:], OTHER, cut_off=[3])
    run = simulated.run_of(
        rate := takeover_series(responses), simulated.scored_texts(40, [0] * 4, RANDOM, task="drift")
    )
    (fall,) = falls(run, run.series["drift", "takeover"], [])
    cause = cause_of_takeover(responses[2])
    assert (Loss.of(run, fall, cause).first_step, cause.name, cause.examples[0].after) == (2, causes.FORMAT, '{"a": 1}')
    assert cause_of_takeover(responses[3]).name == causes.RUN_ON
    assert drift_table(run, responses).takeover.tolist() == [False, False, True, True]

    target = simulated.outcomes(np.arange(40)[:, None, None] < np.array([0, 20, 40, 40])[:, None])
    unchecked = shipped(target)
    assert (unchecked.step, "ordinary prompts" in unchecked.not_checked) == (3, True)
    advice = shipped(target, rate)
    assert (advice.step, advice.ruled_out, advice.checked) == (1, "2 3", "takeover on drift; accuracy on t")
    assert shipped(target, takeover_series([responses[0], *responses[2:]])).step is None


def test_advice_heeds_a_worse_likelihood_and_not_a_recalibrated_one():
    target = simulated.scored_texts(60, [0, -0.2, -0.4, -0.5], RANDOM, task="holdout")
    general = simulated.scored_texts(60, [0, 0.01, 0.3, 0.3], RANDOM, ranks=[0, 0.01, 0, 0.2], task="wiki")
    table = likelihoods(target, general)
    assert table.verdict.tolist()[-2:] == ["recalibrated", "worse"]
    advice = shipped(target, general, target="holdout")
    assert (advice.step, advice.measure) == (2, "bits_per_byte")
    assert advice.gain == pytest.approx(-table.relative_change[2])


def test_with_texts_of_one_size_the_interval_is_students():
    changes = RANDOM.normal(0.3, 1, 12)
    theirs = stats.ttest_1samp(changes, 0)
    expected = changes.mean(), *theirs.confidence_interval(), theirs.pvalue
    assert ratio_of_sums(5 * changes, np.full(12, 5.0)) == pytest.approx(expected)


def test_likelihoods_raise_few_false_alarms():
    tables = [likelihoods(simulated.scored_texts(24, [0, 0], RANDOM)).iloc[1] for _ in range(100)]
    assert sum(row.verdict in ("worse", "better", "recalibrated") for row in tables) <= 8


NAMES = [each.split()[0] for each in BASE]


def answers(responses, correct, **more):
    columns = {"problem_id": list(map(str, range(40))), "question": "Who?", "reference": NAMES, "response": responses}
    return pd.DataFrame(
        columns | {"answer": "x", "correct": correct, "cut_off": False, "choice_log_probs": None} | more
    )


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (answers([f"{n} + 2 = {n + 2}" for n in range(40)], False), causes.FORMAT),
        (answers([f"I believe that {each} is who you mean" for each in NAMES], False), causes.FORM),
        (answers([f"The answer is **{each}**" for each in NAMES], False), causes.FORM),
        (answers(OTHER, False, cut_off=True), causes.RUN_ON),
        (answers(NAMES[::-1], False), causes.WRONG),
        (answers(OTHER, False, answer=None), causes.UNKNOWN),
        (answers(NAMES[::-1], False, cut_off=[True, False] * 20), causes.UNKNOWN),
        (answers(None, False), causes.UNKNOWN),
        (answers(None, False, choice_log_probs=[[0.0]] * 40), causes.UNKNOWN),
        (answers("B", False, choice_log_probs=[[0.0]] * 40), causes.FORMAT),
        (answers(NAMES[::-1], False, choice_log_probs=[[0.0]] * 40), causes.WRONG),
        # A new format in which it is still often right is not the cause.
        (answers([f"It is by {n}" for n in NAMES[:20] + OTHER[20:]], [True] * 20 + [False] * 20), causes.WRONG),
    ],
)
def test_the_likeliest_cause(after, cause):
    assert causes.cause_of_fall(answers(NAMES, True), after).name == cause


def test_the_first_step_at_which_a_fall_is_established():
    run = simulated.run_of(simulated.shares(np.arange(40)[:, None] < [40, 38, 25, 30, 10]))
    assert Loss.of(run, run.whole_run(run.checked[0]), None).first_step == 2


def test_less_diversity_is_a_fall_of_pass_at_k_alone():
    for before, expected in ((0.52, ["Pass@16"]), (0.9, [])):
        chances = np.c_[np.full(60, before), np.arange(60) < 30]
        run = simulated.run_of(simulated.outcomes(simulated.draw(chances, 16, RANDOM)))
        assert [each.series.metric for each in falls(run, run.series["t", "diversity"], [])] == expected


def test_partial_credit_counts_where_right_and_wrong_do_not_move():
    scores = np.stack([before := RANDOM.uniform(0.7, 1, 50), before - 0.15], 1)[..., None]
    outcomes = simulated.outcomes(scores >= 0.5, score=scores).assign(grader="f1")
    assert tf_train.accuracy(outcomes).accuracy.tolist() == pytest.approx([before.mean(), before.mean() - 0.15])
    change = tf_train.phases(outcomes).iloc[0]
    assert (change.verdict, change.change, change.lost) == ("degraded", pytest.approx(-0.15), 0)
    assert tf_train.accuracy(outcomes.drop(columns="grader")).accuracy.tolist() == [1, 1]


def test_the_margin_of_multiple_choice():
    leads = RANDOM.uniform(1, 2, (30, 1)) - [0, 0.5] + RANDOM.normal(0, 0.05, (30, 2))
    outcomes = simulated.outcomes(np.ones((30, 2, 1))).assign(reference="A", grader="acc")
    outcomes["choices"], outcomes["choice_log_probs"] = (
        [["a", "b", "c"]] * 60,
        [[-1, -1 - each, -9] for each in leads.ravel()],
    )
    table = lead_table(simulated.run_of(outcomes))
    assert table.margin.tolist() == pytest.approx(leads.mean(0), abs=1e-5)
    assert table.p_value[1] < 0.001


def test_many_samples_narrow_a_phases_interval_but_do_not_make_it_stable():
    outcomes = simulated.outcomes(correct := simulated.draw(simulated.unchanging(30, 2, RANDOM), 64, RANDOM))
    changes, row = np.diff(correct.mean(2))[:, 0], tf_train.phases(outcomes, margin=0.001).iloc[0]
    reach = stats.t.ppf(0.975, 29) * np.sqrt(changes.var(ddof=1) / 30 + 2 / (64 * 30**2))
    assert (row.low, row.high) == pytest.approx((changes.mean() - reach, changes.mean() + reach))
    assert max(-row.low, row.high) < 0.05
    row = tf_train.phases(outcomes, margin=0.05).iloc[0]
    assert (row.verdict, row.low < -0.05) == ("inconclusive", True)


def test_in_16_bits_a_shift_as_small_as_rounding_is_no_change_however_many_texts_show_it():
    texts = simulated.scored_texts(20_000, [0, 0.008, -0.008, 0.05], np.random.default_rng(1))
    rounded = replace(texts, dtype="bfloat16")
    verdicts = [likelihoods(each).verdict[1:].tolist() for each in (texts, rounded)]
    assert verdicts == [["worse", "better", "worse"], ["stable", "stable", "worse"]]
    assert [(drift_table(simulated.run_of(each), []).kl_low > 0).tolist() for each in (texts, rounded)] == [
        [False, True, False, True],
        [False, False, False, True],
    ]


@pytest.mark.parametrize(
    "form", ["{} or {}? #### {}", "Of {} and {}, it is \\boxed{{{}}}", "{} met {}. The answer is {}."]
)
def test_a_reference_in_the_working_before_another_answer_is_no_fault_of_form(form):
    before = answers([form.format(one, other, one) for one, other in zip(NAMES, NAMES[::-1], strict=True)], True)
    after = answers([form.format(one, other, other) for one, other in zip(NAMES, NAMES[::-1], strict=True)], False)
    assert causes.cause_of_fall(before, after).name == causes.WRONG
