"""The report's first screen: what was gained and lost, when and why, and which checkpoint to take."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tf_train.analysis.causes import UNKNOWN
from tf_train.analysis.takeover import FEWEST_PROMPTS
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
from tf_train.report.verdict import PLAIN
from tf_train.report.verdict_findings import advice_in_short
from tf_train.report.wording import Finding, interval, listed, percent, points
from tf_train.terminal import number_of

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
    return Answer(_scope(comparison, *ends), [*writer.changes(), *advice_in_short(comparison), *writer.the_rest()])


def _scope(comparison: Comparison, first: int, last: int) -> str:
    name = next(iter(comparison.names.values()))
    whose = f" of {'the plain fine-tune' if name == PLAIN else name}" if len(comparison.runs) > 1 else ""
    start = f"step {first}" if first else "the base model"
    if first == last:
        return f"Only {start}{whose} is scored, so nothing can be compared yet."
    return f"From {start} to step {last}{whose or ', the last checkpoint'}:"


@dataclass(frozen=True)
class _Writer:
    analysis: RunAnalysis
    tasks: Sequence[TaskSummary]
    ends: tuple[int, int]

    def changes(self) -> Iterator[Finding]:
        gained, lost = (self._telling(verdict) for verdict in (GAINED, LOST))
        fallen, recovered = (
            _one_for_each_task([each for each in self.tasks if each.on_the_way == kind])
            for kind in (FELL_FROM_A_PEAK, FELL_AND_RECOVERED)
        )
        is_tested = any(each.verdict != NOT_TESTED for each in self.tasks)
        yield from _told(GAINED, gained, self._change)
        if is_tested and not gained:
            yield Finding("no gain shown", "No task is shown to end better than it began.")
        yield from _told(LOST, lost, self._change)
        if is_tested and not (lost or fallen):
            yield Finding("no loss shown", "No task as a whole is shown to end worse than it began.")
        yield from _told(FELL_FROM_A_PEAK, fallen, self._dip)
        yield from _told(FELL_AND_RECOVERED, recovered, self._dip)
        yield from _when_and_why([*lost, *fallen, *recovered])

    def _telling(self, verdict: str) -> list[TaskSummary]:
        own = _one_for_each_task([each for each in self.tasks if each.verdict == verdict])
        return sorted(own, key=lambda each: (each.task != self.analysis.target, -each.size))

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
            text = f"The texts of {each.task} became {'less' if each.change > 0 else 'more'} likely{when}: "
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
        text += f" ({points(each.change)} points, {each.confidence:.0%} interval {interval(each.low, each.high)})."
        return text + _turn_of_a_loss(each)

    def _drift_row(self, task: str, step: int) -> dict[str, float]:
        return self.analysis.drift.set_index(["task", "step"]).loc[(task, step)].to_dict()

    def _dip(self, each: TaskSummary) -> str:
        assert each.dip
        dip = each.dip
        if each.measure == DRIFT:
            return f"The responses to {each.task} show a takeover at step {dip.trough_step}, and none at the end."
        if each.measure == LIKELIHOOD:
            rise, final = dip.trough / dip.peak - 1, each.change / each.before
            text = f"The texts of {each.task} were less likely at step {dip.trough_step}: {rise:+z.1%} in bits per byte"
            return f"{text}, and {final:+z.1%} at the end."
        text = f"{_named(each)} fell from {percent(dip.peak)} at step {dip.peak_step} to {percent(dip.trough)} at "
        text += f"step {dip.trough_step}"
        text += "." if dip.trough_step == each.to_step else f", and ends at {percent(each.after)}."
        if dip.peak_step != each.from_step and each.verdict != GAINED:
            text += f" It began at {percent(each.before)}."
        return text

    def the_rest(self) -> Iterator[Finding]:
        """It follows the advice, which may be for another checkpoint, so each sentence names its step."""
        told = {each.task for each in self.tasks if each.verdict in (GAINED, LOST) or each.dip}
        tasks = _one_for_each_task([each for each in self.tasks if each.task not in told])
        yield from _forgotten(self.analysis)
        for step in sorted({each.to_step for each in tasks}, reverse=True):
            yield from _without_change([each for each in tasks if each.to_step == step], step)
        yield from _told(NO_TAKEOVER, [each for each in tasks if each.verdict == NO_TAKEOVER], _without_takeover)
        yield from _told(NOT_TESTED, [each for each in tasks if each.verdict == NOT_TESTED], _score)


def _without_change(tasks: Sequence[TaskSummary], step: int) -> Iterator[Finding]:
    def names(verdict: str) -> list[str]:
        return [each.task for each in tasks if each.verdict == verdict]

    parts = []
    if held := names(HELD):
        parts.append(f"{listed(held)} held within the margin")
    if close := names(TOO_CLOSE):
        parts.append(f"{listed(close)} {'is' if len(close) == 1 else 'are'} too close to call")
    if parts:
        yield Finding("no clear change", f"At step {step}, {', and '.join(parts)}.")
    if recalibrated := names(RECALIBRATED):
        yield Finding(
            RECALIBRATED, f"At step {step}, confidence has changed more than knowledge on {listed(recalibrated)}."
        )


def _told(kind: str, tasks: Sequence[TaskSummary], tell: Callable[[TaskSummary], str]) -> Iterator[Finding]:
    shown = tasks if len(tasks) <= _MOST_TOLD else tasks[: _MOST_TOLD - 1]
    yield from (Finding(kind, tell(each)) for each in shown)
    if others := [each.task for each in tasks[len(shown) :]]:
        yield Finding(kind, f"Also {listed(others)}.")


def _one_for_each_task(tasks: Sequence[TaskSummary]) -> list[TaskSummary]:
    """Of a task that is measured in several ways, its accuracy speaks."""
    graded = {each.task for each in tasks if each.measure == ACCURACY}
    first = {each.task: each for each in reversed(tasks) if each.measure == ACCURACY or each.task not in graded}
    return [each for each in tasks if first[each.task] is each]


def _named(each: TaskSummary) -> str:
    return each.task if each.metric == ACCURACY else f"{each.task} ({each.metric})"


def _without_takeover(each: TaskSummary) -> str:
    prompts = f"the {number_of(int(each.problems), 'prompt')} of {each.task}"
    few = f", though it takes {FEWEST_PROMPTS} or more to tell" if each.problems < FEWEST_PROMPTS else ""
    return f"Step {each.to_step} shows none on {prompts}{few}. Its KL from the base is {each.after:z.2f}."


def _turn_of_a_loss(each: TaskSummary) -> str:
    """Its two ends alone would hide a peak or a low between them."""
    if not (dip := each.dip) or each.verdict != LOST:
        return ""
    if dip.peak_step != each.from_step and dip.peak > each.before:
        return f" It had reached {percent(dip.peak)} at step {dip.peak_step}."
    if dip.trough_step != each.to_step and dip.trough < each.after:
        return f" It was down to {percent(dip.trough)} at step {dip.trough_step}."
    return ""


def _score(each: TaskSummary) -> str:
    written = percent if each.measure == ACCURACY else "{:z.3f}".format
    start = f", from {written(each.before)} at step {each.from_step}" if each.from_step != each.to_step else ""
    return f"{_named(each)} is at {written(each.after)} at step {each.to_step}{start}."


def _when_and_why(tasks: Sequence[TaskSummary]) -> Iterator[Finding]:
    """The losses that have a known cause come first."""
    losses = [(each, each.loss) for each in _one_for_each_task(tasks) if each.loss]
    losses.sort(key=lambda pair: pair[1].cause.name == UNKNOWN)
    for place, (each, loss) in enumerate(losses[:_MOST_CAUSES]):
        noun = "loss" if each.verdict == LOST else "fall"
        text = f"The {noun} on {each.task} is first clear at step {loss.first_step}"
        if loss.cause.name == UNKNOWN:
            text += ", and its cause is not known."
        else:
            text += f". Likeliest cause: {loss.cause.name}."
        yield Finding("when and why", text if place else f"{text} {loss.cause.evidence}")


def _forgotten(analysis: RunAnalysis) -> Iterator[Finding]:
    table = analysis.forgetting
    rows = table[table["task"].isin(analysis.main_tasks) & (table["forgotten"] > 0)]
    counts_at: dict[int, list[str]] = {}
    for row in rows.sort_values("forgotten", ascending=False, kind="stable").itertuples():
        last_step = int(str(row.steps).split()[-1])
        counts_at.setdefault(last_step, []).append(f"{row.forgotten:,.0f} of {row.problems:,} on {row.task}")
    for step, counts in sorted(counts_at.items(), reverse=True):
        yield Finding(FORGOTTEN, f"At step {step}, some problems are clearly below their own best: {listed(counts)}.")
