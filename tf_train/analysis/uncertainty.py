"""Intervals and tests. The problem is always the unit: 64 samples of 30 problems are 30 observations."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

LEVEL = 0.05
Z = float(special.ndtri(1 - LEVEL / 2))
# For a task whose scoring may stop at any of several looks. As in the Haybittle-Peto rule, a look before the last must
# meet a far higher bar, so that the last, on the whole task, can be the plain test.
EARLY_P_FACTOR, EARLY_LEVEL = 100, 0.02
_MOST_FLIPS_COUNTED = 400
_FINEST_SHARE = 1024
_FOLDS, _SHUFFLES, _ENOUGH_FOR_ONE_SHUFFLE = 5, 4, 5000


def normal_quantile(level: float) -> float:
    """For a two-sided level."""
    return float(special.ndtri(1 - level / 2))


def wilson_interval(share: float, problems: float, level: float = LEVEL) -> tuple[float, float]:
    """A share of samples varies less than one right or wrong does, so with several this errs on the wide side."""
    pull = normal_quantile(level) ** 2 / problems
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))


def variance_of_mean(values: np.ndarray, padding: float) -> np.ndarray:
    """`padding` stands for the rare changes that a few problems may fail to show, so that it is never 0."""
    count = len(values)
    return (values.var(0, ddof=1) / count if count > 1 else np.zeros(values.shape[1:])) + padding / count**2


def t_quantile(freedom: float, level: float = LEVEL) -> float:
    return float(special.stdtrit(freedom, 1 - level / 2)) if freedom > 0 else math.inf


def with_bounds(name: str, values: Iterable[Any]) -> dict[str, Any]:
    """An estimate and its interval, as three columns of a table."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def mean_interval(values: np.ndarray, padding: float, level: float = LEVEL) -> tuple[np.ndarray, ...]:
    """The mean over the first axis of differences between shares, and its bounds."""
    mean, count = values.mean(0), len(values)
    reach = t_quantile(count - 1, level) * np.sqrt(variance_of_mean(values, padding)) if count > 1 else math.inf
    return mean, np.maximum(mean - reach, -1.0), np.minimum(mean + reach, 1.0)


def widest_interval(differences: np.ndarray, level: float) -> tuple[float, float]:
    """For showing that a change is small. A few problems that flip wholly may be missing from a small task.

    Where few have changed, the padded interval is too short, so each end also reaches Clopper and Pearson's one-sided
    bound for the net share that moved that way. With none, that takes 99 problems to exclude 3 points.
    """
    _, low, high = map(float, mean_interval(differences, 2, level))
    count, net = len(differences), float(differences.sum())

    def exact(moved: float) -> float:
        return float(special.betaincinv(moved + 1, count - moved, 1 - level)) if moved < count else 1.0

    return min(low, -exact(-net)) if net <= 0 else low, max(high, exact(net)) if net >= 0 else high


def ratio_interval(above: np.ndarray, below: np.ndarray) -> tuple[float, float, float]:
    """Fieller's interval for the ratio of two paired means. It is endless where the lower may be 0."""
    a, b, count, t2 = above.mean(), below.mean(), len(above), t_quantile(len(above) - 1) ** 2
    shared = np.cov(above, below)[0, 1] / count if count > 1 else 0.0
    square = b * b - t2 * variance_of_mean(below, 1)
    if not square > 0:
        return a / b, -math.inf, math.inf
    middle, rest = a * b - t2 * shared, a * a - t2 * variance_of_mean(above, 2)
    reach = math.sqrt(max(middle**2 - square * rest, 0))
    return a / b, (middle - reach) / square, (middle + reach) / square


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    p_value: float  # two-sided, that it is 0


def difference_of_shares(shares: np.ndarray, problems: np.ndarray, level: float) -> Estimate:
    """Of two steps, as independent samples. That overstates the noise between checkpoints that solve the same problems.

    The interval is Newcombe's. The test is the two-proportion z-test, with one more right and one more wrong answer on
    each side, so that a score of 0 or 1 does not pass for certain.
    """
    before, after = map(float, shares)
    (before_low, before_high), (after_low, after_high) = map(wilson_interval, (before, after), problems, [level] * 2)
    change, pooled = after - before, (shares @ problems + 2) / (problems.sum() + 4)
    low = change - math.hypot(after - after_low, before_high - before)
    high = change + math.hypot(after_high - after, before - before_low)
    return Estimate(change, low, high, normal_p(change / math.sqrt(pooled * (1 - pooled) * (1 / problems).sum())))


def ratio_of_sums(above: np.ndarray, below: np.ndarray, level: float = LEVEL, bias: float = 0.0) -> Estimate:
    """For a total over documents, such as bits over bytes.

    Documents differ in length, and a few long ones carry the ratio. So the error is the jackknife's, and the degrees
    of freedom are those of Kish's effective number of documents. The ratio may be off by up to `bias` in a way that
    all documents share, and that more of them therefore do not shrink.
    """
    count, value = len(above), float(above.sum() / below.sum())
    if count < 2:
        return Estimate(value, -math.inf, math.inf, 1.0)
    without_one = (above.sum() - above) / (below.sum() - below)
    error, freedom = math.sqrt((count - 1) * without_one.var()), max(1.0, below.sum() ** 2 / (below**2).sum() - 1)
    beyond = max(0.0, abs(value) - bias)
    if error < 1e-12:
        return Estimate(value, value - bias, value + bias, 1.0 if beyond < 1e-9 else 2.0 ** (1 - count))
    reach = t_quantile(freedom, level) * error + bias
    return Estimate(value, value - reach, value + reach, 2 * float(special.stdtr(freedom, -beyond / error)))


def sign_flip_p(differences: np.ndarray) -> float:
    """Two-sided. For single outcomes this is McNemar's exact test."""
    changed = differences[np.abs(differences) > 1e-12]
    sizes = np.abs(changed)
    if not len(changed) or np.ptp(sizes) < 1e-12:
        return min(1.0, 2 * float(special.bdtr(min((changed > 0).sum(), (changed < 0).sum()), len(changed), 0.5)))
    if len(changed) > _MOST_FLIPS_COUNTED:
        return normal_p(changed.sum() / math.sqrt((changed**2).sum()))
    distinct = np.unique(sizes.round(12))
    whole = (n for n in range(2, _FINEST_SHARE) if np.abs(distinct * n - np.rint(distinct * n)).max() < 1e-7)
    units = np.maximum(np.rint(sizes * next(whole, _FINEST_SHARE)), 1).astype(int)
    tail = int(min(units[changed > 0].sum(), units[changed < 0].sum()))
    chances = np.zeros(tail + 1)  # of each sum of the flipped ones, up to the smaller side's
    chances[0] = 1
    for unit in units:
        chances[unit:] += chances[: max(tail + 1 - unit, 0)].copy()
        chances /= 2
    return min(1.0, 2 * float(chances.sum()))


def normal_p(z: float) -> float:
    return 2 * float(special.ndtr(-abs(z)))


def holm(p_values: Sequence[float] | np.ndarray) -> np.ndarray:
    order = np.argsort(p_values := np.asarray(p_values, float), kind="stable")
    corrected = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1.0)[np.argsort(order)]


def benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    """As scipy.stats does, whose import would be a seventh of a small report's time."""
    order = np.argsort(-p_values, kind="stable")
    corrected = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return np.clip(corrected, 0, 1)[np.argsort(order)]


def folds(problems: int, shuffles: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Problems to choose on, and others to score the choice on. Each is scored `shuffles` times."""
    chance = np.random.default_rng(0)
    for _ in range(shuffles):
        fold = chance.permutation(problems) % _FOLDS
        for number in range(min(_FOLDS, problems)):
            yield np.flatnonzero(fold != number), np.flatnonzero(fold == number)


def promised_gain(gains: np.ndarray, pick: Callable[[np.ndarray], int], padding: float) -> tuple[float, float, float]:
    """For problems by candidates: what the one that `pick` takes gains on problems that it did not see, with bounds.

    Where the pick changes from fold to fold, the folds' errors are related, and a plain interval covers 85%. So the
    variance is that of one shuffle, and the part of it that differs between shuffles counts twice.
    """
    count = len(gains)
    if count < 2:
        return math.nan, math.nan, math.nan
    scored = np.zeros((count, _SHUFFLES))
    for number, (choosing, scoring) in enumerate(folds(count, _SHUFFLES)):
        scored[scoring, number // min(_FOLDS, count)] = gains[scoring, pick(gains[choosing])]
    variance = 2 * variance_of_mean(scored, padding).mean() - variance_of_mean(scored.mean(1), padding)
    mean, reach = float(scored.mean()), t_quantile(count - 1) * math.sqrt(max(variance, 0))
    return mean, max(mean - reach, -1.0), min(mean + reach, 1.0)


def held_out_best(values: np.ndarray) -> np.ndarray:
    """For problems by candidates (by anything): each problem's value at the candidate that is best on others."""
    if len(values) < 2:
        return np.full(values[:, 0].shape, np.nan)
    scored, total = np.zeros(values[:, 0].shape), values.sum(0, dtype=float)
    shuffles = _SHUFFLES if len(values) < _ENOUGH_FOR_ONE_SHUFFLE else 1
    for _, scoring in folds(len(values), shuffles):
        own = values[scoring]
        best = np.nan_to_num(total - own.sum(0, dtype=float), nan=-np.inf).round(9).argmax(0)
        scored[scoring] += np.take_along_axis(own, np.asarray(best)[None, None], 1)[:, 0]
    return scored / shuffles
