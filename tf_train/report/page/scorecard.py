"""The page's first screen: the status, the checkpoint to take, a row for each check, and the next command."""

import math
from dataclasses import dataclass

from tf_train.analysis.change import FAIL, INCONCLUSIVE, PASS, Change
from tf_train.analysis.comparison import Comparison
from tf_train.report import describe
from tf_train.report.advice_findings import checkpoint_name
from tf_train.report.report_text import ReportText
from tf_train.report.wording import Finding, split_at_commands

_MOST_ROWS = 12
# Sentences that bear on the status or the choice, and that no row shows.
_CAVEATS = ("overlap", "another template", "guard", "none advised", "no clear gain", "but note", "not checked")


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
class Cell:
    status: str
    values: str
    size: str
    interval: str
    bar: Bar | None

    @classmethod
    def of(cls, change: Change) -> "Cell":
        values = " to ".join(describe.value(change.series, each) for each in (change.before, change.after))
        return cls(change.status, values, describe.size(change), describe.bounds(change), Bar.of(change))


@dataclass(frozen=True)
class Row:
    task: str
    measure: str
    name: str
    on_the_way: str
    cells: list[Cell | None]  # for each of the scorecard's checkpoints


@dataclass(frozen=True)
class Scorecard:
    status: str
    checkpoints: list[str]  # the checked one, and the advised one if that is another
    advised: str
    advised_status: str
    rows: list[Row]
    more_rows: int
    next_command: str
    caveats: list[Finding]


def scorecard(comparison: Comparison, text: ReportText) -> Scorecard:
    main, checks = comparison.main, comparison.checks
    choice = comparison.advice.choice if comparison.advice else None
    advised = checkpoint_name(comparison, choice) if choice else ""
    shown = {main.step_name(checks.step): checks}
    if choice and comparison.own_advised_step != checks.step:
        shown[f"{advised}, to take"] = choice.checks
    by_check = [{(each.task, each.measure): each for each in own.changes} for own in shown.values()]
    dips = {(each.task, each.change.measure): each.on_the_way for each in main.summaries}
    order = {FAIL: 0, INCONCLUSIVE: 1, PASS: 2}
    changes = sorted(checks.changes, key=lambda each: (order[each.status], -abs(each.gain) if Bar.of(each) else 0))
    rows = []
    for change in changes[:_MOST_ROWS]:
        key = change.task, change.measure
        cells = [Cell.of(own[key]) if key in own else None for own in by_check]
        rows.append(Row(*key, describe.named(change.series), dips.get(key, ""), cells))
    # The sentences go from the checked checkpoint to the advised one, so the last command is the one that is left.
    commands = [each for said in text.answer if said.topic == "advice" for each in split_at_commands(said.text)[1::2]]
    return Scorecard(
        status=checks.status,
        checkpoints=list(shown),
        advised=advised,
        advised_status=choice.status if choice else "",
        rows=rows,
        more_rows=len(changes) - len(rows),
        next_command="".join(commands[-1:]),
        caveats=[each for each in text.answer if each.kind in _CAVEATS and rows],
    )
