"""Temporal Sampling offline: what k samples from the t newest checkpoints give, beside one checkpoint alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.analysis import votes
from tf_train.analysis.grid import Grid, counted, evenly_spaced, joined, round_robin
from tf_train.analysis.pass_at_k import RewardRanking, pass_curve
from tf_train.analysis.uncertainty import folds, held_out_best, mean_interval, with_bounds
from tf_train.config.schema import Report

COLUMNS = ["task", "metric", "k", "t", "value"]
_SAMPLES_AT_ONCE = 32_768
_MOST_CANDIDATES, _MOST_PROBLEMS_TO_CHOOSE_ON = 32, 2000
SamplingPlan = tuple[list[int], int]  # checkpoints by their place from the newest, and the largest k that they can give

# Li et al. 2025, on AIME 2024, in percent, at t = 1, 2, 4 and 8.
_PUBLISHED = {
    ("pass", 8): (19.2, 26.5, 25.9, 28.2),
    ("pass", 64): (23.3, 36.5, 40.6, 42.0),
    ("maj", 64): (13.3, 16.0, 17.8, 21.3),
    ("bon", 64): (20, 26, 26, 28),
}


@dataclass(frozen=True)
class TemporalTables:
    mixed: pd.DataFrame
    alone: pd.DataFrame


def temporal_tables(grid: Grid, settings: Report) -> TemporalTables:
    places = ([0] * (grid.has_base and settings.include_base) + counted(grid, settings.checkpoints))[::-1]
    if not places:
        return TemporalTables(pd.DataFrame(), pd.DataFrame())
    fewest = grid.drawn[:, places].min(0)
    mixes = [_plan(list(range(t)), fewest, settings.max_k) for t in range(1, min(len(places), settings.max_t) + 1)]
    plans = [*mixes, *(_plan([place], fewest, settings.max_k) for place in range(1, len(places)))]
    mixed, alone, steps = [], [], grid.steps[places]
    for metric, curves in _curves(grid, places, plans, settings):
        singles = [curves[0], *curves[len(mixes) :]]
        width = max(curve.shape[1] for curve in singles)
        best = held_out_best(np.stack([_widened(curve, width) for curve in singles], 1, dtype=np.float32))
        best[:, min(curve.shape[1] for curve in singles) :] = np.nan  # the best one may be one that has too few
        for t, curve in enumerate(curves[: len(mixes)], 1):
            most = curve.shape[1]
            row = {"task": grid.task, "metric": metric, "k": np.arange(1, most + 1), "t": t, "value": curve.mean(0)}
            row |= _gain("gain", curve - _widened(curves[0], most), exact=t == 1)
            row |= {"best_single": _widened(best, most).mean(0)} | _gain("gain_over_best", curve - _widened(best, most))
            mixed.append(pd.DataFrame(row | {"steps": " ".join(map(str, steps[:t]))}))
        for step, curve in zip(steps, singles, strict=True):
            row = {"task": grid.task, "metric": metric, "k": np.arange(1, curve.shape[1] + 1), "step": step}
            alone.append(pd.DataFrame(row | {"value": curve.mean(0)}))
    table = pd.concat(mixed, ignore_index=True)
    if settings.conventions == "paper":
        table["published"] = [_published(*row) for row in table[COLUMNS[:4]].itertuples(index=False)]
    return TemporalTables(table, pd.concat(alone, ignore_index=True))


def average_table(grid: Grid, averages: Mapping[int, Sequence[int]], settings: Report) -> pd.DataFrame:
    """At equal samples: an average of checkpoints, the last of them alone, and Temporal Sampling over the same ones."""
    place_of, tables = {int(step): place for place, step in enumerate(grid.steps)}, []
    for step, averaged in averages.items():
        if not {step, averaged[-1]} <= place_of.keys():
            continue
        places = [place_of[each] for each in (step, *reversed(averaged)) if each in place_of]
        fewest, is_whole = grid.drawn[:, places].min(0), len(places) > len(averaged)
        most_k = min(settings.max_k, int(fewest.min()))
        plans = [([0], most_k), ([1], most_k), (list(range(1, len(places))), most_k)]
        for metric, (own, last, spread) in _curves(grid, places, plans, settings):
            row = {"task": grid.task, "step": step, "metric": metric, "k": np.arange(1, most_k + 1)}
            row |= {"average": own.mean(0), "last": last.mean(0)} | _gain("gain", own - last)
            if is_whole:
                row |= {"temporal_sampling": spread.mean(0)} | _gain("gain_over_sampling", own - spread)
            tables.append(pd.DataFrame(row | {"steps": " ".join(map(str, averaged))}))
    return joined(tables)


def keep_table(grid: Grid, budget: int, most_kept: int) -> pd.DataFrame:
    """For each number of checkpoints: those that give the highest Pass@k together, for k up to the `budget`.

    The choice is made on all problems, and what it gives is cross-validated.
    """
    places = evenly_spaced(grid.trained, _MOST_CANDIDATES)[::-1]
    if len(places) < 2 or len(grid.problems) < 2:
        return pd.DataFrame()
    fewest, most_kept = min(budget, int(grid.drawn[:, places].min())), min(most_kept, len(places), budget)
    # The chance that a number of draws from one checkpoint all fail, by checkpoint, number and problem.
    curves = [pass_curve(grid.right[:, [place]], grid.drawn[:, [place]], fewest).T for place in places]
    misses = 1 - np.pad(np.stack(curves, dtype=np.float32), [(0, 0), (1, 0), (0, 0)])

    def solved(chosen: list[int], problems: np.ndarray) -> np.ndarray:
        split = round_robin(min(budget, fewest * len(chosen)), len(chosen))
        return 1 - np.prod([misses[each, k, problems] for each, k in zip(sorted(chosen), split, strict=True)], 0)

    def choose(problems: np.ndarray) -> list[int]:
        chosen, problems = list[int](), problems[:: -(-len(problems) // _MOST_PROBLEMS_TO_CHOOSE_ON)]
        for _ in range(most_kept):
            left = [each for each in range(len(places)) if each not in chosen]
            chosen.append(max(left, key=lambda each: round(float(solved([*chosen, each], problems).mean()), 6)))
        return chosen

    held_out, everything = np.zeros((most_kept, len(grid.problems))), np.arange(len(grid.problems))
    for choosing, scoring in folds(len(grid.problems), shuffles=1):
        chosen = choose(choosing)
        held_out[:, scoring] = [solved(chosen[:count], scoring) for count in range(1, most_kept + 1)]
    chosen, last, rows = choose(everything), solved([0], everything), []
    for count, values in enumerate(held_out, 1):
        row = {"task": grid.task, "keep": count, "k": min(budget, fewest * count)}
        row |= {"steps": " ".join(str(grid.steps[places[each]]) for each in sorted(chosen[:count]))}
        row |= {"pass": values.mean(), "last_k": fewest, "last_pass": float(last.mean())}
        rows.append(row | dict(zip(("gain", "low", "high"), map(float, mean_interval(values - last, 1)), strict=True)))
    return pd.DataFrame(rows)


def missing_rewards(grid: Grid, places: list[int]) -> str | None:
    """Why there is no Best-of-N, if there is none."""
    if grid.rows["reward_source"].nunique() > 1:
        return "its rewards come from several models. `tf-train grade` finishes the change"
    lacking = grid.steps[places][grid.share(grid.rows["reward"].notna())[:, places].mean(0) < 0.5]
    return f"most responses of step {lacking[0]} have no reward" if len(lacking) else None


def _plan(columns: list[int], fewest: np.ndarray, most_k: int) -> SamplingPlan:
    return columns, min(most_k, *(int(fewest[column]) * len(columns) + turn for turn, column in enumerate(columns)))


def _curves(grid: Grid, places: list[int], plans: list[SamplingPlan], settings: Report) -> Iterator[tuple[str, list]]:
    """Each metric that the outcomes allow, with its value for each plan by problem and k."""
    right, drawn, rows = grid.right[:, places], grid.drawn[:, places], grid.rows
    yield "pass", [pass_curve(right[:, columns], drawn[:, columns], most_k) for columns, most_k in plans]
    starts = (np.cumsum(grid.drawn) - grid.drawn.ravel()).reshape(grid.drawn.shape)[:, places]
    at_once, correct = max(1, _SAMPLES_AT_ONCE // (len(places) * drawn.max())), rows["correct"].to_numpy(bool)

    def blocks(values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for some in (slice(start, start + at_once) for start in range(0, len(drawn), at_once)):
            index = starts[some, :, None] + np.minimum(np.arange(drawn[some].max()), drawn[some, :, None] - 1)
            yield values[index], correct[index], drawn[some]

    if grid.has_answers[places].all():
        as_published = settings.conventions == "paper"
        answers = rows["written_answer"].cat.codes.to_numpy(np.int32) if as_published else votes.answer_numbers(grid)
        each, chance = math.ceil(votes.DRAWS / len(drawn)), np.random.default_rng(0)
        yield "maj", _stacked([votes.majority(*block, plans, each, chance, as_published) for block in blocks(answers)])
    if not missing_rewards(grid, places):
        yield "bon", _stacked([RewardRanking(*block).best_of_n(plans) for block in blocks(rows["reward"].to_numpy())])


def _stacked(blocks: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.clip(np.concatenate(parts), 0, 1) for parts in zip(*blocks, strict=True)]


def _widened(curve: np.ndarray, width: int) -> np.ndarray:
    return np.pad(curve[:, :width], [(0, 0), (0, max(0, width - curve.shape[1]))], constant_values=np.nan)


def _gain(name: str, differences: np.ndarray, exact: bool = False) -> dict[str, np.ndarray]:
    return with_bounds(name, [differences.mean(0)] * 3 if exact else mean_interval(differences, 1))


def _published(task: str, metric: str, k: int, t: int) -> float:
    known = task.lower() in ("aime", "aime24") and (metric, k) in _PUBLISHED and t in (1, 2, 4, 8)
    return _PUBLISHED[metric, k][int(math.log2(t))] / 100 if known else np.nan
