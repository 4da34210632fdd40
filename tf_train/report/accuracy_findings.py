"""How each task's accuracy changed, by phase and between its turning points, in plain sentences."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from tf_train.report.loss_findings import when_and_why
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.terms import NOT_TESTED, RECOVERED_SHARE, TOO_CLOSE, VERDICT_WORDS
from tf_train.report.wording import Finding, listed, p_value, percent, share_with_interval, with_interval

_MOST_TASKS_OF_A_BLEND = 6


def untested_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    """For tasks that have one step, or scores whose noise is not known."""
    tested, curves = set(analysis.whole_run.get("task", ())), dict(list(analysis.accuracy.groupby("task")))
    untested = [curves[task] for task in analysis.main_tasks if task not in tested]
    for rows in sorted(untested, key=lambda rows: -abs(rows["accuracy"].iloc[-1] - rows["accuracy"].iloc[0])):
        first, last = rows.iloc[0], rows.iloc[-1]
        text = f"{last['task']} is at {percent(last['accuracy'])}"
        if pd.notna(last["low"]):
            text += f" (95% interval {percent(last['low'])} to {percent(last['high'])})"
        text += f" at step {last['step']}"
        if len(rows) > 1:
            text += f", from {percent(first['accuracy'])} at step {first['step']}"
        yield Finding(NOT_TESTED, f"{text}.")


def change_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    """Phase by phase, and then the tasks that have only whole scores, and so no phases."""
    rows = analysis.main_rows(analysis.trained_phases)
    for phase in dict.fromkeys(row.phase for row in sorted(rows, key=lambda row: row.to_step)):
        for row in _by_verdict([row for row in rows if row.phase == phase]):
            text = _change(row, "" if analysis.one_phase else phase) + _doubts(row, analysis.settings.margin)
            why = _explained(analysis, row.task, row.from_step, row.to_step)
            if "from right to wrong" not in why:  # the cause counts them too, on a sample
                text += _unanswered(row)
            yield Finding(VERDICT_WORDS[row.verdict], text + why)
    for row in _by_verdict([row for row in analysis.main_rows(analysis.whole_run) if not analysis.grid(row.task)]):
        yield Finding(VERDICT_WORDS[row.verdict], _change(row, "") + _test_against_interval(row))


def _by_verdict(rows: list[Any]) -> list[Any]:
    return sorted(rows, key=lambda row: (list(VERDICT_WORDS).index(row.verdict), -abs(row.change)))


def _change(row: Any, phase: str) -> str:
    when = f"In phase {phase}" if phase else f"From step {row.from_step} to {row.to_step}"
    verb = VERDICT_WORDS[row.verdict] if row.verdict in ("degraded", "improved") else "went"
    size = with_interval(row.change, row.low, row.high, row.confidence)
    return f"{when}, {row.task} {verb} from {percent(row.before)} to {percent(row.after)}: {size}."


def _doubts(row: Any, margin: float) -> str:
    if row.verdict == "inconclusive" and -margin <= row.low <= 0 <= row.high <= margin:
        text = " That is within the margin, but so few problems could miss some that go from always right to never."
    else:
        text = _test_against_interval(row)
    if pd.notna(row.problems_needed):
        text += f" About {row.problems_needed:,} problems would decide it, and there are {row.problems:,}."
    return text


def _unanswered(row: Any) -> str:
    if not (row.verdict == "degraded" and (unanswered := row.lost_cut_off + row.lost_no_answer) > row.lost / 3):
        return ""
    return (
        f" Of the responses that went from right to wrong, {unanswered / row.lost:.0%} were cut off or gave no answer."
    )


def _test_against_interval(row: Any) -> str:
    """The test decides the verdict. Where the interval suggests another, a reader needs to know why."""
    moved, p = row.verdict in ("degraded", "improved"), p_value(row.p_value)
    if moved == (row.low * row.high > 0):
        return ""
    if moved:
        return f" That includes 0, because it is widened for few problems. The test decides (p: {p})."
    over = "tasks and for stopping early" if row.confidence > 0.95 else "tasks"
    return f" That leaves out 0, but the test decides, which is corrected for the number of {over} (p: {p})."


def _explained(analysis: RunAnalysis, task: str, start: int, end: int) -> str:
    own = (each for each in analysis.losses if (each.task, each.measure) == (task, "accuracy"))
    return "".join(f" {when_and_why(loss)}" for loss in own if (loss.from_step, loss.at_step) == (start, end))


def turn_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    fallen = [row for row in analysis.main_rows(analysis.whole_run) if row.verdict == "degraded"]
    told = {(row.task, row.from_step, row.to_step) for row in fallen}
    turns = sorted(
        (row for row in analysis.main_rows(analysis.turning_points) if row.declined), key=lambda r: r.decline
    )
    shares = analysis.accuracy.set_index(["task", "step"])["accuracy"]

    def between(task: str, start: int, end: int) -> str:
        return f"from {percent(shares[task, start])} at step {start} to {percent(shares[task, end])} at step {end}"

    for row in turns:
        if (row.task, row.peak_step, row.trough_step) not in told:
            size = with_interval(row.decline, row.decline_low, row.decline_high)
            text = f"{row.task} fell {between(row.task, row.peak_step, row.trough_step)}: {size}."
            text += " That is its largest fall, and the interval allows for having searched every pair of steps."
            yield Finding("fell", text + _explained(analysis, row.task, row.peak_step, row.trough_step))
    for row in (row for row in turns if row.rebounded):
        size = with_interval(row.rebound, row.rebound_low, row.rebound_high)
        text = f"{row.task} then rose {between(row.task, row.trough_step, row.rebound_step)}: {size}."
        yield Finding("rose", f"{text} That makes up {-row.rebound / row.decline:.0%} of its fall.")


def blend_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    for phase in (each for each in analysis.state.training.trained if each.method == "blend"):
        if steps := [step for step in sorted(analysis.blend_steps) if phase.start < step <= phase.end]:
            weights = listed([f"{analysis.blend_weights[step]:g}" for step in steps], 8)
            toward = f"step {phase.toward}" if phase.toward else "the base"
            which = f"Step {steps[0]} is" if len(steps) == 1 else f"Steps {listed(steps, 8)} are"
            text = f"{which} no further training, but step {phase.parent} blended with {weights} of {toward}."
            for task in analysis.main_tasks[:_MOST_TASKS_OF_A_BLEND]:
                curve = analysis.accuracy[analysis.accuracy["task"] == task].set_index("step")["accuracy"]
                text += f" {task} is at {listed(list(map(percent, curve.reindex(steps))), 8)}."
            yield Finding("blends", text)


def selective_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    pairs = analysis.selective
    for (phase, task), held in pairs[pairs["selective"]].groupby(["phase", "task"], sort=False) if len(pairs) else ():
        text = f"The fall of {task} in phase {phase} is selective: {listed(held['other'].tolist())} held or rose"
        if held["training_known"].all():
            yield Finding("selective", f"{text} without being trained on.")
        else:
            yield Finding("selective", f"{text}. Set report.trained_on to say what that phase trained on.")


def recovery_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    for row in sorted(analysis.main_rows(analysis.trained_recovery), key=lambda row: row.measure == "gain_kept"):
        verb, noun = ("rose", "rise") if row.measure == "gain_kept" else ("fell", "fall")
        text = (
            f"{row.task} {verb} from {percent(row.baseline)} to {percent(row.before)} in phase {row.phase}, and is at "
            f"{percent(row.after)} after phase {row.recovery}."
        )
        if row.value >= 0:
            share = share_with_interval(row.value, row.low, row.high)
            text += f" That {'keeps' if noun == 'rise' else 'makes up'} {share} of the {noun}."
        if noun == "fall" and pd.notna(getattr(row, "control_after", None)):
            text += f" The control run, with that phase alone, is at {percent(row.control_after)}."
        yield Finding(recovery_heading(row), text)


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
