"""The report's first screen: what was gained and lost, when and why, and which checkpoint to take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tf_train.analysis.causes import UNKNOWN
from tf_train.analysis.change import FAIL, GAINED, HELD, LOST, NOT_TESTED, PASS, RECALIBRATED, TOO_CLOSE
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.losses import FELL_AND_RECOVERED, FELL_FROM_A_PEAK, NO_TAKEOVER, TaskSummary
from tf_train.analysis.remedies import PLAIN
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import ACCURACY
from tf_train.report.advice_findings import ScoringOf, status_and_advice
from tf_train.report.describe import describe, value
from tf_train.report.findings import continual_findings
from tf_train.report.forgetting_findings import FORGOTTEN
from tf_train.report.remedy_findings import goal_finding
from tf_train.report.wording import Finding, Subject, about
from tf_train.terminal import listed, number_of, step_list

_MOST_TOLD = 3  # tasks under one heading. The others are named
_MOST_CAUSES = 2
_NO_CLEAR_CHANGE = "no clear change"
SHOWN_BY_ROWS = (GAINED, LOST, FELL_FROM_A_PEAK, FELL_AND_RECOVERED, _NO_CLEAR_CHANGE, PASS, FAIL)  # of the scorecard


def scope(comparison: Comparison) -> str:
    """Which checkpoints the answer compares."""
    if not comparison.main.summaries:
        return "No task can be checked on this model."
    (first, last), name = _ends(comparison.main), next(iter(comparison.names.values()))
    whose = f" of {'the plain fine-tune' if name == PLAIN else name}" if len(comparison.runs) > 1 else ""
    start = f"step {first}" if first else "the base model"
    if first == last:
        return f"Only {start}{whose} is scored, so nothing can be compared yet."
    return f"From {start} to step {last}{whose or ', the last checkpoint' * (last == comparison.main.last_step)}:"


def answer(comparison: Comparison, scoring: ScoringOf) -> Iterator[Finding]:
    analysis, ends = comparison.main, _ends(comparison.main)
    tasks = [each for each in analysis.summaries if not each.group]

    def having(kind: str) -> list[TaskSummary]:
        return _one_for_each_task([each for each in tasks if kind in (each.verdict, each.on_the_way)])

    def change(each: TaskSummary) -> str:
        text = describe(each.change, with_steps=(each.change.from_step, each.change.to_step) != ends)
        return f"{text} It was at {turn}." if each.verdict == LOST and (turn := turning_point(each)) else text

    gained, lost, fallen, recovered = map(having, (GAINED, LOST, FELL_FROM_A_PEAK, FELL_AND_RECOVERED))
    told = {each.task for each in (*gained, *lost, *fallen, *recovered)}
    others = _one_for_each_task([each for each in tasks if each.task not in told])
    doubted = [each for each in others if each.verdict == TOO_CLOSE and each.change.doubt]
    untested = [each for each in others if each.verdict == NOT_TESTED]
    yield from _overlap(tasks)
    yield from _told(GAINED, gained, change)
    yield from _told(LOST, lost, change)
    yield from _told(FELL_FROM_A_PEAK, fallen, _dip)
    yield from _told(FELL_AND_RECOVERED, recovered, _dip)
    yield from _told(TOO_CLOSE, doubted, change)
    yield from _told(NOT_TESTED, untested, change)
    yield from _without_change([each for each in others if each not in doubted])
    yield from _when_and_why([*lost, *fallen, *recovered])
    yield from continual_findings(comparison)
    if steps := sorted(analysis.steps.intersection(analysis.state.evaluation.sweep.own_template_steps)):
        yield Finding(
            "another template", f"Step {step_list(steps)} has a chat template of its own, and is scored with it."
        )
    if comparison.remedies and not comparison.is_repair and (goal := goal_finding(comparison.remedies)):
        yield replace(goal, topic="advice")
    yield from (replace(each, topic="advice") for each in status_and_advice(comparison, scoring))
    yield from _forgotten(analysis)


def _ends(analysis: RunAnalysis) -> tuple[int, int]:
    changes = [each.change for each in analysis.summaries]
    return min((each.from_step for each in changes), default=0), max((each.to_step for each in changes), default=0)


def _one_for_each_task(tasks: Sequence[TaskSummary]) -> list[TaskSummary]:
    """Of a task that is measured in several ways, its accuracy speaks."""
    first = {each.task: each for each in reversed(tasks)}
    first |= {each.task: each for each in tasks if each.measure == ACCURACY}
    return [each for each in tasks if first[each.task] is each]


def _told(kind: str, tasks: Sequence[TaskSummary], tell: Callable[[TaskSummary], str]) -> Iterator[Finding]:
    shown = tasks if len(tasks) <= _MOST_TOLD else tasks[: _MOST_TOLD - 1]
    changes = [each.dip if each.dip and kind == each.on_the_way else each.change for each in tasks]
    yield from (Finding(kind, tell(each), about(change)) for each, change in zip(shown, changes, strict=False))
    if others := changes[len(shown) :]:
        yield Finding(kind, f"Also {listed([each.task for each in others])}.", about(*others))


def _overlap(tasks: Sequence[TaskSummary]) -> Iterator[Finding]:
    counts = {each.task: each.change.series.overlapping for each in tasks}
    if parts := [f"{number_of(count, 'problem')} of {task}" for task, count in counts.items() if count]:
        text = f"The training data overlaps {listed(parts)}. The verdicts and the advice use the other problems only."
        yield Finding("overlap", text)


def _dip(each: TaskSummary) -> str:
    assert each.dip
    change, text = each.change, describe(each.dip, with_steps=True)
    if each.dip.from_step != change.from_step and each.verdict != GAINED:
        text += f" It began at {value(change.series, change.before)}."
    return text + f" It ends at {value(change.series, change.after)}." * (each.dip.to_step != change.to_step)


def turning_point(each: TaskSummary) -> str:
    """The peak or the low that a task's two ends would hide, such as "60.0% at step 1"."""
    change, dip = each.change, each.dip
    if not dip or (each.verdict == LOST and dip.gain >= change.gain):
        return ""
    is_peak = dip.from_step != change.from_step and each.on_the_way != FELL_AND_RECOVERED
    step = dip.from_step if is_peak else dip.to_step
    return f"{value(change.series, change.series.means[step])} at step {step}"


def _without_change(tasks: Sequence[TaskSummary]) -> Iterator[Finding]:
    ways = {
        HELD: "{} held within the margin",
        TOO_CLOSE: "it is too close to call on {}",
        RECALIBRATED: "confidence changed more than knowledge on {}",
        NO_TAKEOVER: "no takeover is shown on {}",
    }
    for step in sorted({each.change.to_step for each in tasks}, reverse=True):
        names = {
            way: [e.task for e in tasks if (e.verdict, e.change.to_step) == (key, step)] for key, way in ways.items()
        }
        if parts := [way.format(listed(own)) for way, own in names.items() if own]:
            changes = [each.change for each in tasks if each.change.to_step == step]
            yield Finding(_NO_CLEAR_CHANGE, f"At step {step}, {'; '.join(parts)}.", about(*changes))


def _when_and_why(tasks: Sequence[TaskSummary]) -> Iterator[Finding]:
    """The losses that have a known cause come first."""
    losses = [each.loss for each in _one_for_each_task(tasks) if each.loss]
    for place, loss in enumerate(sorted(losses, key=lambda loss: loss.cause.name == UNKNOWN)[:_MOST_CAUSES]):
        why = (
            ", and its cause is not known." if loss.cause.name == UNKNOWN else f". Likeliest cause: {loss.cause.name}."
        )
        text = f"The loss on {loss.fall.task} is first clear at step {loss.first_step}{why}"
        yield Finding("when and why", text if place else f"{text} {loss.cause.evidence}", about(loss.fall))


def _forgotten(analysis: RunAnalysis) -> Iterator[Finding]:
    rows_at: dict[int, list[Any]] = {}
    for row in sorted(analysis.main_rows(analysis.forgetting), key=lambda row: -row.forgotten):
        if row.forgotten > 0:
            rows_at.setdefault(int(row.steps.split()[-1]), []).append(row)
    for step, rows in sorted(rows_at.items(), reverse=True):
        counts = listed([f"{row.forgotten:,.0f} of {row.problems:,} on {row.task}" for row in rows])
        text = f"At step {step}, some problems are clearly below their own best: {counts}."
        yield Finding(FORGOTTEN, text, [Subject(row.task, story=FORGOTTEN) for row in rows])
