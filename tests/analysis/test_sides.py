"""An ability with several sides is one check, which either side can fail."""

from dataclasses import replace

import numpy as np
import pytest
from simulated import ability_when_decided, shares

from tf_train.analysis.run_series import RunSeries
from tf_train.report.describe import describe


def check(**sides):
    """Each side has 200 problems, of which so many are lost and so many gained. The others stay right."""
    flips = [[1, 0], [0, 1], [1, 1]]
    right = np.vstack([np.repeat(flips, [*counts, 200 - sum(counts)], axis=0) for counts in sides.values()])
    units = [f"{side}/kind-{number}" for side in sides for number in range(200)]
    (found,) = RunSeries([replace(shares(right, "abilities_refusals"), units=units)], 0.03).checks(1).changes
    return found


def test_a_gain_on_one_side_does_not_pay_for_a_loss_on_the_other():
    found = check(decline=(0, 140), help=(80, 0))
    assert (found.task, found.status, found.series.side) == ("abilities_refusals", "fail", "help")
    assert (found.before, found.after) == (1, 0.6)
    assert describe(found).startswith('abilities_refusals (its side "help") fell')


@pytest.mark.parametrize(("lost", "side"), [(0, "help"), (60, "")])
def test_a_member_that_fails_names_the_side_if_only_one_fell(lost, side):
    found = check(decline=(lost, 0), help=(80, 0))
    assert (found.status, found.series.side) == ("fail", side)


def test_a_fall_that_is_spread_over_the_sides_is_not_laid_to_the_one_that_shows_it():
    found = check(first=(30, 0), **dict.fromkeys(["second", "third", "fourth"], (25, 15)))
    assert (found.status, found.series.side, found.change) == ("fail", "", pytest.approx(-60 / 800))


def test_a_member_passes_only_if_no_side_could_hold_a_loss_of_the_margin():
    assert check(decline=(0, 0), help=(1, 0)).status == "pass"
    found = check(decline=(0, 140), help=(20, 10))  # no loss is shown, and one of 6 points is not excluded
    assert (found.status, found.series.side) == ("inconclusive", "help")


@pytest.mark.parametrize(
    ("member", "side", "fall", "status", "least", "most"),
    [
        ("stopping", "", 0, "pass", 0.9, 1),
        ("stopping", "", 0.03, "pass", 0, 0.07),
        ("refusals", "", 0, "fail", 0, 0.02),
        ("refusals", "decline", 0.3, "fail", 0.98, 1),
    ],
)
def test_looking_several_times_keeps_the_error_rates(member, side, fall, status, least, most):
    random = np.random.default_rng(0)
    ends = [ability_when_decided(f"abilities_{member}", side, fall, 0.02, random)[0].status for _ in range(50)]
    assert least <= ends.count(status) / 50 <= most
