"""Everything in a run's report folder."""

import json
from importlib import import_module

from tf_train import atomic
from tf_train.analysis.comparison import Comparison
from tf_train.report.figures.redrawing import checksums, current_pictures
from tf_train.report.report_text import ReportText
from tf_train.report.table_files import as_markdown_text, write_tables
from tf_train.report.tables import TABLES
from tf_train.report.wording import Finding, as_sentence, split_at_commands
from tf_train.terminal import printable


def write_report(comparison: Comparison, text: ReportText) -> None:
    update_tables(comparison)
    write_findings(comparison, text)
    draw(comparison, text)


def write_findings(comparison: Comparison, text: ReportText) -> None:
    """All of the page's sentences, for a reader with no browser."""
    run = comparison.main.run
    blocks = [
        f"# {as_markdown_text(run.path.name)}",
        as_markdown_text(text.scope),
        _bullets(text.answer),
    ]
    if text.findings:
        blocks += ["## All findings", _bullets(text.findings)]
    if text.notes:
        blocks += ["## Notes", "\n".join(f"- {_sentence(as_sentence(note))}" for note in text.notes)]
    atomic.write_text(run.report / "findings.md", "\n\n".join(blocks) + "\n")


def _sentence(text: str) -> str:
    parts = split_at_commands(printable(text))
    return "".join(f"`{part}`" if n % 2 else as_markdown_text(part) for n, part in enumerate(parts))


def _bullets(found: list[Finding]) -> str:
    return "\n".join(f"- **{each.kind.capitalize()}.** {_sentence(each.in_full)}" for each in found)


def update_tables(comparison: Comparison) -> bool:
    """Whether any has changed."""
    folder = comparison.main.run.report
    before = checksums(folder, "csv")
    write_tables({name: make(comparison) for name, make in TABLES.items()}, folder)
    atomic.write_text(folder / "verdict.json", json.dumps(comparison.verdict, indent=2, allow_nan=False) + "\n")
    return checksums(folder, "csv") != before


def prepare_to_draw() -> None:
    """Half of the time that a small report takes is in these imports."""
    for name in ("figures.figure_files", "page.page"):
        import_module(f"tf_train.report.{name}")


def draw(comparison: Comparison, text: ReportText) -> None:
    from tf_train.report.page.page import write_page

    write_page(comparison, text, current_pictures(comparison))
