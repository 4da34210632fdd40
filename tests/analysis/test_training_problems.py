from itertools import combinations

import numpy as np
import pytest
from scipy.stats import fisher_exact

from tf_train.analysis.forgetting import lost_by_luck, training_problem_table
from tf_train.results.rollouts import RolloutStore, StepTally
from tf_train.run_folder.folder import RunFolder


def tallies_of(right, samples=8):
    """`right` is problems by visits."""
    names = [f"p{number}" for number in range(len(right))]
    return [StepTally(step, samples, names, list(own)) for step, own in enumerate(zip(*right, strict=True), 1)]


def test_a_problem_is_lost_if_it_was_solved_and_then_never():
    tallies = [*tallies_of([[0, 8, 0], [8, 8, 1], [3, 3, 0], [0, 4, 0]]), StepTally(4, 8, ["once"], [8])]
    table = training_problem_table(tallies).set_index("problem_id")
    assert table.lost.to_dict() == {"p0": True, "p1": False, "p2": False, "p3": True}
    assert table.loc["p0", ["peak", "peak_step", "final", "final_step"]].tolist() == [1, 2, 0, 3]
    # Two earlier visits could have been the best, and it is the clearest of four problems.
    assert table.p_value["p0"] == pytest.approx(fisher_exact([[8, 0], [0, 8]], "greater").pvalue * 2 * 4)


@pytest.mark.parametrize("right", range(11))
def test_luck_equals_a_count_of_every_deal(right):
    visits = [range(4), range(4, 7), range(7, 10)]
    deals = [[len({*deal} & {*visit}) for visit in visits] for deal in combinations(range(10), right)]
    expected = np.mean([(first >= 2 or second >= 2) and not last for first, second, last in deals])
    assert lost_by_luck(right, (4, 3, 3)) == pytest.approx(expected, abs=0.015)


def test_a_model_that_never_changes_loses_what_luck_gives_and_real_losses_stand_out():
    random = np.random.default_rng(0)
    right = random.binomial(8, random.uniform(0, 0.6, (3000, 1)), (3000, 6))
    table = training_problem_table(tallies_of(right))
    assert table.lost.sum() == pytest.approx(table.lost_by_luck.sum(), rel=0.25) and not table.forgotten.any()
    right[:100] = [8, 8, 8, 8, 8, 0]
    table = training_problem_table(tallies_of(right))
    assert {f"p{number}" for number in range(100)} <= set(table[table.forgotten].problem_id)
    assert table.forgotten.sum() <= 105


def test_a_reward_that_does_not_say_what_is_right_gives_no_table():
    assert training_problem_table([*tallies_of([[8, 0]]), StepTally(3, 8, ["p0"], None)]).empty


def test_a_crash_leaves_no_step_twice_and_spoils_none(tmp_path):
    run = RunFolder(tmp_path)
    run.rollouts.mkdir()
    store, (first, second, third) = RolloutStore(run, "rl"), tallies_of([[1, 2, 3]])
    for tally in (first, StepTally(2, 8, ["p0"], [7]), third):
        store.append(tally)
    with (run.rollouts / "rl.jsonl").open("a") as file:
        file.write('\n{"step": 4, "sam')
    store.append(second)
    assert store.tallies([1, 2]) == [first, second]
