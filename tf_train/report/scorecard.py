"""The first screen of the page and the terminal: the status, a row for each check, what to take and what to run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tf_train.analysis.change import FAIL, INCONCLUSIVE, PASS, Change
from tf_train.analysis.comparison import Comparison
from tf_train.report.advice_findings import checkpoint_name
from tf_train.report.answer import SHOWN_BY_ROWS, turning_point
from tf_train.report.wording import Finding

_WORST_FIRST = [FAIL, INCONCLUSIVE, PASS]


@dataclass(frozen=True)
class Bar:
    """Places from -1 to 1, where no change is 0 and better is to the right. Each bar has its own scale."""

    margin: float
    gain: float
    low: float
    high: float

    @classmethod
    def of(cls, change: Change) -> "Bar | None":
        if not math.isfinite(gain := change.gain):
            return None
        low, high = (each if math.isfinite(each) else gain for each in change.gain_bounds)
        reach = max(2 * change.margin, abs(low), abs(high), abs(gain), 1e-9)
        return cls(*(round(each / reach, 3) for each in (-change.margin, gain, low, high)))


@dataclass(frozen=True)
class Row:
    checked: Change
    advised: Change | None  # the same check of the advised checkpoint, where that is another one
    on_the_way: str  # a peak or a low that the two ends hide


@dataclass(frozen=True)
class Scorecard:
    status: str
    checked: str  # the checkpoints' names
    advised: str
    advised_status: str
    rows: list[Row]  # none where nothing can be checked against the base model
    remarks: list[Finding]  # the sentences of the answer that no row shows
    next_step: str

    @property
    def has_two_checkpoints(self) -> bool:
        return any(row.advised for row in self.rows)


def scorecard(comparison: Comparison, answer: Sequence[Finding]) -> Scorecard:
    checks, choice = comparison.checks, comparison.advice and comparison.advice.choice
    rows = _rows(comparison) if checks.step and any(math.isfinite(each.before) for each in checks.changes) else []
    # The answer goes from the checked checkpoint to the advised one, so its last command is the one that is left.
    next_steps = [each.next_step for each in answer if each.next_step]
    whose = f" of {next(iter(comparison.names.values()))}" if len(comparison.runs) > 1 else ""
    return Scorecard(
        status=checks.status,
        checked=comparison.main.step_name(checks.step) + whose,
        advised=checkpoint_name(comparison, choice) if choice else "",
        advised_status=choice.status if choice else "",
        rows=rows,
        remarks=[replace(each, next_step="") for each in answer if not (rows and each.kind in SHOWN_BY_ROWS)],
        next_step=next_steps[-1] if next_steps else "",
    )


def _rows(comparison: Comparison) -> list[Row]:
    """The target comes first, and then the others from the worst on."""
    main, checks, choice = comparison.main, comparison.checks, comparison.advice and comparison.advice.choice
    other = choice.checks.changes if choice and comparison.own_advised_step != checks.step else []
    advised = {(each.task, each.measure): each for each in other}
    turns = {
        (each.task, each.change.measure): f"{each.on_the_way or 'on the way'}: {turn}"
        for each in main.summaries
        if (turn := turning_point(each))
    }

    def rank(change: Change) -> tuple[bool, int, float]:
        gain = change.gain if math.isfinite(change.gain) else 0
        return change.task != main.target, _WORST_FIRST.index(change.status), gain

    return [
        Row(each, advised.get((each.task, each.measure)), turns.get((each.task, each.measure), ""))
        for each in sorted(checks.changes, key=rank)
    ]
