"""Pass@k and Best-of-N for every k, exactly. Samples are drawn without replacement, round-robin over the columns."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import comb

_TIE_NUMBERS_AT_ONCE = 4_000_000


def _none_above(at_most: np.ndarray, drawn: np.ndarray, most_k: int) -> Iterator[np.ndarray]:
    """For k = 1, 2, ...: the chance that all k come from the `at_most` of each checkpoint's `drawn` samples."""
    chance, at_most, drawn = np.ones(len(drawn)), at_most.T.astype(float), drawn.T.astype(float)
    at_most, drawn = np.ascontiguousarray(at_most), np.ascontiguousarray(drawn)
    for draw in range(most_k):
        turn = draw % len(drawn)
        chance *= at_most[turn]  # once this reaches 0, the chance stays there
        chance /= drawn[turn]
        at_most[turn] -= 1
        drawn[turn] -= 1
        yield chance


def pass_curve(right: np.ndarray, drawn: np.ndarray, most_k: int) -> np.ndarray:
    """From problems by checkpoints to problems by k."""
    return np.stack([1 - chance for chance in _none_above(drawn - right, drawn, most_k)], 1)


class RewardRanking:
    """Each problem's samples in the order of their rewards. Arrays are problems by checkpoints by samples."""

    def __init__(self, rewards: np.ndarray, correct: np.ndarray, drawn: np.ndarray) -> None:
        problems, checkpoints, width = rewards.shape
        real = (np.arange(width) < drawn[..., None]).reshape(problems, -1)
        rewards = np.where(real, np.nan_to_num(rewards, nan=-np.inf, neginf=-np.inf).reshape(problems, -1), np.nan)
        order = np.argsort(rewards, 1)
        problem, rank = np.nonzero(np.take_along_axis(real, order, 1))
        place = order[problem, rank]
        reward, right = rewards[problem, place], correct.reshape(problems, -1)[problem, place]
        # A tie is the samples of one problem that have one reward.
        opens = np.append(True, (reward[1:] != reward[:-1]) | (problem[1:] != problem[:-1]))
        tie, self._problem = np.cumsum(opens) - 1, problem[opens]
        cells, shape = tie * checkpoints + place // width, (tie[-1] + 1, checkpoints)
        self._size, self._right = (np.bincount(cells, w, np.prod(shape)).reshape(shape) for w in (None, right))
        self._drawn = drawn[self._problem]
        self._at_most = np.cumsum(self._size, 0) - (np.cumsum(drawn, 0) - drawn)[self._problem]
        hits, sizes = np.bincount(tie, right), np.bincount(tie)
        self._mixed, all_right = np.flatnonzero((hits > 0) & (hits < sizes)), (hits == sizes).astype(float)
        # A tie that is all right adds P(none above it) - P(none above the one below), and most terms cancel.
        is_top = np.append(self._problem[1:] != self._problem[:-1], True)
        self._weight = all_right - np.where(is_top, 0, np.roll(all_right, -1))
        self._edges, self._problems = np.flatnonzero(self._weight), problems

    def best_of_n(self, plans: Sequence[tuple[list[int], int]]) -> list[np.ndarray]:
        """For each plan of columns and a largest k: the chance that the best-rewarded is right, by problem and k."""
        edges, curves = self._edges, []
        at_most, drawn, weight = self._at_most[edges], self._drawn[edges], self._weight[edges]
        owners, starts = np.unique(self._problem[edges], return_index=True)
        for columns, most_k in plans:
            curve = np.zeros((most_k, self._problems))
            chances = _none_above(at_most[:, columns], drawn[:, columns], most_k) if len(edges) else ()
            for k, chance in enumerate(chances):
                curve[k, owners] = np.add.reduceat(chance * weight, starts)
            curves.append(curve.T)
        most_k = max(k for _, k in plans)
        degrees = 2 ** np.ceil(np.log2(np.minimum(self._size[self._mixed].sum(1), most_k))).astype(int)
        for degree in np.unique(degrees):
            ties = self._mixed[degrees == degree]
            at_once = max(1, _TIE_NUMBERS_AT_ONCE // (self._size.shape[1] * (most_k + 1) * (degree + 1)))
            for start in range(0, len(ties), at_once):
                self._add_ties(ties[start : start + at_once], degree, plans, curves)
        return curves

    def _add_ties(
        self, ties: np.ndarray, degree: int, plans: Sequence[tuple[list[int], int]], curves: list[np.ndarray]
    ) -> None:
        """Ties of right and wrong samples, where those that were drawn share the win.

        If checkpoint j gives m_j of the tie and none above it, the win is sum(m_j * share_j) / M, with M = sum(m_j).
        Since 1/M is the integral of x^(M-1) from 0 to 1, the sum over all m_j becomes the integral of a product of one
        polynomial for each checkpoint, which Gauss's rule gives exactly.
        """
        size, drawn, most_k = self._size[ties].T, self._drawn[ties].T, max(k for _, k in plans)
        k, m = np.arange(most_k + 1), np.arange(min(degree, size.max()) + 1)
        binomials = comb(np.arange(drawn.max() + 1)[:, None], np.append(k, -1))
        below = binomials[self._at_most[ties].T - size][..., np.maximum(k[:, None] - m, -1)]
        of_the_tie = binomials[size][:, :, None, np.minimum(m, most_k + 1)]
        ways = below * of_the_tie / np.maximum(binomials[drawn], 1)[..., :-1, None]
        nodes, weights = np.polynomial.legendre.leggauss((degree + 1) // 2)
        powers = ((nodes + 1) / 2) ** m[:, None]
        value = ways @ powers
        slope = (ways[..., 1:] * m[1:]) @ powers[:-1] * (self._right[ties].T / np.maximum(size, 1))[..., None, None]
        for (columns, most), curve in zip(plans, curves, strict=True):
            product, derivative = np.ones(1), np.zeros(1)
            for turn, column in enumerate(columns):
                split = (np.arange(most) + len(columns) - turn) // len(columns)
                own = value[column][:, split]
                product, derivative = product * own, derivative * own + product * slope[column][:, split]
            np.add.at(curve, self._problem[ties], derivative @ weights / 2)
