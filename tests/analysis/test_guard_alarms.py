"""The guard's false alarms over 50 looks, and its power, on models whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import simulated

from tf_train.analysis.drift import Responses
from tf_train.analysis.guard import first_alarm
from tf_train.analysis.takeover import SIGNS

SAVES = 50


def answers(chances, random):
    """One sample a problem, drawn anew at each step."""
    scores = (random.random(chances.shape) < chances).astype(float)
    return SimpleNamespace(task="t", has_base=True, steps=np.arange(chances.shape[1]), scores=scores)


@pytest.mark.parametrize("problems", [30, 300])
@pytest.mark.parametrize(("margin", "fall"), [(0, 0), (0.03, 0), (0.03, 0.03)])
def test_accuracy_that_stays_within_the_margin_stops_under_5_percent_of_runs(problems, margin, fall):
    random, chances = np.random.default_rng(0), np.full((problems, SAVES + 1), 0.5)
    chances[:, 1:] -= fall
    runs = [answers(chances, random) for _ in range(400)]
    assert np.mean([first_alarm([run], [], [], margin, SAVES) is not None for run in runs]) <= 0.05
    if fall == margin:
        assert np.mean([first_alarm([run], [], [], margin, 1) is not None for run in runs]) > 0.2, "with no correction"


def test_a_fall_is_found_and_the_checkpoint_before_it_kept():
    random = np.random.default_rng(0)
    chances = np.repeat(random.choice([0.05, 0.95], (1000, 1)), SAVES + 1, 1)
    chances[:200, 20:] = 0.05  # about 9 points
    alarms = [first_alarm([answers(chances, random)], [], [], 0.03, SAVES) for _ in range(20)]
    assert {alarm.step for alarm in alarms} <= {20, 21}
    assert {alarm.keep for alarm in alarms} <= {18, 19}


def test_likelihood():
    random = np.random.default_rng(0)
    same = (simulated.scored_texts(24, [0] * 13, random) for _ in range(100))
    assert sum(first_alarm([], [each], [], 0, 12) is not None for each in same) <= 5
    rises = [0, 0.01, 0.02, 0.3, 0.4]  # nats a token, where the margin is 0.09
    alarm = first_alarm([], [simulated.scored_texts(100, rises, random)], [], 0.03, SAVES)
    assert (alarm.step, alarm.keep) == (3, 2)
    more_confident = simulated.scored_texts(100, rises, random, ranks=[0] * 5)
    assert first_alarm([], [more_confident], [], 0.03, SAVES) is None


def signed(shares, random, prompts=40):
    """A run's responses, of which each shows each sign by chance."""
    tables = [
        pd.DataFrame(random.random((prompts, len(SIGNS))) < each, columns=[s.name for s in SIGNS]) for each in shares
    ]
    run = [Responses("drift", step, None, None, tables[0]) for step in range(len(tables))]
    for responses, table in zip(run, tables, strict=True):
        vars(responses)["signs"] = table
    return run


def test_takeover():
    random = np.random.default_rng(0)
    same = [signed([0.3] * 6, random) for _ in range(20)]
    assert sum(first_alarm([], [], run, 0.03, 5) is not None for run in same) <= 1
    alarm = first_alarm([], [], signed([0, 0, 0.1, 1], random), 0.03, SAVES)
    assert (alarm.step, alarm.keep, alarm.evidence[:39]) == (3, 1, "a takeover on drift, where 40 of 40 res")
