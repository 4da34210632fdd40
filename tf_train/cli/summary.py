"""What the terminal shows of a report: its scorecard, and the notes that bear on the numbers."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from tf_train.analysis.change import FAIL, INCONCLUSIVE, PASS
from tf_train.report.describe import before_and_after, bounds, named, size
from tf_train.report.report_text import ReportText
from tf_train.report.scorecard import Bar, Row, Scorecard
from tf_train.report.wording import aligned
from tf_train.terminal import printable

_LINES, _FEWEST_ROWS, _MOST_NOTES = 12, 4, 6
_HALF_A_BAR = 6  # characters
_COLOURS = {PASS: "green", FAIL: "red", INCONCLUSIVE: "yellow"}


def print_summary(text: ReportText) -> None:
    console, card = Console(markup=False, highlight=False, emoji=False, soft_wrap=True), text.scorecard
    if card.rows:
        take = f"Take {card.advised} ({card.advised_status})." if card.advised else "No checkpoint is advised."
        status = (f"{card.status.capitalize()}: ", f"bold {_COLOURS[card.status]}")
        console.print(Text.assemble(status, printable(f"{card.checked} against the base model. {take}")))
    for line in _table(card) if card.rows else text.scope.split("\n"):
        console.print(printable(line))
    for finding in card.remarks:
        console.print(Text.assemble("- ", (f"{finding.kind.capitalize()}. ", "bold"), printable(finding.text)))
    if card.next_step:
        console.print(Text.assemble(("Next: ", "bold"), printable(card.next_step)))
    if text.cautions:
        console.print()
    for note in text.cautions[:_MOST_NOTES]:
        console.print(printable(f"note: {note}"))
    if (more := len(text.cautions) - _MOST_NOTES) > 0:
        console.print(f"note: the report's findings.md has {more} more.")


def _table(card: Scorecard) -> Iterator[str]:
    """It takes the lines that the heading, its own header, the remarks and the next step leave."""
    room = max(_FEWEST_ROWS, _LINES - 2 - len(card.remarks) - bool(card.next_step))
    shown = card.rows if len(card.rows) <= room else card.rows[: room - 1]
    header = ["check", "status", "from the base", "change (interval)", "# is past the margin"]
    yield from aligned([[*header, "to take" * card.has_two_checkpoints, ""], *map(_cells, shown)], indent="  ")
    if others := Counter(row.checked.status for row in card.rows[len(shown) :]):
        counts = ", ".join(f"{count} {status}" for status, count in others.items())
        yield f"  {others.total()} more checks are in the report: {counts}."


def _cells(row: Row) -> list[str]:
    change = row.checked
    moved = f"{size(change)} ({bounds(change)})" if bounds(change) else size(change)
    advised = f"{row.advised.status}, {size(row.advised)}" if row.advised else ""
    bar = _drawn(place) if (place := Bar.of(change)) else ""
    return [named(change.series), change.status, before_and_after(change), moved, bar, advised, row.on_the_way]


def _drawn(bar: Bar) -> str:
    """Such as `####-o-|-    `: a loss beyond the margin, the change within its interval, and no change."""
    margin, gain, low, high = (round(_HALF_A_BAR * each) for each in (bar.margin, bar.gain, bar.low, bar.high))
    places = range(-_HALF_A_BAR, _HALF_A_BAR + 1)
    marks = {place: "#" if place < min(margin, 0) else " " for place in places}
    marks |= dict.fromkeys(range(low, high + 1), "-") | {0: "|"}
    return "".join((marks | {gain: "o"}).values())
