"""Against full enumeration of every way to draw the samples."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from simulated import draw, outcomes

import tf_train

SPELLINGS = {"half": ["0.5", r"\frac12"], "two": ["2"], "three": ["3"], None: [None]}


def random_case(seed):
    random, rows = np.random.default_rng(seed), []
    for problem, step in itertools.product(range(3), range(4)):
        for _ in range(random.integers(2, 5)):
            value = random.choice(list(SPELLINGS))
            row = {"problem_id": problem, "step": step, "value": value, "answer": random.choice(SPELLINGS[value])}
            rows.append(row | {"correct": value == "half", "reward": random.integers(0, [2, 4, 50][seed % 3])})
    return rows


def vote(drawn, paper):
    if paper:
        winner = Counter(each["answer"] for each in drawn).most_common(1)[0][0]
        return winner in SPELLINGS["half"]
    votes = Counter(each["value"] for each in drawn if each["value"])
    leaders = [value for value in votes if votes[value] == max(votes.values())]
    return leaders.count("half") / max(len(leaders), 1)


def enumerated(rows, k, t, paper=False):
    values = []
    for problem in range(3):
        pools = [[r for r in rows if (r["problem_id"], r["step"]) == (problem, 3 - turn)] for turn in range(t)]
        choose = itertools.permutations if paper else itertools.combinations
        ways = [list(choose(pool, len(range(turn, k, t)))) for turn, pool in enumerate(pools)]
        if not all(ways):
            return None
        scores = []
        for drawn in (sum(way, ()) for way in itertools.product(*ways)):
            best = [each["correct"] for each in drawn if each["reward"] == max(r["reward"] for r in drawn)]
            scores.append([any(each["correct"] for each in drawn), vote(drawn, paper), sum(best) / len(best)])
        values.append(np.mean(scores, 0))
    return dict(zip(("pass", "maj", "bon"), np.mean(values, 0), strict=True))


@pytest.mark.parametrize("seed", range(9))
def test_every_k_and_t(seed):
    rows, paper = random_case(seed), seed >= 6
    table = tf_train.temporal_sampling(pd.DataFrame(rows), conventions="paper" if paper else "ours")
    ours = table.set_index(["k", "t", "metric"]).value.to_dict()
    for k, t in itertools.product(range(1, 13), (1, 2, 3)):
        for metric, value in (enumerated(rows, k, t, paper) or {}).items():
            assert ours.pop((k, t, metric)) == pytest.approx(value, abs=0.005 if metric == "maj" else 1e-12)
    assert ours == {}, "a value that is not defined has no row"


def test_the_example_of_the_method():
    correct = np.arange(4) < np.array([[[4], [2], [1]]])
    table = tf_train.temporal_sampling(outcomes(correct)).set_index(["k", "t"])
    assert (table.value[3, 2], set(table.metric), table.steps[3, 2]) == (0.75, {"pass"}, "2 1")
    assert tf_train.temporal_sampling(outcomes(correct), include_base=True).set_index(["k", "t"]).value[3, 3] == 1


def test_with_equal_rewards_the_best_of_64_is_a_sample_at_random():
    correct = np.random.default_rng(0).random((5, 9, 64)) < 0.3
    table = tf_train.temporal_sampling(outcomes(correct, reward=np.zeros(correct.size))).set_index(["metric", "k", "t"])
    assert table.value["bon", 64, 8] == pytest.approx(correct[:, 1:].mean(), abs=1e-9)
    assert table.value["bon", 64, 1] == pytest.approx(correct[:, 8].mean(), abs=1e-9)


def test_a_poor_last_checkpoint_is_no_case_for_mixing():
    chances = np.tile([0.0, 0.3, 0.3, 0.02], (200, 1))
    row = (
        tf_train.temporal_sampling(outcomes(draw(chances, 8, np.random.default_rng(0)))).set_index(["k", "t"]).loc[6, 3]
    )
    assert row.gain_low > 0.5
    assert row.gain_over_best_high < 0


def test_advice_finds_the_checkpoints_that_complement_each_other():
    chances = np.full((120, 7), 0.02)
    chances[:60, 2], chances[60:, 5], chances[:30, 6] = 0.9, 0.9, 0.9
    row = tf_train.checkpoints_to_keep(outcomes(draw(chances, 8, np.random.default_rng(0)))).set_index("keep").loc[2]
    assert (row.steps, row.k, row.low > 0.5) == ("5 2", 8, True)


def test_the_promised_gain_is_not_the_luck_of_the_choice():
    random, kept, shipped = np.random.default_rng(0), [], []
    for _ in range(40):
        frame = outcomes(draw(np.full((40, 17), 0.5), 1, random))
        kept.append(tf_train.checkpoints_to_keep(frame, budget=1)["pass"][0])
        shipped.append(
            tf_train.checkpoint_to_ship(frame, "t").get("gain", [np.nan])[0] + frame.correct[frame.step == 0].mean()
        )
    assert [np.mean(kept), np.nanmean(shipped)] == pytest.approx([0.5, 0.5], abs=0.04)  # the best of 16 shows 0.64


def test_the_checkpoint_to_ship_keeps_the_other_tasks():
    def run(other):
        curves = {"target": [10, 40, 60, 90], "other": other}
        return pd.concat(
            outcomes(np.arange(100)[:, None, None] < np.array(c)[:, None], task=t) for t, c in curves.items()
        )

    row = tf_train.checkpoint_to_ship(run([80, 80, 77, 60]), "target").iloc[0]
    assert (row.step, row.gain, row.worst_change) == (2, pytest.approx(0.5), pytest.approx(-0.03))
    assert pd.isna(tf_train.checkpoint_to_ship(run([80, 70, 70, 60]), "target").step[0])


def test_a_vote_takes_no_verdict_from_a_checkpoint_that_it_did_not_draw():
    table = tf_train.temporal_sampling(outcomes([[[False] * 2, [True] * 2, [False] * 2]], answer=["7"] * 6))
    assert table.query("metric == 'maj' and t == 1").value.tolist() == [0, 0]


def test_answers_that_were_not_recorded_are_not_unanswered():
    frame = outcomes([[[True], [True], [False]], [[True], [False], [True]]], answer=["1", "1", None, "1", "2", None])
    assert set(tf_train.temporal_sampling(frame).metric) == {"pass"}
    assert np.isnan(tf_train.forgetting(frame).lost_no_answer[0])
