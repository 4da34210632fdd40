"""All that the tables say about one run, in plain sentences with their uncertainty."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from tf_train.report import accuracy_findings, forgetting_findings, loss_findings
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.wording import Finding

_MOST_OF_A_KIND = 6
_PARTS: dict[str, list[Callable[[RunAnalysis], Iterator[Finding]]]] = {  # by the section of the page
    "tasks": [
        accuracy_findings.untested_findings,
        accuracy_findings.change_findings,
        accuracy_findings.turn_findings,
        loss_findings.diversity_findings,
        loss_findings.margin_findings,
        loss_findings.likelihood_findings,
    ],
    "drift": [loss_findings.drift_findings],
    "advice": [accuracy_findings.blend_findings],
    "phases": [accuracy_findings.selective_findings, accuracy_findings.recovery_findings],
    "forgetting": [forgetting_findings.forgetting_findings],
    "sampling": [forgetting_findings.sampling_findings, forgetting_findings.keep_findings],
}


def findings(analysis: RunAnalysis) -> list[Finding]:
    found = []
    for topic, parts in _PARTS.items():
        for part in parts:
            for kind, group in groupby(part(analysis), lambda each: each.kind):
                own = list(group)
                if (more := len(own) - _MOST_OF_A_KIND) > 1:
                    own[_MOST_OF_A_KIND:] = [Finding(kind, f"{more} more like these are in the tables.")]
                found += [replace(each, topic=topic) for each in own]
    return found
