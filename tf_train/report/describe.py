"""The one place that puts a change, a checkpoint's checks and the advice into words, for the report and the card."""

import math
from collections.abc import Callable, Iterator, Sequence

from tf_train.analysis.advice import Advice, failures
from tf_train.analysis.change import FAIL, GAINED, INCONCLUSIVE, LOST, NOT_TESTED, PASS, RECALIBRATED, Change
from tf_train.analysis.run_series import Checks
from tf_train.analysis.series import ACCURACY, LIKELIHOOD, Series
from tf_train.config.schema import HOLDOUT
from tf_train.report.wording import Finding, about, percent, points
from tf_train.terminal import listed, number_of, step_list

Name = Callable[[str], str]  # how a user's word is set, such as a task's name
SHIP, BEST_CANDIDATE, _NO_CLEAR_GAIN, _NONE_ADVISED = "ship", "best candidate", "no clear gain", "none advised"
ADVICE_KINDS = SHIP, BEST_CANDIDATE, _NO_CLEAR_GAIN, _NONE_ADVISED
_MOST_OPEN = 3


def value(series: Series, measured: float) -> str:
    return "-" if math.isnan(measured) else percent(measured) if series.is_share else f"{measured:z.3f}"


def amount(series: Series, change: float) -> str:
    """Of a change on the margin's scale, without `unit`."""
    return points(change) if series.is_share else format(change, "+z.1%" if series.measure == LIKELIHOOD else "+z.3f")


def unit(series: Series) -> str:
    return " points" if series.is_share else ""


def bounds(change: Change) -> str:
    ends = change.low / change.scale, change.high / change.scale
    return " to ".join(amount(change.series, each) for each in ends) if all(map(math.isfinite, ends)) else ""


def size(change: Change) -> str:
    measured = change.change / change.scale
    return amount(change.series, measured) + unit(change.series) if math.isfinite(measured) else "-"


def before_and_after(change: Change) -> str:
    return f"{value(change.series, change.before)} to {value(change.series, change.after)}"


def named(series: Series, name: Name = str) -> str:
    metric = name(series.metric) if series.measure == ACCURACY else series.metric
    side = f' (its side "{series.side}")' * bool(series.side)
    return name(series.task) + f" ({metric})" * (series.metric != ACCURACY) + side


def describe(change: Change, name: Name = str, *, with_steps: bool = False) -> str:
    series, subject = change.series, named(change.series, name)
    if math.isnan(change.after):
        return f"{subject} has no result at step {change.to_step}."
    before, after = (value(series, each) for each in (change.before, change.after))
    if change.from_step == change.to_step or math.isnan(change.before):
        return f"{subject} is at {after} at step {change.to_step}."
    if with_steps:
        before, after = f"{before} at step {change.from_step}", f"{after} at step {change.to_step}"
    is_clear = change.verdict in (GAINED, LOST, NOT_TESTED) and change.change
    verb = ("rose" if change.change > 0 else "fell") if is_clear else "went"
    interval = f", {change.confidence:.0%} interval {bounds(change)}" if bounds(change) else ""
    return " ".join([f"{subject} {verb} from {before} to {after} ({size(change)}{interval}).", *_remarks(change)])


def _remarks(change: Change) -> Iterator[str]:
    if change.series.overlapping:
        yield f"That is on the {change.compared.count:,} problems that do not overlap the training data."
    if change.doubt:
        yield f"{'It is not tested:' if change.verdict == NOT_TESTED else 'But'} {change.doubt}."
    if change.verdict == RECALIBRATED:
        yield "The right tokens' ranks do not follow, so its confidence changed more than its knowledge."
    if change.verdict == LOST and change.status == PASS and change.measure in (ACCURACY, LIKELIHOOD):
        yield "That is within the margin."


def describe_checks(checks: Checks, subject: str, name: Name = str, *, in_full: bool = True) -> Finding:
    """`subject` names the checkpoint."""
    count, still_open = len(checks.changes), checks.with_status(INCONCLUSIVE)
    if checks.step and not count:
        return Finding(INCONCLUSIVE, f"{subject} has no task to be checked on.")
    if not checks.step or all(math.isnan(each.before) for each in checks.changes):
        return Finding(INCONCLUSIVE, "A check needs both the base model, as step 0, and a checkpoint.")
    if checks.status == FAIL:
        text = f"{subject} is ruled out: it {failures([checks], ' and ', name)}."
        return Finding(FAIL, text, about(*checks.with_status(FAIL)))
    if checks.status == PASS:
        margin, which = 100 * checks.changes[0].margin, f"its {number_of(count, 'check')}"
        return Finding(PASS, f"{subject} passes {which}: a loss beyond the margin of {margin:g} points is excluded.")
    if not still_open:
        return Finding(INCONCLUSIVE, f"{subject} fails no check so far, but some tasks are not scored.")
    if all(each.verdict == NOT_TESTED for each in checks.changes):
        return Finding(INCONCLUSIVE, " ".join([f"{subject} cannot be judged.", *_open_checks(still_open, name)]))
    are = "is" if len(still_open) == 1 else "are"
    if not in_full:
        tasks = listed([name(each.task) for each in still_open])
        return Finding(INCONCLUSIVE, f"{subject} fails no check, but {tasks} {are} open.")
    opening = f"{subject} fails no check, but {len(still_open)} of {count} {are} open."
    return Finding(INCONCLUSIVE, " ".join([opening, *_open_checks(still_open, name)]))


def _open_checks(changes: Sequence[Change], name: Name) -> Iterator[str]:
    changes = sorted(changes, key=lambda each: (not each.doubt, each.gain_bounds[0]))
    told = _MOST_OPEN - (len(changes) > _MOST_OPEN)
    yield from (_what_is_open(each, name) for each in changes[:told])
    if others := [name(each.task) for each in changes[told:]]:
        yield f"Also open: {listed(others)}."


def _what_is_open(change: Change, name: Name) -> str:
    series, subject = change.series, named(change.series, name)
    if change.doubt:
        return f"{subject} {'is not tested' if change.verdict == NOT_TESTED else 'is in doubt'}: {change.doubt}."
    if change.verdict == RECALIBRATED:
        return f"{subject} changed by {size(change)} through a change of confidence, which only graded tasks can judge."
    worst = amount(series, series.direction * change.gain_bounds[0]) + unit(series)
    text = f"{subject} changed by {size(change)}, " + (
        f"but {worst} is not excluded" if bounds(change) else "with no interval"
    )
    return f"{text}.{way_to_decide(change)}"


def way_to_decide(change: Change) -> str:
    if not (needed := change.problems_needed):
        return ""
    nouns = "problems" if change.measure == ACCURACY else "texts" if change.measure == LIKELIHOOD else "prompts"
    return f" About {needed:,} {nouns} would decide it, and there are {change.compared.count:,.0f}."


def describe_advice(advice: Advice, subject: str, name: Name = str) -> Finding:
    """`subject` names the best checkpoint, where there is one."""
    target = name(advice.target.task)
    if not advice.best:
        return Finding(_NONE_ADVISED, f"For {target}, no checkpoint can be advised: {advice.refusal}.")
    which = f"best of {len(advice.candidates):,} checkpoints" if len(advice.candidates) > 1 else "only candidate"
    text = f"For {target}, {subject} is the {which}{' that is not ruled out' * bool(advice.ruled_out)}."
    gain, low, high = (amount(advice.target, each) for each in advice.gain)
    if math.isfinite(advice.gain[1]):
        what = "Gain" if advice.target.measure == ACCURACY else "Gain in likelihood, by bits per byte"
        how = "cross-validated" if advice.target.is_paired else "allowing for the choice"
        text += f" {what}: {gain}{unit(advice.target)} (95% interval {low} to {high}, {how})."
    if advice.discount > advice.reported.margin:
        measured = size(advice.best.on_target)
        text += f" That leaves out what responses that were cut off could explain. As measured it is {measured}, and a"
        text += " higher eval.max_tokens would show which holds."
    if advice.reported.measures_agreement and advice.target.task == HOLDOUT:
        text += " That is agreement with the fine-tune's own answers, which may be wrong."
    if advice.choice:
        return Finding(SHIP if advice.status == PASS else BEST_CANDIDATE, text)
    doubt = f", since {doubt}" if (doubt := advice.best.on_target.doubt) else ""
    return Finding(_NO_CLEAR_GAIN, f"{text} Its gain is not established{doubt}. So none is advised.")


def describe_ruled_out(advice: Advice) -> str:
    if not (failed := advice.ruled_out):
        return ""
    why, steps = failures(each.checks for each in failed), sorted(each.step for each in failed)
    if advice.has_other_runs:
        which = f"{len(failed)} of the {len(advice.candidates)} checkpoints"
    else:
        which = f"Step{'s' * (len(steps) > 1)} {step_list(steps)}"
    text = f"{which} is ruled out: it {why}." if len(failed) == 1 else f"{which} are ruled out: each {why}."
    highest = max(advice.candidates, key=lambda each: (each.on_target.gain, each.status != FAIL))
    if highest.status == FAIL and highest.on_target.verdict == GAINED:
        text += f" The best of them gains {amount(advice.target, highest.on_target.gain)}{unit(advice.target)}."
    return text
