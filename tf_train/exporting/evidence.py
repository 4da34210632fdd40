"""What a run's results say about one checkpoint, in the report's own words, as Markdown for its card."""

from collections.abc import Iterator
from dataclasses import dataclass

from tf_train.analysis.advice import Advice, not_checked
from tf_train.analysis.change import GAINED, LOST
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.run_series import Checks
from tf_train.analysis.series import ACCURACY, DIVERSITY, KL, LIKELIHOOD, TAKEOVER
from tf_train.exporting.markdown import name, text
from tf_train.report.describe import describe, describe_advice, describe_checks


@dataclass(frozen=True)
class Evidence:
    step: int
    analysis: RunAnalysis | None  # None where the run is not scored
    advice: Advice | None = None  # that names this checkpoint
    is_alone: bool = False  # that advice is for this run by itself, and not over the whole study

    @property
    def checks(self) -> Checks | None:
        """None where it is not scored."""
        return self.analysis.series.checks(self.step) if self.analysis and self.step in self.analysis.steps else None

    def standing(self) -> Iterator[str]:
        if not self.checks:
            yield "**This checkpoint was not scored, so nothing was checked.**"
            return
        found = [describe_checks(self.checks, "This checkpoint", name)] if self.step else []
        found += [describe_advice(self.advice, "it", name)] if self.advice else []
        yield from (f"**{each.kind.capitalize()}.** {each.text}" for each in found)
        if not self.advice:
            yield "It was chosen by hand, and is not one that the report advised."
            return
        among = " It is the best of its own run, and was not compared with the study's others." * self.is_alone
        yield f"Quote that gain: the one below is on the problems that picked it, and may flatter it.{among}"

    def results(self) -> dict[str, list[str]]:
        """By heading."""
        if not (self.analysis and self.checks):
            return {}
        run, found = self.analysis.series, {"Gained": list[str](), "Lost": [], "Other results": []}
        for series in run.of(ACCURACY, DIVERSITY, LIKELIHOOD, TAKEOVER, KL):
            change = run.check(series, self.step)
            verdict = None if series.measure == KL else change.verdict  # it says how far, and not whether for the worse
            if self.step in series.place and not series.group and (series.measure != DIVERSITY or verdict == LOST):
                heading = "Gained" if verdict == GAINED else "Lost" if verdict == LOST else "Other results"
                found[heading].append(describe(change, name))
        if self.step and 0 in self.analysis.steps:
            found["Gained"] = found["Gained"] or ["No gain is established on the tasks that were scored."]
            found["Lost"] = found["Lost"] or ["No loss is established. That does not show that nothing was lost."]
        return found

    def not_checked(self) -> list[str]:
        if not (self.analysis and self.checks):
            return ["Everything: this checkpoint was not scored on any task."]
        unscored = (each.task for each in self.analysis.series.checked if self.step not in each.place)
        gaps = [f"{name(task)}: the run has this task, but no result at this step." for task in unscored]
        return gaps + [text(f"{gap[0].upper()}{gap[1:]}.") for gap in not_checked(self.analysis.series)]
