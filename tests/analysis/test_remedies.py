"""Recipes compared at equal gain, and the choice over runs, on simulated runs whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from simulated import run_of, shares

from tf_train.analysis import advice
from tf_train.analysis.equal_gain import Line, Recipe, equal_gain_table
from tf_train.analysis.pairing import pair_runs
from tf_train.analysis.remedies import differing_settings, grouped_by_recipe, on_frontier
from tf_train.run_folder.state import PhaseRecord

STEPS = [0, 1, 2, 3]
LEARNED = np.array([0, 0.5, 0.85, 1])


def simulated_study(random, seeds, seed_noise, loss_factors=(1, 1, 1), paces=(1, 1, 1), problems=60):
    """The verdicts on the recipes after the first. Each run has its own luck, and each seed its own pace and loss."""
    difficulty, exposure, known = random.random(problems), random.gamma(4, 0.25, 24), random.random(100)
    runs, recipes = {}, []

    for number, (factor, pace) in enumerate(zip(loss_factors, paces, strict=True)):
        for seed in range(seeds):
            learned = LEARNED * pace * random.lognormal(0, seed_noise / 3)
            lost = learned * factor * random.lognormal(0, seed_noise)
            right = difficulty[:, None] + random.normal(0, 0.1, (problems, 4)) * (learned > 0) < 0.8 * learned
            kl = exposure[:, None] * lost * random.lognormal(0, 0.2, (24, 1))
            wrong = known[:, None] + random.normal(0, 0.1, (100, 4)) * (lost > 0) > 0.7 - 0.1 * lost
            runs[f"{number} {seed}"] = run_of(shares(right), shares(kl, "drift", "kl"), shares(~wrong, "other"))
        recipes.append(Recipe(str(number), "", [Line(f"{number} {seed}", seed, STEPS) for seed in range(seeds)]))
    return equal_gain_table(pair_runs(runs, runs["0 0"].deciding("t")).runs, recipes).query("recipe != '0'").verdict


@pytest.mark.parametrize("studies", [60, pytest.param(1000, marks=pytest.mark.extended)])
@pytest.mark.parametrize(
    ("seeds", "seed_noise", "paces"), [(1, 0, (1, 1, 1)), (3, 0.3, (1, 1, 1)), (1, 0, (1, 0.6, 0.3))]
)
def test_recipes_that_lose_the_same_at_equal_gain_are_seldom_called_different(studies, seeds, seed_noise, paces):
    random = np.random.default_rng(0)
    alarms = [(simulated_study(random, seeds, seed_noise, paces=paces) != "inconclusive").any() for _ in range(studies)]
    assert np.mean(alarms) <= 0.05 + 2 * (0.05 * 0.95 / studies) ** 0.5


def test_a_quarter_of_the_loss_is_found_with_three_seeds():
    random = np.random.default_rng(0)
    assert np.mean([simulated_study(random, 3, 0.15, (1, 0.25, 1)).iloc[0] == "less" for _ in range(20)]) >= 0.8


def choose(gains, losses):
    return advice.choose(gains, losses, 2, np.zeros(len(losses), bool), np.ones(len(losses), bool))


def test_the_promised_gain_is_that_of_the_choice_on_new_problems():
    random, promised, true, measured, covered = np.random.default_rng(0), [], [], [], []
    chances = np.linspace(0.45, 0.55, 40)
    for _ in range(200):
        gains = (random.random((60, 40)) < chances).astype(float)
        advised, _, (gain, low, high) = choose(gains, random.random(40))
        promised.append(gain)
        true.append(chances[advised])
        covered.append(low <= true[-1] <= high)
        measured.append(gains[:, advised].mean())
    assert np.mean(promised) == pytest.approx(np.mean(true), abs=0.015)
    assert np.mean(measured) > np.mean(true) + 0.07
    assert np.mean(covered) >= 0.92


def test_a_tie_on_few_problems_does_not_advise_learning_less():
    gains = (np.arange(12)[:, None] < [10, 8, 1]).astype(float)
    assert choose(gains, np.array([1, 0.5, 0.1]))[:2] == (0, [1])


def test_the_frontier_is_what_nothing_beats():
    gains, losses = np.random.default_rng(0).integers(-2, 6, (2, 30))
    points = [*zip(gains, losses, strict=True), (0, 0)]
    beaten = [
        any(g >= gain and lost <= loss and (g, lost) != (gain, loss) for g, lost in points) for gain, loss in points
    ]
    assert (~on_frontier(gains, losses)).tolist() == beaten[:-1]


def test_seeds_are_grouped_by_what_the_runs_recorded():
    plain = PhaseRecord("sft", "sft", 0, 10, lr=1e-4, seed=0, data_fingerprint="a")
    some_rows = replace(plain, max_rows=5)
    runs = {
        "plain": [plain, PhaseRecord("blend", "blend", 10, 1, weights=[0.5])],
        "copy": [plain],
        "seed": [replace(plain, seed=1)],
        "edited file": [replace(plain, seed=2, data_fingerprint="b")],
        "some rows": [some_rows],
        "other rows": [replace(some_rows, seed=1, data_fingerprint="c")],
        "imported": [],
        "imported too": [],
    }
    assert [group for group in grouped_by_recipe(runs) if len(group) > 1] == [
        ["plain", "seed"],
        ["some rows", "other rows"],
    ]
    assert differing_settings(runs["edited file"], [plain]) == "the training rows"
    assert differing_settings([replace(plain, verl={"optim.clip": 2})], [plain]) == "verl.optim.clip=2 instead of unset"
