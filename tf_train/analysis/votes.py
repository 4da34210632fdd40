"""Maj@k for every k, from seeded draws. Each draw is one round-robin sequence, whose first k samples vote."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

DRAWS = 120_000  # over all problems, for a standard error of 0.0015 at most
_AT_ONCE = 8192


def majority(
    answers: np.ndarray,
    correct: np.ndarray,
    drawn: np.ndarray,
    plans: Sequence[tuple[list[int], int]],
    draws_each: int,
    chance: np.random.Generator,
    as_published: bool,
) -> list[np.ndarray]:
    """For each plan of columns and a largest k: the chance that the vote is right, by problem and k.

    Arrays are problems by checkpoints by samples. Answers are numbers, and -1 is none.
    """
    real = np.arange(answers.shape[2]) < drawn[..., None]
    curves = [np.zeros((len(answers), most_k)) for _, most_k in plans]
    solvable, most_k = np.flatnonzero((correct & real).any((1, 2))), max(k for _, k in plans)
    for some in np.array_split(solvable, max(1, min(len(solvable), len(solvable) * draws_each // _AT_ONCE))):
        if not len(some):
            continue
        ballots, worth = _ballots(answers[some], correct[some], real[some], as_published)
        shuffled = np.take_along_axis(ballots, np.where(real[some], chance.random(ballots.shape), 2).argsort(2), 2)
        for start in range(0, draws_each, _AT_ONCE):
            count = min(_AT_ONCE, draws_each - start)
            votes = [
                _sequences(shuffled[:, j], drawn[some, j], count, most_k, (j, start)) for j in range(drawn.shape[1])
            ]
            poll = _Poll(votes, worth, count)
            for (columns, most), curve in zip(plans, curves, strict=True):
                wins = poll.newest_wins_ties(columns, most) if as_published else poll.ties_share(columns, most)
                curve[some] += wins.reshape(most, len(some), count).sum(2, dtype=float).T / draws_each
    return curves


def _ballots(answers: np.ndarray, correct: np.ndarray, real: np.ndarray, blanks_vote: bool) -> tuple[np.ndarray, ...]:
    """Each problem's answers numbered from 1, with 0 for no vote, and the share of each one that is right."""
    flat = np.where(real, answers + 1 + blanks_vote, 0).reshape(len(answers), -1)
    order = flat.argsort(1)
    numbers = np.cumsum(np.diff(np.take_along_axis(flat, order, 1), axis=1, prepend=0) > 0, 1)
    ballots = np.empty_like(numbers)
    np.put_along_axis(ballots, order, numbers, 1)
    cells = (np.arange(len(flat))[:, None] * (width := numbers.max() + 1) + ballots).ravel()
    right, cast = (np.bincount(cells, each, len(flat) * width) for each in ((correct & real).ravel(), None))
    worth = (right / np.maximum(cast, 1)).reshape(-1, width).astype(np.float32)
    worth[:, 0] = 0
    return ballots.reshape(answers.shape).astype(np.int32), worth


def _sequences(ballots: np.ndarray, drawn: np.ndarray, count: int, most_k: int, seed: tuple[int, int]) -> np.ndarray:
    """One checkpoint's samples in `count` random orders for each problem, as turns by problems by orders.

    Problems can share the orders, because each one's samples are already shuffled.
    """
    length = min(most_k, int(drawn.min()))
    votes = np.empty((length, len(ballots), count), np.int32)
    for size in np.unique(drawn):
        rows = np.flatnonzero(drawn == size)
        votes[:, rows] = ballots[rows][:, _orders(int(size), count, most_k, seed)[:length]].transpose(1, 0, 2)
    return votes


@lru_cache(maxsize=64)
def _orders(samples: int, count: int, most_k: int, seed: tuple[int, int]) -> np.ndarray:
    orders = np.random.default_rng(seed).permuted(np.tile(np.arange(samples, dtype=np.int32), (count, 1)), axis=1)
    return np.ascontiguousarray(orders[:, :most_k].T)


class _Poll:
    """Many draws at once, a vote at a time. Each method gives the wins by k and draw."""

    def __init__(self, votes: list[np.ndarray], worth: np.ndarray, count: int) -> None:
        problems, self._width = worth.shape
        self._draws = problems * count
        draw, problem = np.arange(self._draws), np.arange(problems)[:, None] * self._width
        self._slots = [each.reshape(len(each), -1) * np.intp(self._draws) + draw for each in votes]
        self._worth = [worth.take(each + problem).reshape(len(each), -1) for each in votes]

    def ties_share(self, columns: list[int], most_k: int) -> np.ndarray:
        tally, wins = np.zeros(self._width * self._draws, np.int16), np.empty((most_k, self._draws), np.float32)
        tally[: self._draws] = -most_k - 1  # no vote, which so never leads
        lead, leaders, worth = np.zeros(self._draws, np.int16), np.ones(self._draws, np.int16), np.zeros_like(wins[0])
        for k in range(most_k):
            turn, column = k // len(columns), columns[k % len(columns)]
            slot = self._slots[column][turn]
            tally[slot] = votes = tally.take(slot) + 1
            stays, joins = votes <= lead, votes >= lead
            leaders, worth = leaders * stays + joins, worth * stays + self._worth[column][turn] * joins
            np.maximum(lead, votes, out=lead)
            np.divide(worth, leaders, out=wins[k])
        return wins

    def newest_wins_ties(self, columns: list[int], most_k: int) -> np.ndarray:
        """Samples are listed by checkpoint, newest first, and of tied answers the one listed first wins."""
        places = len(columns) * most_k + 1
        tally, first = np.zeros(self._width * self._draws, np.int64), np.full(self._width * self._draws, places - 1)
        lead, wins = np.zeros(self._draws, np.int64), np.zeros((most_k + 1, self._draws), np.float32)
        for k in range(most_k):
            turn, order = divmod(k, len(columns))
            slot = self._slots[columns[order]][turn]
            tally[slot] = votes = tally[slot] + 1
            first[slot] = listed = np.minimum(first[slot], order * most_k + turn)
            standing = votes * places - listed
            wins[k + 1] = np.where(standing > lead, self._worth[columns[order]][turn], wins[k])
            np.maximum(lead, standing, out=lead)
        return wins[1:]
