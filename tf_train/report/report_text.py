"""All of a report's sentences."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from tf_train.analysis.comparison import Comparison
from tf_train.report import findings, forgetting_findings
from tf_train.report.advice_findings import ScoringOf, advice_findings
from tf_train.report.answer import answer, scope
from tf_train.report.comparison_notes import comparison_notes
from tf_train.report.notes import notes
from tf_train.report.remedy_findings import remedy_findings
from tf_train.report.scorecard import Scorecard, scorecard
from tf_train.report.wording import Finding, Hint

_MOST_OF_A_KIND = 6


@dataclass(frozen=True)
class ReportText:
    """What the page, the terminal and a notebook all show."""

    scope: str  # which checkpoints the answer compares
    answer: list[Finding]
    scorecard: Scorecard
    findings: list[Finding]
    notes: list[str]

    @property
    def cautions(self) -> list[str]:
        return [note for note in self.notes if not isinstance(note, Hint)]


def report_text(comparison: Comparison, saved_steps: Collection[int], scoring: ScoringOf) -> ReportText:
    own, remedies = comparison.main, comparison.remedies
    first_screen = list(answer(comparison, scoring))
    sections = {  # of the page
        "advice": [
            *(each for each in first_screen if each.topic == "advice"),
            *advice_findings(comparison),
            *(remedy_findings(remedies) if remedies else ()),
            *findings.blend_findings(own),
        ],
        "tasks": [*findings.change_findings(own), *forgetting_findings.training_problem_findings(own)],
        "drift": list(findings.drift_findings(own)),
        "phases": [*findings.continual_findings(comparison), *findings.phase_findings(own)],
        "forgetting": list(forgetting_findings.forgetting_findings(own)),
        "sampling": [
            *forgetting_findings.sampling_findings(own),
            *forgetting_findings.average_findings(own),
            *forgetting_findings.keep_findings(own),
        ],
    }
    said = [replace(each, topic=topic) for topic, found in sections.items() for each in _not_too_many(found)]
    all_notes = [*comparison_notes(comparison), *notes(own, saved_steps)]
    return ReportText(scope(comparison), first_screen, scorecard(comparison, first_screen), said, all_notes)


def _not_too_many(found: Iterable[Finding]) -> Iterator[Finding]:
    for kind, group in groupby(found, lambda each: each.kind):
        own = list(group)
        if (more := len(own) - _MOST_OF_A_KIND) > 1:
            own[_MOST_OF_A_KIND:] = [Finding(kind, f"{more} more like these are in the tables.")]
        yield from own
