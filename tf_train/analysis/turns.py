"""The decline and the rebound in a curve that has no phase labels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.analysis.change import GAINED, LOST, NOT_TESTED, Change, compare
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY, Series
from tf_train.analysis.uncertainty import with_bounds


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
