"""Has a problem fallen from its best? The best of several checkpoints is partly luck, and both tests allow for it.

Arrays are problems by checkpoints, and the last checkpoint is compared with all before it.
"""

import numpy as np
import pandas as pd
from scipy.special import betaln

_HALVINGS = 20
_LEAD = 0.25


def peak_drops(right: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Pick the peak on half of the samples, and measure the drop from it on the other half."""
    chance, half, total = np.random.default_rng(0), drawn // 2, np.zeros(len(right))
    mixed = (right > 0) & (right < drawn)
    first, urn = np.where(right == drawn, half, 0), (right[mixed], (drawn - right)[mixed], half[mixed])
    for _ in range(_HALVINGS):
        first[mixed] = chance.hypergeometric(*urn)
        one, other = (first / half).T, ((right - first) / (drawn - half)).T
        total += _drop(one, other) + _drop(other, one)
    return total / (2 * _HALVINGS)


def _drop(picking: np.ndarray, scoring: np.ndarray) -> np.ndarray:
    peak = picking[:-1].max(0)
    best = picking[:-1] == peak
    return (peak - picking[-1] > _LEAD + 1e-9) * ((scoring[:-1] * best).sum(0) / best.sum(0) - scoring[-1])


def newest_peaks(shares: np.ndarray) -> np.ndarray:
    """Each problem's best place before the last, and the newest of those that tie."""
    return shares.shape[1] - 2 - shares[:, -2::-1].argmax(1)


def clearest_losses_first(problems: pd.DataFrame) -> pd.DataFrame:
    order = np.lexsort([problems["final"] - problems["peak"], problems["p_value"]])
    return problems.iloc[order].reset_index(drop=True)


def forgotten_p_values(right: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Fisher's one-sided test of the best earlier checkpoint against the last, times the number of earlier ones."""
    shares, rows = right[:, :-1] / drawn[:, :-1], np.arange(len(right))
    best = np.where(shares == shares.max(1, keepdims=True), drawn[:, :-1], 0).argmax(1)
    counts = np.stack([right[rows, best], drawn[rows, best], right[:, -1], drawn[:, -1]])
    number = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(counts.T), index=False))[0]
    then, of_then, now, of_now = counts[:, np.unique(number, return_index=True)[1]]  # few tables are distinct
    chance = np.zeros(len(then))
    for moved in range(int(np.minimum(of_then - then, now).max()) + 1):  # each table at least as extreme
        fits = (then + moved <= of_then) & (moved <= now)
        ways = _log_ways(of_then[fits], then[fits] + moved) + _log_ways(of_now[fits], now[fits] - moved)
        chance[fits] += np.exp(ways - _log_ways((of_then + of_now)[fits], (then + now)[fits]))
    return np.minimum(chance * shares.shape[1], 1.0)[number]


def _log_ways(count: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return -np.log1p(count) - betaln(count - chosen + 1, chosen + 1)
