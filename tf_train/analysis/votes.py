"""Maj@k for every k, from seeded draws. Each draw is one round-robin sequence, whose first k samples vote."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tf_train.analysis.columns import starting_with
from tf_train.analysis.grid import Grid
from tf_train.grading.grader import RULES
from tf_train.grading.rules.votes import pooled, split_off_unit
from tf_train.results.schema import IMPORTED

DRAWS = 120_000  # over all problems, for a standard error of 0.0015 at most
_AT_ONCE = 8192


def answer_numbers(grid: Grid) -> np.ndarray:
    """A number for the answer that each outcome votes for, and -1 for none."""
    answers, written, graders = (grid.rows[name] for name in ("answer", "written_answer", "grader"))
    numbers = answers.cat.codes.to_numpy(np.int32, copy=True)
    known = answers.cat.categories.astype(str)
    votes = (written.notna() & answers.notna() & (graders.isna() | starting_with(graders, RULES, IMPORTED))).to_numpy()
    has_unit = written.isin([each for each in written[votes].unique() if split_off_unit(str(each))[1]]).to_numpy()
    problems = np.split(np.arange(len(numbers)), np.cumsum(grid.drawn.sum(1))) if has_unit.any() else []
    for own in (each[votes[each]] for each in problems if has_unit[each].any()):
        forms = pooled(*([str(each) for each in column.iloc[own]] for column in (written, answers)))
        numbers[own] = known.get_indexer(forms)
    return numbers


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
        ballots = _ballots(answers[some], correct[some], real[some], as_published)
        shuffled = np.take_along_axis(ballots, np.where(real[some], chance.random(ballots.shape), 2).argsort(2), 2)
        for start in range(0, draws_each, _AT_ONCE):
            count = min(_AT_ONCE, draws_each - start)
            votes = [
                _sequences(shuffled[:, j], drawn[some, j], count, most_k, (j, start)) for j in range(drawn.shape[1])
            ]
            poll = _Poll(votes, ballots)
            for (columns, most), curve in zip(plans, curves, strict=True):
                wins = poll.newest_wins_ties(columns, most) if as_published else poll.ties_share(columns, most)
                curve[some] += wins.reshape(most, len(some), count).sum(2, dtype=float).T / draws_each
    return curves


def _ballots(answers: np.ndarray, correct: np.ndarray, real: np.ndarray, blanks_vote: bool) -> np.ndarray:
    """Twice each answer's number within its problem, where 0 is no vote, plus 1 if that sample is right."""
    flat = np.where(real, answers + 1 + blanks_vote, 0).reshape(len(answers), -1)
    order = flat.argsort(1)
    numbers = np.cumsum(np.diff(np.take_along_axis(flat, order, 1), axis=1, prepend=0) > 0, 1)
    ballots = np.empty_like(numbers)
    np.put_along_axis(ballots, order, numbers, 1)
    return (2 * ballots.reshape(answers.shape) + (correct & real)).astype(np.int32)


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
    """Many draws at once, a vote at a time. Each method gives the wins by k and draw.

    A judge can call one answer right once and wrong another time. Its first sample then decides, as it does online.
    """

    def __init__(self, votes: list[np.ndarray], ballots: np.ndarray) -> None:
        votes = [each.reshape(len(each), -1) for each in votes]
        self._draws, ordered = votes[0].shape[1], np.sort(ballots.reshape(len(ballots), -1))
        self._size = (int(ballots.max()) // 2 + 1) * self._draws
        self._slots = [(each >> 1) * np.intp(self._draws) + np.arange(self._draws) for each in votes]
        self._right = [(each & 1).astype(np.int16) for each in votes]
        self._disputed = ((ordered[:, 1:] == ordered[:, :-1] + 1) & (ordered[:, 1:] % 2 == 1)).any()

    def ties_share(self, columns: list[int], most_k: int) -> np.ndarray:
        tally, wins = np.zeros(self._size, np.int16), np.empty((most_k, self._draws), np.float32)
        tally[: self._draws], verdicts = -most_k - 1, np.zeros(self._size, np.int16)  # so no vote never leads
        lead, leaders, right_leaders = (np.full(self._draws, start, np.int16) for start in (0, 1, 0))
        for k in range(most_k):
            turn, column = k // len(columns), columns[k % len(columns)]
            slot, right = self._slots[column][turn], self._right[column][turn]
            tally[slot] = votes = tally.take(slot) + 1
            if self._disputed:
                verdicts[slot] = right = np.where(votes == 1, right, verdicts.take(slot))
            stays, joins = votes <= lead, votes >= lead
            leaders, right_leaders = leaders * stays + joins, right_leaders * stays + right * joins
            np.maximum(lead, votes, out=lead)
            np.divide(right_leaders, leaders, out=wins[k])
        return wins

    def newest_wins_ties(self, columns: list[int], most_k: int) -> np.ndarray:
        """Samples are listed by checkpoint, newest first, and of tied answers the one listed first wins."""
        places = 2 * len(columns) * most_k + 2
        tally, first = np.zeros(self._size, np.int64), np.full(self._size, places - 1)
        lead, wins = np.zeros(self._draws, np.int64), np.empty((most_k, self._draws), np.float32)
        for k in range(most_k):
            turn, order = divmod(k, len(columns))
            slot, right = self._slots[columns[order]][turn], self._right[columns[order]][turn]
            tally[slot] = votes = tally[slot] + 1
            # The last bit of a place in the list says whether that sample is right.
            first[slot] = listed = np.minimum(first[slot], right.astype(np.int64) + 2 * (order * most_k + turn))
            wins[k] = np.maximum(lead, votes * places - listed, out=lead) & 1
        return wins
