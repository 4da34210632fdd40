"""What each recipe loses at the same gain as the plain one. Learning less always forgets less."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from tf_train.analysis.advice import GAIN_TO_KEEP
from tf_train.analysis.change import FAIL
from tf_train.analysis.pairing import GAIN, GainAndLoss
from tf_train.analysis.series import Series
from tf_train.analysis.uncertainty import LEVEL, benjamini_hochberg

LOSS_TO_ALLOW = 0.25
_RESAMPLES = 400
Curves = Mapping[tuple[str, str], np.ndarray]  # by run and measure, resamples by steps. Row 0 is as measured


@dataclass(frozen=True)
class Line:
    """A way from the base to a fine-tuned model: a run's trained steps, or its blends from the weakest on.

    Phases that a recipe adds after the plain one's lead back toward the base, so they count from their last step on.
    """

    run: str
    seed: int | None
    steps: list[int]  # the first is 0


@dataclass(frozen=True)
class Recipe:
    name: str
    settings: str  # those that differ from the plain recipe's
    lines: list[Line]  # one for each seed


def final_estimate(runs: Mapping[str, GainAndLoss], lines: Sequence[Line], measure: str = GAIN) -> np.ndarray:
    """The gain or a loss at the last trained step, and its bounds. Each is a mean over the seeds, or NaN with none."""
    return np.mean([runs[line.run].estimate(measure, line.steps[-1]) for line in lines] or [np.full(3, np.nan)], 0)


def equal_gain_table(runs: Mapping[str, GainAndLoss], recipes: Sequence[Recipe]) -> pd.DataFrame:
    """A row for each recipe and measure of loss. The first recipe is the plain one, which must have a clear gain."""
    plain, first = recipes[0], next(iter(runs.values()))
    if not first.losses or not final_estimate(runs, plain.lines)[1] > 0:
        return pd.DataFrame()
    curves = _resampled(runs)
    table = pd.DataFrame([row for recipe in recipes for row in _rows(runs, curves, recipe, plain)])
    tested = table["p_value"].notna()
    # The measures of one recipe mostly rise together, and Bonferroni's correction would count each as a new chance.
    by_recipe = table[tested].groupby("recipe")["p_value"]
    corrected = by_recipe.transform(lambda own: benjamini_hochberg(own.to_numpy())) * by_recipe.ngroups
    table["p_value"] = corrected.clip(upper=1)
    direction = np.where(table.pop("statistic") < 0, "less", "more")
    table["verdict"] = np.where(table["p_value"] < LEVEL, direction, np.where(tested, "inconclusive", ""))
    return table


def _resampled(runs: Mapping[str, GainAndLoss]) -> Curves:
    """A bootstrap over each task's problems. Every run gets the same draws, which is what pairs them."""
    chance, first, by_task = np.random.default_rng(0), next(iter(runs.values())), defaultdict(list)
    for column in (GAIN, *first.losses):
        for number, task in enumerate(first.series(column)):
            count = len(task.values)
            draws = np.vstack([np.ones(count), chance.multinomial(count, np.full(count, 1 / count), _RESAMPLES)])
            for name, run in runs.items():
                gains, sizes = (series := run.series(column)[number]).gains()
                curves = draws @ gains[:, [series.place[step] for step in run.steps]] / (draws @ sizes)[:, None]
                by_task[name, column].append(curves if column == GAIN else 0.0 - curves)
    return {key: np.mean(tasks, 0) for key, tasks in by_task.items()}


def _seed_pairs(recipe: Recipe, plain: Recipe) -> list[tuple[Line, Line]]:
    """Equal seeds first, then the rest in their order. No plain run stands twice."""
    same = [(ours, theirs) for ours in recipe.lines for theirs in plain.lines if ours.seed == theirs.seed]
    seeds = {ours.seed for ours, _ in same}
    ours, theirs = ([line for line in each.lines if line.seed not in seeds] for each in (recipe, plain))
    return [*same, *zip(ours, theirs, strict=False)]


def _rows(
    runs: Mapping[str, GainAndLoss], curves: Curves, recipe: Recipe, plain: Recipe
) -> Iterator[dict[str, object]]:
    def along(line: Line, measure: str) -> np.ndarray:
        return curves[line.run, measure][:, list(map(runs[line.run].steps.index, line.steps))]

    def at_levels(lines: Sequence[Line], measure: str) -> np.ndarray:
        pairs = zip(lines, levels, strict=True)
        return np.array([_loss_at(along(line, GAIN), along(line, measure), level) for line, level in pairs])

    def ruled_out(steps: Sequence[int]) -> int:
        return sum(runs[line.run].run.checks(at).status == FAIL for line, at in zip(ours, steps, strict=True))

    ours, theirs = zip(*_seed_pairs(recipe, plain), strict=True)
    plain_gains = np.array([along(line, GAIN)[:, -1] for line in theirs])  # seeds by resamples, as all below
    best_gains = np.array([along(line, GAIN).max(1) for line in ours])
    # A recipe that falls short is compared where it gets to, with the plain one stopped there.
    levels = np.clip(GAIN_TO_KEEP * plain_gains, 0, best_gains)
    steps = [line.steps[_first_reaching(along(line, GAIN), level)[0]] for line, level in zip(ours, levels, strict=True)]
    first = next(iter(runs.values()))
    finals = {name: final_estimate(runs, theirs, name) for name in first.losses}
    clear = {name: final for name, (final, low, _) in finals.items() if low > 0}
    best = [_least_loss(runs[line.run], line, level, clear) for line, level in zip(ours, levels[:, 0], strict=True)]
    about = {
        "recipe": recipe.name,
        "settings": recipe.settings,
        "seeds": len(ours),
        "seeds_reaching": int((best_gains[:, 0] >= GAIN_TO_KEEP * plain_gains[:, 0] - 1e-12).sum()),
        "gain": levels[:, 0].mean(),
        "gain_share": levels[:, 0].mean() / plain_gains[:, 0].mean(),
        "steps": " ".join(map(str, steps)),
        "seeds_at_first_step": sum([at] == line.steps[1:2] for line, at in zip(ours, steps, strict=True)),
        "seeds_ruled_out": ruled_out(steps),
        "best_steps": " ".join(map(str, best)),
        "best_ruled_out": ruled_out(best),
    }
    for measure, (final, final_low, final_high) in finals.items():
        losses, plain_losses = at_levels(ours, measure), at_levels(theirs, measure)
        least = np.mean([runs[line.run].estimate(measure, at)[0] for line, at in zip(ours, best, strict=True)])
        low, high = np.quantile(losses.mean(0), [LEVEL / 2, 1 - LEVEL / 2])
        statistic = p_value = math.nan
        if recipe is not plain and levels[:, 0].max() > 0:
            noise = (final_high - final_low) / 2
            statistic, p_value = _test(losses, plain_losses, noise, first.target, first.losses[measure])
        yield about | {
            "measure": measure,
            "loss": losses[:, 0].mean(),
            "low": low,
            "high": high,
            "seed_min": losses[:, 0].min() if len(ours) > 1 else math.nan,
            "seed_max": losses[:, 0].max() if len(ours) > 1 else math.nan,
            "plain_loss": plain_losses[:, 0].mean(),
            "plain_final_loss": final,
            "loss_share": losses[:, 0].mean() / final if final_low > 0 else math.nan,
            "best_loss_share": least / final if final_low > 0 else math.nan,
            "seeds_with_less": int((losses[:, 0] < plain_losses[:, 0]).sum()),
            "statistic": statistic,
            "p_value": p_value,
        }


def _least_loss(run: GainAndLoss, line: Line, level: float, plain_losses: Mapping[str, float]) -> int:
    """Of the saved checkpoints that have that gain, the one whose worst share of the plain losses is least."""
    return min(
        (step for step in line.steps if run.estimate(GAIN, step)[0] >= level - 1e-9),
        key=lambda step: np.max([run.estimate(name, step)[0] / loss for name, loss in plain_losses.items()] or [0]),
    )


def _first_reaching(gains: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return (gains >= levels[:, None] - 1e-12).argmax(1)


def _loss_at(gains: np.ndarray, losses: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each row: the loss where the gain first reaches its level, on a straight line between two checkpoints."""
    rows, after = np.arange(len(gains)), _first_reaching(gains, levels)
    before = np.maximum(after - 1, 0)
    rise = gains[rows, after] - gains[rows, before]
    share = np.divide(levels - gains[rows, before], rise, out=np.zeros(len(rows)), where=rise > 0)
    return losses[rows, before] + share * (losses[rows, after] - losses[rows, before])


def _test(
    losses: np.ndarray, plain_losses: np.ndarray, noise: float, gain: Series, tasks: Sequence[Series]
) -> tuple[float, float]:
    """A t-test whose variance is that over problems plus, with several seeds, that over seeds.

    Larger losses vary more, so those that stand above the `noise` of measuring them are compared by their ratio.
    """
    noise = noise or float(losses.mean(0).std())  # a plain run that has not moved shows none
    if not 0 < noise < math.inf:
        return 0.0, 1.0
    ours, theirs, seeds = np.arcsinh(losses / noise), np.arcsinh(plain_losses / noise), len(losses)
    differences = (ours - theirs).mean(0)
    padding = sum(2 * each.is_share / each.count**2 for each in tasks) / len(tasks) ** 2
    padding /= noise**2 + ((losses[:, 0].mean() + plain_losses[:, 0].mean()) / 2) ** 2  # by the slope of arcsinh
    problems = min(sizes.sum() ** 2 / (sizes**2).sum() for _, sizes in map(Series.gains, (gain, *tasks)))  # Kish's
    parts = [(differences[1:].var() + padding, max(problems - 1, 1))]  # each variance, and its degrees of freedom
    if seeds > 1:
        parts.append(((ours[:, 0].var(ddof=1) + theirs[:, 0].var(ddof=1)) / seeds, 2 * seeds - 2))
    if (variance := sum(part for part, _ in parts)) < 1e-18:
        return 0.0, 1.0
    freedom = variance**2 / sum(part**2 / own for part, own in parts)  # Satterthwaite's
    # In 16 bits, a difference within what rounding does to one run's loss is none.
    rounding = np.mean([each.rounding * each.sizes.sum() / each.gains()[1].sum() for each in tasks])
    difference = abs(losses[:, 0].mean() - plain_losses[:, 0].mean())
    beyond_rounding = max(0.0, 1 - rounding / difference) if difference else 0.0
    statistic = float(differences[0] * beyond_rounding / math.sqrt(variance))
    return statistic, 2 * float(special.stdtr(freedom, -abs(statistic)))
