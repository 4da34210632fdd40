"""What each phase did to each task, what came back in later phases, and where a curve with no phases turns.

The measures of continual learning are those of Lopez-Paz and Ranzato 2017, and Chaudhry et al. 2018.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.change import GAINED, HELD, LOST, NOT_TESTED, TOO_CLOSE, Change, compare
from tf_train.analysis.forgetting import lost_by_cause
from tf_train.analysis.grid import Grid
from tf_train.analysis.run_series import PhaseSpan, RunSeries
from tf_train.analysis.series import ACCURACY, Series
from tf_train.analysis.uncertainty import Z, mean_interval, normal_p, ratio_interval, with_bounds

COLUMNS = ["task", "phase", "before", "after", "change", "low", "high", "p_value", "verdict"]
VERDICTS = {LOST: "degraded", GAINED: "improved", HELD: "stable", TOO_CLOSE: "inconclusive", NOT_TESTED: NOT_TESTED}
TrainedOn = Mapping[str, Collection[str]]  # for each phase whose data is known, the tasks of that kind


def as_lists(trained_on: Mapping[str, object]) -> dict[str, list[str]]:
    """A user may give a phase one task, or several."""
    listed = {phase: own if isinstance(own, list | tuple) else [own] for phase, own in trained_on.items()}
    return {phase: list(map(str, tasks)) for phase, tasks in listed.items()}


def training_targets(run: RunSeries, stated: TrainedOn) -> tuple[TrainedOn, list[str]]:
    """The tasks that each phase trained on, and the phases for which that is no guess.

    Where nothing names one of the tasks, it is the task with the phase's name, or the only one that is first scored
    at its end, or its most improved.
    """
    tasks = [each for each in run.of(ACCURACY) if not each.is_ability]
    main = [each for each in tasks if not each.group]
    names = {name for each in run.of(ACCURACY) for name in (each.task, each.group)}
    targets, known = dict[str, Collection[str]](), list[str]()
    for phase in run.phases:
        changes = (run.change(e, s.start, s.end) for e in main for s in run.spans(e) if s.name == phase.name)
        gains = sorted((each for each in changes if each.verdict == GAINED), key=lambda each: each.gain)
        new = [each.task for each in main if each.steps[0] == phase.end]
        guess = [each.task for each in tasks if each.task.lower() == phase.label.lower()]
        guess = guess or (new if len(new) == 1 else [each.task for each in gains[-1:]])
        said = stated.get(phase.name, stated.get(phase.label))
        if said is not None and (names.intersection(said) or not guess):
            targets[phase.name], known = said, [*known, phase.name]
        elif guess:
            targets[phase.name] = guess
    return targets, known


def phase_table(run: RunSeries, targets: TrainedOn, known: Collection[str]) -> pd.DataFrame:
    """`targets` and `known` are those of `training_targets`."""
    # Of scores of whole tasks that name no phase, the summary says all there is.
    spans = ((each, span) for each in run.of(ACCURACY) for span in run.spans(each) if each.grid or span.name != "train")
    table = pd.DataFrame([_row(run, series, span) for series, span in spans])
    if table.empty:
        return pd.DataFrame(columns=COLUMNS)
    table["trained_on"] = [bool({row.task, row.group} & set(targets.get(row.phase, ()))) for row in table.itertuples()]
    table["training_known"] = table["phase"].isin(known)
    return table.astype({"problems_needed": "Int64"})


def _row(run: RunSeries, series: Series, span: PhaseSpan) -> dict[str, object]:
    change, last = run.change(series, span.start, span.end), run.line(series)[-1]
    row: dict[str, object] = {"task": series.task, "phase": span.name}
    row |= {name: getattr(change, name) for name in COLUMNS[2:-1]} | {"verdict": VERDICTS[change.verdict]}
    row |= {name: getattr(change, name) for name in ("p_uncorrected", "from_step", "to_step", "variance", "confidence")}
    row |= {"problems": change.compared.count, "widest_low": change.widest[0], "widest_high": change.widest[1]}
    row |= {"lost": np.nan, "gained": np.nan}
    if grid := series.grid:
        was_right, is_right = grid.solved[:, [series.place[span.start], series.place[span.end]]].T
        row |= {"lost": (was_right * (1 - is_right)).mean(), "gained": ((1 - was_right) * is_right).mean()}
        row |= lost_by_cause(grid, was_right, series.place[span.end])
    row["backward_transfer"] = series.means[last] - change.after if not span.blend and last > span.end else np.nan
    ways = change.problems_to_establish(), change.problems_to_bound(run.margin - abs(change.change))
    is_open = change.verdict == TOO_CLOSE and not (change.doubt or series.is_partial)
    row["problems_needed"] = min(filter(None, ways), default=None) if is_open else None
    return row | {"group": series.group, "blend": span.blend, "doubt": change.doubt}


RECOVERED_SHARE = 0.9  # of a fall that has come back, or of a gain that has stayed, for either to count as whole
_PROBLEMS_A_STRATUM = 10


def recovery_table(run: RunSeries, control: RunSeries | None = None) -> pd.DataFrame:
    """A row for each phase that lost or gained on a task with per-problem results, and each later phase."""
    rows = []
    for series in run.of(ACCURACY):
        for number, moved in enumerate(spans := run.spans(series)):
            verdict = run.change(series, moved.start, moved.end).verdict
            if not series.grid or moved.blend or verdict not in (LOST, GAINED):
                continue
            for later in spans[number + 1 :]:
                places = [series.place[step] for step in (moved.start, moved.end, later.end)]
                row = {"task": series.task, "phase": moved.name, "recovery": later.name}
                row |= _shares(series.values[:, places], verdict == LOST) | _beside_control(series, later, control)
                rows.append(row | (_returns(series.grid, *places) if verdict == LOST else {}))
    return pd.DataFrame(rows)


def _shares(scores: np.ndarray, fell: bool) -> dict[str, Any]:
    baseline, before, after = scores.T
    value, low, high = ratio_interval(after - before, baseline - before)
    shares = (value, low, high) if fell else (1 - value, 1 - high, 1 - low)
    return {
        "measure": "recovered_share" if fell else "gain_kept",
        **dict(zip(("value", "low", "high"), shares, strict=True)),
        "baseline": baseline.mean(),
        "before": before.mean(),
        "after": after.mean(),
    }


def _beside_control(series: Series, later: PhaseSpan, control: RunSeries | None) -> dict[str, Any]:
    """The control gave the base model this phase alone. Only problems that both runs have are compared."""
    if not (control and (other := control.series.get((series.task, ACCURACY))) and other.protocol == series.protocol):
        return {}
    same = next((span for span in control.spans(other) if span.name == later.name), None)
    _, ours, theirs = np.intersect1d(series.units, other.units, return_indices=True)
    if not same or not len(ours):
        return {}
    start, end = (other.values[theirs, other.place[step]] for step in (same.start, same.end))
    gap = mean_interval(series.values[ours, series.place[later.end]] - end, 2)
    return {"control_after": end.mean(), "control_change": (end - start).mean(), **with_bounds("against_control", gap)}


def _returns(grid: Grid, baseline: int, fallen: int, later: int) -> dict[str, Any]:
    """Among problems that are wrong before recovery: do those that were right at the baseline return more often?

    Lost problems lie nearer to being right, so each is compared only with others that are about as near.
    """
    wrong = np.flatnonzero(grid.solved[:, fallen] < 0.5)
    was_right, after = grid.solved[wrong, baseline] >= 0.5, grid.solved[wrong, later]
    if was_right.all() or not was_right.any():
        return {"lost_problems": int(was_right.sum()), "return_rate_lost": after.mean() if was_right.any() else np.nan}
    margins = grid.share(grid.rows["margin"])[wrong, fallen]
    if np.isfinite(margins).all():
        matched_on, stratum = "margin", margins.argsort(kind="stable").argsort() // _PROBLEMS_A_STRATUM
    else:
        matched_on = "share right" if grid.drawn[:, fallen].min() > 2 else "nothing"
        stratum = np.unique(grid.solved[wrong, fallen], return_inverse=True)[1]
    # The Cochran-Mantel-Haenszel statistic, with one problem's worth of padding in its interval.
    sizes, lost = np.bincount(stratum), np.bincount(stratum, was_right)
    deviations, weights = after - (np.bincount(stratum, after) / sizes)[stratum], lost * (sizes - lost) / sizes
    excess = deviations[was_right].sum()
    variance = (weights / np.maximum(sizes - 1, 1) * np.bincount(stratum, deviations**2)).sum()
    weight = weights.sum() or math.nan
    difference, reach = excess / weight, Z * math.sqrt(variance + 1) / weight
    return {
        "lost_problems": int(was_right.sum()),
        "return_rate_lost": after[was_right].mean(),
        "return_rate_others": after[~was_right].mean(),
        "return_difference": difference,
        "return_low": np.maximum(difference - reach, -1.0),
        "return_high": np.minimum(difference + reach, 1.0),
        "return_p_value": normal_p(excess / math.sqrt(variance + 1)),
        "matched_on": matched_on,
    }


def phase_matrix(run: RunSeries) -> pd.DataFrame:
    """The accuracy after each training phase, in rows, on each task. Empty with fewer than two phases."""
    ends = {phase.name: phase.end for phase in run.phases if not phase.blend}
    tasks = [each for each in run.main(ACCURACY) if not each.is_ability] if len(ends) > 1 else []
    columns = {each.task: [each.means.get(step, np.nan) for step in ends.values()] for each in tasks}
    return pd.DataFrame(columns, list(ends), dtype=float)


def continual_measures(matrix: pd.DataFrame, trained_on: TrainedOn) -> dict[str, object] | None:
    """Those of Lopez-Paz and Ranzato 2017 and Chaudhry et al. 2018.

    A phase that trained several tasks counts once, with their mean, and one that trained none does not count.
    A measure is empty if it lacks a score or a phase's task. One over fewer tasks would pass for the published one.
    """
    if matrix.empty:
        return None
    unknown = [phase for phase in matrix.index if phase not in trained_on]
    own = {phase: list(matrix.columns.intersection(list(trained_on.get(phase, ())))) for phase in matrix.index}
    curves = [matrix.loc[phase:, tasks].to_numpy().mean(1) for phase, tasks in own.items() if tasks]
    earlier = [curve for curve in curves if len(curve) > 1]
    # A task that is first scored after the first phase, and that no phase here trained, had a phase with no scores.
    named = {task for tasks in own.values() for task in tasks}
    orphans = [task for task in matrix if task not in named and np.isnan(matrix[task].iloc[0])]

    def mean(values: list[float]) -> float:
        return float(np.mean(values)) if values and not unknown else np.nan

    return {
        "average_accuracy": mean([*(curve[-1] for curve in curves), *matrix[orphans].iloc[-1]]),
        "backward_transfer": mean([curve[-1] - curve[0] for curve in earlier]),
        "forgetting": mean([curve[:-1].max() - curve[-1] for curve in earlier]),
        "phases": len(matrix),
        "phases_without_task": " ".join(unknown),
        "tasks_without_phase": " ".join(orphans),
    }


@dataclass(frozen=True)
class TurningPoints:
    """In a curve that has no phase labels: a task's largest fall, and the largest rise after it."""

    decline: Change
    rebound: Change

    @property
    def declined(self) -> bool:
        return self.decline.verdict == LOST

    @property
    def rebounded(self) -> bool:
        return self.declined and self.rebound.verdict == GAINED


def turns(run: RunSeries) -> Iterator[TurningPoints]:
    """Corrected for every pair of steps, and over the tasks. A group's members are a family of their own."""
    families: dict[str | None, list[Series]] = defaultdict(list)
    for series in run.of(ACCURACY):
        if len(run.line(series)) > 2 and run.whole_run(series).verdict != NOT_TESTED:
            families[series.group].append(series)
    for family in families.values():
        pairs = math.comb(max(len(run.line(each)) for each in family), 2)
        steps = {each: _turning_steps(each, run.line(each)) for each in family}
        falls = compare([(each, peak, trough) for each, (peak, trough, _) in steps.items()], run.margin, pairs)
        rebounds = compare([(each, trough, end) for each, (_, trough, end) in steps.items()], run.margin, pairs)
        yield from map(TurningPoints, falls, rebounds)


def declines(series: Series, found: Sequence[TurningPoints]) -> list[Change]:
    return [turn.decline for turn in found if turn.decline.series is series and turn.declined]


def _turning_steps(series: Series, line: list[int]) -> tuple[int, int, int]:
    """The two ends of the largest fall, and the highest step after it. All are the first where it never falls."""
    curve = np.array([series.means[step] for step in line]).round(12)
    trough = int((np.maximum.accumulate(curve) - curve).argmax())
    rebound = trough + int(curve[trough:].argmax()) if trough else 0
    return line[int(curve[: trough + 1].argmax())], line[trough], line[rebound]


def turn_table(found: Sequence[TurningPoints]) -> pd.DataFrame:
    rows = []
    for turn in found:
        row = {"task": turn.decline.task, "peak_step": turn.decline.from_step, "trough_step": turn.decline.to_step}
        row["rebound_step"] = turn.rebound.to_step
        for name, each in vars(turn).items():
            row |= with_bounds(name, (each.change, each.low, each.high)) | {f"{name}_p_value": each.p_value}
        rows.append(row | {"declined": turn.declined, "rebounded": turn.rebounded})
    return pd.DataFrame(rows)
