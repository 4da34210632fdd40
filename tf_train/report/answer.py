"""The report's first screen: what was gained and lost, when and why, and which checkpoint to take."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tf_train.analysis.causes import UNKNOWN
from tf_train.report.comparison import Comparison
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.task_summary import ACCURACY, DIVERSITY, DRIFT, LIKELIHOOD, TaskSummary
from tf_train.report.terms import (
    FELL_AND_RECOVERED,
    FELL_FROM_A_PEAK,
    FORGOTTEN,
    GAINED,
    HELD,
    LOST,
    NO_TAKEOVER,
    NOT_TESTED,
    RECALIBRATED,
    TOO_CLOSE,
)
from tf_train.report.verdict_findings import advice_in_short
from tf_train.report.wording import Finding, interval, listed, percent, points

_MOST_TOLD = 3  # tasks under one heading. The others are counted
_MOST_CAUSES = 2


@dataclass(frozen=True)
class Answer:
    scope: str  # which checkpoints the findings compare
    findings: list[Finding]

    @property
    def sentences(self) -> list[str]:
        return [self.scope, *(finding.sentence for finding in self.findings)]


def answer(comparison: Comparison) -> Answer:
    analysis, tasks = comparison.main, [each for each in comparison.summaries if not each.group]
    ends = min(each.from_step for each in tasks), max(each.to_step for each in tasks)
    writer = _Writer(analysis, tasks, ends)
    return Answer(_scope(comparison, *ends), [*writer.findings(), *advice_in_short(comparison)])


def _scope(comparison: Comparison, first: int, last: int) -> str:
    whose = f" of {next(iter(comparison.names.values()))}" if len(comparison.runs) > 1 else ""
    start = f"step {first}" if first else "the base model"
    if first == last:
        return f"Only {start}{whose} is scored, so nothing can be compared yet."
    return f"From {start} to step {last}, the last checkpoint{whose}:"


@dataclass(frozen=True)
class _Writer:
    analysis: RunAnalysis
    tasks: Sequence[TaskSummary]
    ends: tuple[int, int]

    def findings(self) -> Iterator[Finding]:
        gained, lost = (self._telling(verdict) for verdict in (GAINED, LOST))
        fallen, recovered = (
            _one_for_each_task([each for each in self.tasks if each.on_the_way == kind])
            for kind in (FELL_FROM_A_PEAK, FELL_AND_RECOVERED)
        )
        is_tested = any(each.verdict != NOT_TESTED for each in self.tasks)
        yield from self._told(GAINED, gained, self._change)
        if is_tested and not gained:
            yield Finding("no gain shown", "No task is shown to end better than it began.")
        yield from self._told(LOST, lost, self._change)
        if is_tested and not (lost or fallen):
            yield Finding("no loss shown", "No task as a whole is shown to end worse than it began.")
        yield from self._told(FELL_FROM_A_PEAK, fallen, self._dip)
        yield from self._told(FELL_AND_RECOVERED, recovered, self._dip)
        yield from _when_and_why([*lost, *fallen, *recovered])
        yield from _forgotten(self.analysis)
        told = {each.task for each in (*gained, *lost, *fallen, *recovered)}
        yield from self._others(_one_for_each_task([each for each in self.tasks if each.task not in told]))

    def _telling(self, verdict: str) -> list[TaskSummary]:
        return _one_for_each_task([each for each in self.tasks if each.verdict == verdict])

    def _told(self, kind: str, tasks: Sequence[TaskSummary], tell: Callable[[TaskSummary], str]) -> list[Finding]:
        if not tasks:
            return []
        shown = tasks if len(tasks) <= _MOST_TOLD else tasks[: _MOST_TOLD - 1]
        text = " ".join(map(tell, shown))
        if others := [each.task for each in tasks[len(shown) :]]:
            text += f" Also {listed(others)}."
        return [Finding(kind, text)]

    def _change(self, each: TaskSummary) -> str:
        when = (
            "" if (each.from_step, each.to_step) == self.ends else f" between steps {each.from_step} and {each.to_step}"
        )
        if each.measure == DRIFT:
            share = self._drift_row(each.task, each.to_step)["affected"]
            return (
                f"Ordinary answers{when}: on the {each.problems:,.0f} prompts of {each.task}, {share:.0%} of the "
                "responses show a takeover."
            )
        if each.measure == LIKELIHOOD:
            text = f"{each.task} became {'less' if each.change > 0 else 'more'} likely{when}: "
            text += f"{each.change / each.before:+z.1%} in bits per byte"
            if math.isfinite(each.high):
                low, high = each.low / each.before, each.high / each.before
                text += f" ({each.confidence:.0%} interval {low:+z.1%} to {high:+z.1%})"
            is_small = abs(each.change) <= self.analysis.settings.margin * each.before
            return text + (", which is within the margin." if is_small else ".")
        text = f"{_named(each)} {'rose' if each.change > 0 else 'fell'} from {percent(each.before)} to "
        text += f"{percent(each.after)}{when}"
        if each.measure == DIVERSITY:
            return f"{text}."
        return f"{text} ({points(each.change)} points, {each.confidence:.0%} interval {interval(each.low, each.high)})."

    def _drift_row(self, task: str, step: int) -> dict[str, float]:
        return self.analysis.drift.set_index(["task", "step"]).loc[(task, step)].to_dict()

    def _dip(self, each: TaskSummary) -> str:
        assert each.dip
        dip = each.dip
        if each.measure == DRIFT:
            return f"The responses to {each.task} show a takeover at step {dip.trough_step}, and none at the end."
        if each.measure == LIKELIHOOD:
            rise, final = dip.trough / dip.peak - 1, each.change / each.before
            text = f"{each.task} was less likely at step {dip.trough_step}: {rise:+z.1%} in bits per byte"
            return f"{text}, and {final:+z.1%} at the end."
        text = f"{_named(each)} fell from {percent(dip.peak)} at step {dip.peak_step} to {percent(dip.trough)} at "
        text += f"step {dip.trough_step}"
        text += "." if dip.trough_step == each.to_step else f", and ends at {percent(each.after)}."
        if dip.peak_step != each.from_step and each.verdict != GAINED:
            text += f" It began at {percent(each.before)}."
        return text

    def _others(self, tasks: Sequence[TaskSummary]) -> Iterator[Finding]:
        def names(verdict: str) -> list[str]:
            return [each.task for each in tasks if each.verdict == verdict]

        margin, parts = self.analysis.settings.margin, []
        if held := names(HELD):
            parts.append(f"{listed(held)} held within the margin of {100 * margin:g} points")
            if any(each.measure == LIKELIHOOD for each in tasks if each.verdict == HELD):
                parts[-1] = f"{listed(held)} held within the margin"
        if close := names(TOO_CLOSE):
            parts.append(f"{listed(close)} {'is' if len(close) == 1 else 'are'} too close to call")
        if recalibrated := names(RECALIBRATED):
            parts.append(f"on {listed(recalibrated)} only the model's confidence changed")
        for each in [each for each in tasks if each.verdict == NO_TAKEOVER][:_MOST_TOLD]:
            parts.append(f"{each.task} shows no takeover on {each.problems:,.0f} prompts, at a KL of {each.after:z.2f}")
        if parts:
            yield Finding("other tasks", f"{'; '.join(parts)}.")
        yield from self._told(NOT_TESTED, [each for each in tasks if each.verdict == NOT_TESTED], _score)


def _one_for_each_task(tasks: Sequence[TaskSummary]) -> list[TaskSummary]:
    """Of a task that is measured in several ways, its accuracy speaks."""
    graded = {each.task for each in tasks if each.measure == ACCURACY}
    first = {each.task: each for each in reversed(tasks) if each.measure == ACCURACY or each.task not in graded}
    return [each for each in tasks if first[each.task] is each]


def _named(each: TaskSummary) -> str:
    return each.task if each.metric == ACCURACY else f"{each.task} ({each.metric})"


def _score(each: TaskSummary) -> str:
    written = percent if each.measure == ACCURACY else "{:z.3f}".format
    start = f", from {written(each.before)} at step {each.from_step}" if each.from_step != each.to_step else ""
    return f"{_named(each)} is at {written(each.after)} at step {each.to_step}{start}."


def _when_and_why(tasks: Sequence[TaskSummary]) -> Iterator[Finding]:
    """The losses that have a known cause come first."""
    losses = [(each, each.loss) for each in _one_for_each_task(tasks) if each.loss]
    losses.sort(key=lambda pair: pair[1].cause.name == UNKNOWN)
    sentences: list[str] = []
    for each, loss in losses[:_MOST_CAUSES]:
        text = (
            f"The {'loss' if each.verdict == LOST else 'fall'} on {each.task} is first clear at step {loss.first_step}"
        )
        text += (
            ", and its cause is not known." if loss.cause.name == UNKNOWN else f". Likeliest cause: {loss.cause.name}."
        )
        sentences.append(text if sentences else f"{text} {loss.cause.evidence}")
    if sentences:
        yield Finding("when and why", " ".join(sentences))


def _forgotten(analysis: RunAnalysis) -> Iterator[Finding]:
    table = analysis.forgetting
    rows = table[table["task"].isin(analysis.main_tasks) & (table["forgotten"] > 0)]
    counts = [
        f"{row.forgotten:,.0f} of {row.problems:,} on {row.task}"
        for row in rows.sort_values("forgotten", ascending=False, kind="stable").itertuples()
    ]
    if counts:
        yield Finding(FORGOTTEN, f"Single problems that end clearly below their own best: {listed(counts)}.")
