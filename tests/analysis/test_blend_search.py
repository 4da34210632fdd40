"""The search for a blend, on made-up models whose loss and whose gain each end at a known weight."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from simulated import outcomes

from tf_train.analysis.early_stopping import is_cure, next_weight
from tf_train.analysis.grid import grids
from tf_train.analysis.run_series import RunSeries

SHARES = st.floats(0.04, 0.96)


def searched(harmless_from, useful_up_to):
    tried = {}
    while True:
        weights = np.array([1, 0, *tried.values()])  # step 0 is the base, and step 1 the fine-tune
        right = {"target": weights <= useful_up_to, "side": weights >= harmless_from}
        tables = [outcomes(np.tile(each, (200, 1))[..., None], task=task) for task, each in right.items()]
        run = RunSeries.of_grids([grid for table in tables for grid in grids(table)], 0.03)
        if len(tried) == 5 or not (weight := next_weight(run, "target", 1, tried)):
            return tried, [tried[step] for step in tried if is_cure(run, "target", 1, step)]
        tried[2 + len(tried)] = weight


@given(SHARES, SHARES)
def test_it_finds_a_cure_wherever_a_grid_of_31_weights_has_one(harmless_from, useful_up_to):
    tried, cures = searched(harmless_from, useful_up_to)
    on_the_grid = [n / 32 for n in range(1, 32) if harmless_from <= n / 32 <= useful_up_to]
    assert bool(cures) == bool(on_the_grid)
    assert cures in ([], [*tried.values()][-1:]), "it stops at the first"
    assert set(cures) <= set(on_the_grid)


def test_a_blend_that_fails_and_has_lost_the_gain_ends_it():
    assert searched(harmless_from=0.9, useful_up_to=0.6) == ({2: 0.5, 3: 0.75}, [])
