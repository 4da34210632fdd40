"""What each phase did to each task, what came back in later phases, and where a curve with no phases turns."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from tf_train.analysis.change import GAINED, HELD, LOST, NOT_TESTED, TOO_CLOSE
from tf_train.analysis.forgetting import lost_by_cause
from tf_train.analysis.run_series import PhaseSpan, RunSeries
from tf_train.analysis.series import ACCURACY, Series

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
