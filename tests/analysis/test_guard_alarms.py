"""The guard's false alarms over 50 looks, and its power, on models whose truth is known."""

import numpy as np
import pytest
import simulated

from tf_train.analysis.early_stopping import first_alarm

SAVES = 50


def alarm(results, looks=SAVES, margin=0.03):
    """The step of the loss and the step to keep, or None."""
    run = simulated.run_of(results, margin=margin)
    found = first_alarm(run, list(run.timeline)[1:], looks)
    return found and (found[0].step, found[1])


def answers(chances, random):
    """One sample a problem, drawn anew at each step."""
    return simulated.shares(random.random(chances.shape) < chances)


@pytest.mark.parametrize("problems", [30, 300])
def test_accuracy_that_never_changes_stops_under_5_percent_of_runs_even_with_no_margin(problems):
    random = np.random.default_rng(0)
    runs = [answers(np.full((problems, SAVES + 1), 0.5), random) for _ in range(100)]
    assert np.mean([alarm(run, margin=0) is not None for run in runs]) <= 0.05
    assert np.mean([alarm(run, 1, margin=0) is not None for run in runs]) > 0.15, "with no correction"


def test_a_fall_is_found_and_the_checkpoint_before_it_kept():
    random = np.random.default_rng(0)
    chances = np.repeat(random.choice([0.05, 0.95], (1000, 1)), SAVES + 1, 1)
    chances[:200, 20:] = 0.05  # about 9 points
    assert {alarm(answers(chances, random)) for _ in range(20)} <= {(20, 19), (20, 18)}


def test_likelihood():
    random = np.random.default_rng(0)
    same = (simulated.scored_texts(24, [0] * 13, random) for _ in range(100))
    assert sum(alarm(each, 12, margin=0) is not None for each in same) <= 5
    rises = [0, 0.01, 0.02, 0.3, 0.4]  # nats a token, where the margin is 0.09
    assert alarm(simulated.scored_texts(100, rises, random)) == (3, 2)
    assert alarm(simulated.scored_texts(100, rises, random, ranks=[0] * 5)) is None


def test_a_takeover_needs_more_prompts_than_at_a_single_look():
    """The sign test's p is 2 / 2**n, and 50 looks take it under 5% from 11 prompts on."""
    rate = simulated.shares(np.arange(40)[:, None] < [0, 0, 10, 11], "drift", "takeover")
    assert (alarm(rate), alarm(rate, 1)) == ((3, 1), (2, 1))
