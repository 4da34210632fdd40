"""Everything in a run's report folder."""

from collections.abc import Collection
from dataclasses import dataclass

from tf_train.report.comparison import Comparison
from tf_train.report.export import write_tables
from tf_train.report.findings import Finding, findings
from tf_train.report.notes import notes
from tf_train.report.views import View, views

_OF_THE_RUN = (
    *("accuracy", "forgetting", "phases", "temporal_sampling", "checkpoints_alone", "problems", "transitions"),
    *("selective", "recovery", "turning_points", "keep", "ship"),
)


@dataclass(frozen=True)
class Written:
    findings: list[Finding]
    views: list[View]
    notes: list[str]


def write_report(comparison: Comparison, saved_steps: Collection[int]) -> Written:
    own = comparison.main
    tables = {name: getattr(own, name) for name in _OF_THE_RUN}
    tables["forgotten"] = own.problems[own.problems["forgotten"]] if len(own.problems) else own.problems
    tables |= {"runs": comparison.scores, "agreement": comparison.agreement, "claims": comparison.claims}
    write_tables(tables | {"trade_off": comparison.trade_off}, own.run.report)
    written = Written(findings(own), views(comparison), [*notes(own, saved_steps), *comparison.notes()])
    draw(comparison, written)
    return written


def draw(comparison: Comparison, written: Written) -> None:
    from tf_train.report.figures.figure_files import write_figures
    from tf_train.report.page.page import write_page

    write_page(comparison, written.findings, written.views, written.notes, write_figures(comparison))
