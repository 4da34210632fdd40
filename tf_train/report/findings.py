"""What the tables say about each task, phase and loss, in plain sentences."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from tf_train.analysis.causes import UNKNOWN
from tf_train.analysis.change import GAINED, HELD, LOST, NOT_TESTED, RECALIBRATED, TOO_CLOSE, Change
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.phases import RECOVERED_SHARE
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import ACCURACY, DIVERSITY, FIRST_TOKEN_KL, KL, LEAD, LIKELIHOOD, TAKEOVER
from tf_train.report.describe import describe, way_to_decide
from tf_train.report.wording import Finding, Subject, about, clipped, percent, points
from tf_train.terminal import listed

_ORDER = [LOST, GAINED, RECALIBRATED, HELD, TOO_CLOSE, NOT_TESTED]


def change_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    """Accuracy phase by phase, and then the other measures over the whole run."""
    run = analysis.series
    accuracies = [each for each in run.of(ACCURACY) if not each.group]
    by_phase = [
        (span, run.change(e, span.start, span.end)) for e in accuracies for span in run.spans(e) if not span.blend
    ]
    for span, change in sorted(by_phase, key=lambda pair: (pair[0].end, *_rank(pair[1]))):
        found = _finding(analysis, change)
        yield found if analysis.one_phase else replace(found, text=f"In phase {span.name}, {found.text}")
    for turn in (turn for turn in analysis.turns if turn.declined and not turn.decline.series.group):
        decline, whole = turn.decline, run.whole_run(turn.decline.series)
        if (decline.from_step, decline.to_step) != (whole.from_step, whole.to_step):
            yield replace(_finding(analysis, decline), kind="fell")
        if turn.rebounded:
            yield Finding("rose", f"Then {describe(turn.rebound, with_steps=True)}", about(turn.rebound))
    yield from _over_the_run(analysis, LIKELIHOOD)
    yield from (_finding(analysis, each.fall) for each in analysis.losses if each.fall.measure == DIVERSITY)
    for series in (each for each in run.of(LEAD) if not each.group):
        accuracy = run.whole_run(run.series[series.task, ACCURACY])
        if (change := run.whole_run(series)).verdict == LOST and accuracy.verdict in (HELD, TOO_CLOSE):
            doubt = "That is the right choice's lead in log-likelihood, which a change of confidence alone can move."
            yield Finding("lead fell", f"{describe(change, with_steps=True)} {doubt}", about(change))


def drift_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    yield from _over_the_run(analysis, TAKEOVER)
    for series in analysis.series.of(KL, FIRST_TOKEN_KL):
        change = analysis.series.whole_run(series)
        yield Finding("drift", describe(change, with_steps=True), about(change))


def _over_the_run(analysis: RunAnalysis, measure: str) -> Iterator[Finding]:
    """With the worst step, where that is another."""
    changes = [analysis.series.whole_run(each) for each in analysis.series.of(measure) if not each.group]
    changes += [each.fall for each in analysis.losses if each.fall.measure == measure and each.fall not in changes]
    return (_finding(analysis, each) for each in sorted(changes, key=_rank))


def _rank(change: Change) -> tuple[int, float]:
    return _ORDER.index(change.verdict), -abs(change.gain)


def _finding(analysis: RunAnalysis, change: Change) -> Finding:
    text = describe(change, with_steps=True) + way_to_decide(change)
    for loss in (each for each in analysis.losses if each.fall is change):
        cause = loss.cause
        text += f" It is already clear at step {loss.first_step}." * (loss.first_step < change.to_step)
        text += f" {'Cause unknown' if cause.name == UNKNOWN else f'Likeliest cause: {cause.name}'}. {cause.evidence}"
        if shown := next((each for each in cause.examples if each.question and cause.name != UNKNOWN), None):
            text += f' For example, "{clipped(shown.question, 70)}" gets "{clipped(shown.after, 70)}".'
    return Finding(change.verdict, text, about(change))


def blend_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    for phase in (each for each in analysis.state.training.trained if each.method == "blend"):
        steps = [step for step in sorted(analysis.blend_steps) if phase.start < step <= phase.end]
        if steps and phase.averaged:
            text = f"Step {phase.end} is no further training, but the mean of steps {listed(phase.averaged, 8)}."
            yield Finding("blends", text)
        elif steps:
            weights = listed([f"{analysis.blend_weights[step]:g}" for step in steps], 8)
            toward = f"step {phase.toward}" if phase.toward else "the base"
            which = f"Step {steps[0]} is" if len(steps) == 1 else f"Steps {listed(steps, 8)} are"
            text = f"{which} no further training, but step {phase.parent} blended with {weights} of {toward}."
            yield Finding("blends", text)


def phase_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    pairs = analysis.selective
    for (phase, task), held in pairs[pairs["selective"]].groupby(["phase", "task"], sort=False) if len(pairs) else ():
        text = f"The fall of {task} in phase {phase} is selective: {listed(held['other'].tolist())} held or rose"
        is_known = held["training_known"].all()
        text += (
            " without being trained on." if is_known else ". Set report.trained_on to say what that phase trained on."
        )
        yield Finding("selective", text, [Subject(task)])
    for row in sorted(analysis.main_rows(analysis.trained_recovery), key=lambda row: row.measure == "gain_kept"):
        verb, noun = ("rose", "rise") if row.measure == "gain_kept" else ("fell", "fall")
        text = (
            f"{row.task} {verb} from {percent(row.baseline)} to {percent(row.before)} in phase {row.phase}, and is at "
            f"{percent(row.after)} after phase {row.recovery}."
        )
        if row.value >= 0:
            interval = f" (95% interval {row.low:.0%} to {row.high:.0%})" if math.isfinite(row.low) else ""
            text += f" That {'keeps' if noun == 'rise' else 'makes up'} {row.value:.0%}{interval} of the {noun}."
        if noun == "fall" and pd.notna(getattr(row, "control_after", None)):
            text += f" The control run, with that phase alone, is at {percent(row.control_after)}."
        yield Finding(recovery_heading(row), text, [Subject(row.task, story="returned" * (noun == "fall"))])


def recovery_heading(row: Any) -> str:
    """For a row of the table `recovery`. The share picks the words, and its interval must bear them out."""
    is_whole = row.value >= RECOVERED_SHARE - 1e-12
    if row.measure == "recovered_share":
        if row.low > 0:
            return "recovered" if is_whole else "partly recovered"
        return "fell further" if row.high < 0 else "no recovery shown"
    if is_whole and row.low > 0:
        return "rise kept"
    if is_whole or not row.high < 1:
        return TOO_CLOSE
    return "rise partly kept" if row.value > 0.5 else "rise mostly undone" if row.value > 0 else "rise undone"


def continual_findings(comparison: Comparison) -> Iterator[Finding]:
    """The runs side by side, as measured."""
    table = comparison.continual
    for row in table.head(6).itertuples():
        if row.phases_without_task:
            text = (
                f"Its measures for {row.name} need the task of phase {row.phases_without_task}: set report.trained_on."
            )
            yield Finding("continual learning", text)
            continue
        text = (
            f"After {row.phases} phases, {row.name if len(comparison.runs) > 1 else 'it'} has an average accuracy of "
            f"{percent(row.average_accuracy)} on their tasks, a backward transfer of {points(row.backward_transfer)} "
            f"points and a forgetting of {points(row.forgetting).lstrip('+')}."
        )
        if pd.isna([row.average_accuracy, row.backward_transfer, row.forgetting]).any():
            text += " A dash means that a score is missing."
        if row.tasks_without_phase:
            text += f" The last two leave out {row.tasks_without_phase}, whose own phase has no scores."
        yield Finding("continual learning", text)
    alike = [key for key, each in comparison.runs.items() if each.main_tasks == comparison.main.main_tasks]
    if len(table) and len(table := table[table["run"].isin(alike)].dropna()) > 1:
        highest, least = table.loc[[table["average_accuracy"].idxmax(), table["forgetting"].idxmin()], "name"]
        forgets_least = "forgets least" if least == highest else f"{least} forgets least"
        text = f"Of the runs with these tasks, {highest} ends highest, and {forgets_least}."
        yield Finding("continual learning", text)
