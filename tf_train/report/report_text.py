"""All of a report's sentences."""

from collections.abc import Collection
from dataclasses import dataclass

from tf_train.report.answer import Answer, answer
from tf_train.report.comparison import Comparison
from tf_train.report.findings import findings
from tf_train.report.notes import notes
from tf_train.report.verdict_findings import verdict_findings
from tf_train.report.wording import Finding, Hint


@dataclass(frozen=True)
class ReportText:
    """What the page, the terminal and a notebook all show."""

    answer: Answer
    findings: list[Finding]
    notes: list[str]

    @property
    def cautions(self) -> list[str]:
        return [note for note in self.notes if not isinstance(note, Hint)]


def report_text(comparison: Comparison, saved_steps: Collection[int]) -> ReportText:
    own = comparison.main
    said = [*verdict_findings(comparison), *findings(own)]
    return ReportText(answer(comparison), said, [*comparison.notes(), *notes(own, saved_steps)])
