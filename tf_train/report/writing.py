"""Everything in a run's report folder."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass

from tf_train.report.comparison import Comparison
from tf_train.report.export import write_tables
from tf_train.report.findings import findings
from tf_train.report.notes import notes
from tf_train.report.tables import TABLES
from tf_train.report.verdict_findings import verdict_findings
from tf_train.report.views import View, views
from tf_train.report.wording import Finding


@dataclass(frozen=True)
class ReportText:
    """What the page, the terminal and a notebook all show."""

    findings: list[Finding]
    views: list[View]
    notes: list[str]
    main_tasks: list[str]


def report_text(comparison: Comparison, saved_steps: Collection[int]) -> ReportText:
    own = comparison.main
    said = [*verdict_findings(comparison), *findings(own)]
    return ReportText(said, views(comparison), [*comparison.notes(), *notes(own, saved_steps)], own.all_tasks)


def write_report(comparison: Comparison, text: ReportText) -> None:
    update_tables(comparison)
    draw(comparison, text)


def update_tables(comparison: Comparison) -> bool:
    """Whether any has changed."""
    folder = comparison.main.run.report

    def digests() -> dict[str, int]:
        return {path.name: zlib.crc32(path.read_bytes()) for path in folder.glob("*.csv")}

    before = digests()
    write_tables({name: make(comparison) for name, make in TABLES.items()}, folder)
    return digests() != before


def draw(comparison: Comparison, text: ReportText) -> None:
    from tf_train.report.figures.figure_files import write_figures
    from tf_train.report.page.page import write_page

    write_page(comparison, text.findings, text.views, text.notes, write_figures(comparison))
