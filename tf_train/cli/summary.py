"""What the terminal shows of a report: its first screen, and the notes that bear on the numbers."""

from rich.console import Console
from rich.text import Text

from tf_train.report.report_text import ReportText
from tf_train.terminal import printable

_MOST_NOTES = 8


def print_summary(text: ReportText) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for line in text.scope.split("\n"):
        console.print(printable(line))
    for finding in text.answer:
        console.print(Text.assemble("- ", (f"{finding.kind.capitalize()}. ", "bold"), printable(finding.text)))
    if text.cautions:
        console.print()
    for note in text.cautions[:_MOST_NOTES]:
        console.print(printable(f"note: {note}"))
    if (more := len(text.cautions) - _MOST_NOTES) > 0:
        console.print(f"note: the report's findings.md has {more} more.")
