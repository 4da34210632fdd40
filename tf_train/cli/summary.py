"""The terminal summary: the findings, the tables behind them, and what to keep in mind."""

from collections.abc import Collection, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tf_train.report.views import View
from tf_train.report.wording import Finding
from tf_train.terminal import printable

_MOST_ROWS = 60
_MOST_NOTES = 20


def print_summary(
    findings: Sequence[Finding], views: Sequence[View], notes: Sequence[str], tasks: Collection[str]
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print("Findings", style="bold")
    for finding in findings:
        console.print(printable(f"- {finding.sentence}"), soft_wrap=True)
    console.print()
    for view in views:
        rows = [row for row in view.rows if view.headers[0] != "task" or row[0] in tasks]
        if not rows:
            continue
        console.print(_table(view, rows[:_MOST_ROWS]))
        more = f"{len(rows) - _MOST_ROWS:,} more rows are in the report. " * (len(rows) > _MOST_ROWS)
        if more or view.legend:
            console.print(f"{more}{view.legend}\n", soft_wrap=True)
    for note in notes[:_MOST_NOTES]:
        console.print(printable(f"note: {note}"), soft_wrap=True)
    if len(notes) > _MOST_NOTES:
        console.print(f"note: {len(notes) - _MOST_NOTES} more notes are in the report.")


def _table(view: View, rows: Sequence[Sequence[str]]) -> Table:
    table = Table(title=view.title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for place, header in enumerate(view.headers):
        table.add_column(header, justify="left" if place < view.labels else "right", overflow="fold")
    for before, row in zip([[""], *rows], rows, strict=False):
        table.add_row("" if row[0] == before[0] else printable(row[0]), *map(printable, row[1:]))
    return table
