"""False alarms, coverage and power, on models whose truth is known. Each simulated run is a task of its own."""

import numpy as np
import pandas as pd
import pytest
import simulated
from simulated import draw, outcomes

from tf_train.analysis.forgetting import forgetting_table
from tf_train.analysis.grid import grids
from tf_train.analysis.phases import phase_table, turns
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.temporal import temporal_tables
from tf_train.config.schema import Report

RUNS = 120
SLACK = 0.03  # for the noise of so few runs. benchmarks/power.py takes more


def simulate(model, problems=30, samples=16, runs=RUNS):
    random = np.random.default_rng(0)
    return list(
        grids(pd.concat(outcomes(draw(model(problems, 9, random), samples, random), task=str(n)) for n in range(runs)))
    )


@pytest.mark.parametrize("model", [simulated.unchanging, simulated.improving])
def test_a_model_that_forgets_nothing_raises_few_alarms(model):
    runs = simulate(model)
    table = pd.concat(map(forgetting_table, runs))
    series = [RunSeries.of_grids([run], 0.03) for run in runs]
    verdicts = pd.concat(phase_table(each, {}, []) for each in series)
    assert (table.peak_drop_low > 0).mean() <= 0.025
    assert (table.excess_low > 0).mean() <= 0.025
    assert (table.forgotten > 0).mean() <= 0.05
    assert (verdicts.verdict == "degraded").mean() <= 0.025 + SLACK
    assert np.mean([next(turns(each)).declined for each in series]) <= 0.05
    truth = np.diff(model(10**6, 2, np.random.default_rng(1)).mean(0))[0]
    assert ((verdicts.low <= truth) & (truth <= verdicts.high)).mean() >= 0.95 - SLACK


def test_the_published_scores_of_a_model_that_never_changes_are_large_and_equal_their_noise_floors():
    table = pd.concat(map(forgetting_table, simulate(simulated.unchanging)))
    assert table.temporal_forgetting.mean() > 0.2
    assert ((table.excess_low <= 0) & (table.excess_high >= 0)).mean() >= 0.95
    assert table.lost.mean() == pytest.approx(table.lost_noise_floor.mean(), abs=0.005)


def test_the_gains_of_temporal_sampling_cover_zero_where_checkpoints_are_alike():
    tables = (temporal_tables(run, Report(max_k=8, max_t=4)).mixed for run in simulate(simulated.unchanging, runs=40))
    table = pd.concat(tables).query("k == 8 and t == 4")
    for gain in ("gain", "gain_over_best"):
        assert ((table[f"{gain}_low"] <= 0) & (table[f"{gain}_high"] >= 0)).mean() >= 0.95


def test_partial_forgetting_is_found_while_other_problems_are_learned():
    table = pd.concat(map(forgetting_table, simulate(simulated.forgetting_while_learning, samples=64, runs=20)))
    assert (table.forgotten > 0).all()
    table = pd.concat(map(forgetting_table, simulate(simulated.forgetting_while_learning, problems=200, runs=20)))
    assert (table.peak_drop_low > 0).all()


def test_a_true_fall_of_four_points_is_seldom_called_stable():
    def falling(problems, steps, random):
        return np.where((random.random((problems, 1)) < 0.04) & (np.arange(steps) > 0), 0.0, 1.0)

    runs = simulate(falling, problems=100, samples=1)
    verdicts = pd.concat(phase_table(RunSeries.of_grids([run], 0.03), {}, []) for run in runs)
    assert (verdicts.verdict == "stable").mean() <= 0.025 + SLACK
