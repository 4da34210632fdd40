"""The forgetting scores of Li et al. 2025 (arXiv:2505.20196) and single problems' falls, beside what luck would give.

Arrays are problems by checkpoints or visits, and the last is compared with all before it.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import betaln

from tf_train.analysis.grid import Grid, counted, joined
from tf_train.analysis.pass_at_k import pass_curve
from tf_train.analysis.uncertainty import LEVEL, benjamini_hochberg, mean_interval, with_bounds
from tf_train.results.compact import CAUSES
from tf_train.results.rollouts import StepTally

COLUMNS = [
    *("task", "final", "ever_correct", "temporal_forgetting", "lost", "noise_floor", "excess", "excess_low"),
    *("excess_high", "peak_drop", "peak_drop_low", "peak_drop_high", "forgotten", "checkpoints"),
]
_HALVINGS = 20
_LEAD = 0.25
_DEALS = 2000


def forgetting_table(grid: Grid, checkpoints: int | None = None) -> pd.DataFrame:
    """One row. A score that lacks its step or its samples is empty."""
    places, solved, absent = counted(grid, checkpoints), grid.solved, np.full(len(grid.problems), np.nan)
    base, last = solved[:, 0] if grid.has_base else absent, solved[:, places[-1]] if places else absent
    passed_by = (1 - (1 - solved[:, places[:-1]]).prod(1)) * (1 - last)
    floor, drops, line = absent, absent, [0] * grid.has_base + places
    if places and grid.drawn[:, places[-1]].min() >= len(places):
        floor = pass_curve(grid.right[:, places[-1:]], grid.drawn[:, places[-1:]], len(places))[:, -1] - last
    sampled = [place for place in line if np.median(grid.drawn[:, place]) >= 2]  # a base may have been greedy
    if len(sampled) > 1 and sampled[-1] == line[-1] and (usable := grid.drawn[:, sampled].min(1) >= 2).any():
        drops = _peak_drops(grid.right[usable][:, sampled], grid.drawn[usable][:, sampled])
    row = {
        "task": grid.task,
        "final": last.mean(),
        "ever_correct": last.mean() + passed_by.mean(),
        "temporal_forgetting": passed_by.mean(),
        "lost": (base * (1 - last)).mean(),
        "noise_floor": floor.mean(),
        **with_bounds("excess", mean_interval(passed_by - floor, 1)),
        **with_bounds("peak_drop", mean_interval(drops, 1)),
        "forgotten": _count_forgotten(grid, line) if len(line) > 1 else np.nan,
        "lost_noise_floor": _flips_by_luck(grid, 0) if grid.has_base else np.nan,
        "gained": ((1 - base) * last).mean(),
        **lost_by_cause(grid, base, places[-1] if places else None),
        "forgetting_events": _events(grid).mean(),
        "base": base.mean(),
        "problems": len(grid.problems),
        "samples": int(grid.drawn[:, line or [0]].min()),
        "checkpoints": len(places),
        "steps": " ".join(map(str, grid.steps[places])),
        "raw_peak_drop": (solved[:, line].max(1) - last).mean() if len(line) > 1 else np.nan,
    }
    return pd.DataFrame([row])


def problem_table(grid: Grid, checkpoints: int | None = None) -> pd.DataFrame:
    line = [0] * grid.has_base + counted(grid, checkpoints)
    if len(line) < 2:
        return pd.DataFrame()
    columns = {
        "task": grid.task,
        "problem_id": grid.problems,
        "base": grid.solved[:, 0] if grid.has_base else np.nan,
        **_peak_and_final(grid.solved[:, line], grid.steps[line]),
        "forgetting_events": _events(grid),
        "p_value": _forgotten_p_values(grid.right[:, line], grid.drawn[:, line]),
    }
    return _clearest_losses_first(pd.DataFrame(columns))


def transition_table(grid: Grid) -> pd.DataFrame:
    """Between neighbouring checkpoints, as expected shares for one draw from each."""
    before, after = grid.solved[:, grid.line[:-1]], grid.solved[:, grid.line[1:]]
    return pd.DataFrame(
        {
            "task": grid.task,
            "from_step": grid.steps[grid.line[:-1]],
            "to_step": grid.steps[grid.line[1:]],
            "forgot": (before * (1 - after)).mean(0),
            "learned": ((1 - before) * after).mean(0),
            "kept": (before * after).mean(0),
            "never": ((1 - before) * (1 - after)).mean(0),
            "noise_floor": [_flips_by_luck(grid, place) for place in grid.line[:-1]],
        }
    )


def _flips_by_luck(grid: Grid, place: int) -> float:
    """The share that a checkpoint loses to itself: right in one draw, and wrong in another."""
    right, drawn = grid.right[:, place], grid.drawn[:, place]
    return float((right * (drawn - right) / (drawn * (drawn - 1))).mean()) if drawn.min() > 1 else np.nan


def lost_by_cause(grid: Grid, before: np.ndarray, place: int | None) -> dict[str, float]:
    """The share that was right `before` and fails at `place`, by how it fails. NaN where that is not known."""
    failure, wrong = grid.rows["failure"], grid.rows["correct"] == 0
    is_known = place is not None and not grid.share(failure.isna() & wrong)[:, place].any()
    return {
        f"lost_{cause}": (before * grid.share(wrong & (failure == cause))[:, place]).mean() if is_known else np.nan
        for cause in CAUSES
    }


def _events(grid: Grid) -> np.ndarray:
    """Toneva et al. 2019: how often a problem goes from right to wrong, over the whole line."""
    return (grid.solved[:, grid.line[:-1]] * (1 - grid.solved[:, grid.line[1:]])).sum(1)


def _count_forgotten(grid: Grid, line: list[int]) -> int:
    return int((benjamini_hochberg(_forgotten_p_values(grid.right[:, line], grid.drawn[:, line])) <= LEVEL).sum())


def _peak_drops(right: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The best of several checkpoints is partly luck. So half of the samples pick it, and half measure the drop."""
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


def _peak_and_final(shares: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
    """The peak is each problem's best before the last, and the newest of those that tie."""
    peak = np.arange(len(shares)), shares.shape[1] - 2 - shares[:, -2::-1].argmax(1)
    return {"peak": shares[peak], "peak_step": np.broadcast_to(steps, shares.shape)[peak], "final": shares[:, -1]}


def _clearest_losses_first(problems: pd.DataFrame) -> pd.DataFrame:
    """With `p_value` corrected over the problems."""
    p_values = benjamini_hochberg(problems["p_value"].to_numpy())
    order = np.lexsort([problems["final"] - problems["peak"], p_values])
    return problems.assign(p_value=p_values, forgotten=p_values <= LEVEL).iloc[order].reset_index(drop=True)


def _forgotten_p_values(right: np.ndarray, drawn: np.ndarray) -> np.ndarray:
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


def training_problem_table(tallies: Sequence[StepTally]) -> pd.DataFrame:
    """A row for each problem that an RL phase drew at two steps or more, from the rollouts of those visits."""
    if not tallies or any(each.right is None for each in tallies):
        return pd.DataFrame()
    rows = [(p, e.step, right, e.samples) for e in tallies for p, right in zip(e.problems, e.right or (), strict=True)]
    visits = pd.DataFrame(rows, columns=["problem_id", "step", "right", "drawn"])
    visits = visits.groupby(["problem_id", "step"], as_index=False).sum()
    counts = visits.groupby("problem_id")["step"].transform("size")
    table = joined(_with_as_many_visits(own, int(count)) for count, own in visits[counts > 1].groupby(counts))
    return _clearest_losses_first(table) if len(table) else table


def _with_as_many_visits(visits: pd.DataFrame, count: int) -> pd.DataFrame:
    steps, right, drawn = (visits[name].to_numpy().reshape(-1, count) for name in ("step", "right", "drawn"))
    return pd.DataFrame(
        {
            "problem_id": visits["problem_id"].to_numpy()[::count],
            "visits": count,
            "first": right[:, 0] / drawn[:, 0],
            **_peak_and_final(right / drawn, steps),
            "final_step": steps[:, -1],
            "lost": (2 * right >= drawn)[:, :-1].any(1) & (right[:, -1] == 0),
            "lost_by_luck": [lost_by_luck(int(a.sum()), tuple(b.tolist())) for a, b in zip(right, drawn, strict=True)],
            "p_value": _forgotten_p_values(right, drawn),
        }
    )


@cache
def lost_by_luck(right: int, drawn: tuple[int, ...]) -> float:
    """The chance of half right at some visit and none at the last, were its `right` rollouts dealt out at random."""
    *earlier, last = drawn
    if right > (room := sum(earlier)):
        return 0.0
    none_last = float(np.prod([(room + last - right - n) / (room + last - n) for n in range(last)]))
    dealt = np.random.default_rng(0).multivariate_hypergeometric(earlier, right, _DEALS)
    return none_last * float((2 * dealt >= earlier).any(1).mean())
