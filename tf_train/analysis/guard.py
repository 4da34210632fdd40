"""When the guard stops training: at the first checkpoint that fails a check, allowing for all the planned looks."""

from collections.abc import Sequence

from tf_train.analysis.change import FAIL
from tf_train.analysis.run_series import Checks, RunSeries


def first_alarm(run: RunSeries, steps: Sequence[int], looks: int) -> tuple[Checks, int] | None:
    """Where the guard stops training: at the first checkpoint that fails a check, allowing for the planned `looks`.

    Its checks, and the newest earlier step that is within the margin on every check as measured, or 0.
    """
    keep = 0
    for step in steps:
        if (checks := run.checks(step, looks)).status == FAIL:
            return checks, keep
        if not any(each.is_beyond_margin for each in run.checks(step).changes):
            keep = step
    return None
