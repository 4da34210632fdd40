"""Which blend to try next. More of the base loses less and gains less, so the search halves a range of weights."""

from collections.abc import Mapping

from tf_train.analysis.advice import GAIN_TO_KEEP
from tf_train.analysis.change import FAIL, PASS
from tf_train.analysis.run_series import RunSeries
from tf_train.errors import UserError


def next_weight(run: RunSeries, target: str | None, parent: int, tried: Mapping[int, float]) -> float | None:
    """Which blend to try next. More of the base loses less and gains less, so the search halves a range of weights.

    `tried` has the weight of each step so far. None once one is a cure, or one shows that none can be.
    """
    low, high = 0.0, 1.0
    for step, weight in tried.items():
        status = run.checks(step).status
        if _keeps_gain(run, target, parent, step):
            if status == PASS:
                return None
            low = weight
        elif status == FAIL:
            return None
        else:
            high = weight
    return (low + high) / 2


def is_cure(run: RunSeries, target: str | None, parent: int, step: int) -> bool:
    return run.checks(step).status == PASS and _keeps_gain(run, target, parent, step)


def _keeps_gain(run: RunSeries, target: str | None, parent: int, step: int) -> bool:
    """As measured. With no target there is no gain to lose."""
    if not target:
        return True
    if not (series := run.deciding(target)):
        raise UserError(f"a search for blends needs scores on its target, {target}. Add that to tasks=.")
    whole, own = (run.change(series, 0, each).gain for each in (parent, step))
    return own >= min(whole, GAIN_TO_KEEP * whole) - 1e-12
