"""The advice for a reader of the report: where the checkpoint is, what is still open, and what to run next."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tf_train.analysis.advice import (
    GAIN_TO_KEEP,
    Advice,
    Candidate,
    lacking_abilities,
    not_checked,
    unreached,
    what_was_checked,
)
from tf_train.analysis.change import CUT_OFF, FAIL, INCONCLUSIVE, LOST, RECALIBRATED, Change
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.run_series import Checks
from tf_train.analysis.series import ACCURACY, DIVERSITY, FIRST_TOKEN_KL
from tf_train.config.arguments import command, shell_word
from tf_train.config.per_task import settings_for
from tf_train.config.schema import ABILITIES, Eval
from tf_train.report.describe import describe, describe_advice, describe_checks, describe_ruled_out
from tf_train.report.wording import Finding, about
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.terminal import listed

_UNLIKE_OPENINGS = 3.0  # nats: it opens as the base would a twentieth as often

ScoringOf = Callable[[RunFolder], Eval]  # how a run was last scored, which in a study can differ from run to run


def status_and_advice(comparison: Comparison, scoring: ScoringOf) -> Iterator[Finding]:
    """For the first screen."""
    main, advice, checks = comparison.main, comparison.advice, comparison.checks
    needs_repair = checks.status == FAIL and not advice  # with an advice, that says what to do
    yield from _guards(comparison)
    if checks.step != comparison.own_advised_step:
        told_below = advice.choice.checks.with_status(INCONCLUSIVE) if advice and advice.choice else []
        in_full = not {each.task for each in checks.with_status(INCONCLUSIVE)} <= {each.task for each in told_below}
        found = describe_checks(checks, main.step_name(checks.step).capitalize(), in_full=in_full)
        if needs_repair:
            yield replace(found, next_step=_way_to_repair(main))
        else:
            yield _with_way_to_settle(found, main, checks, scoring(main.run)) if in_full else found
    if main.lacking and not (advice and advice.choice):  # with the advice, all that is not checked is named below
        yield Finding("not checked", f"T{'; '.join(lacking_abilities(main.series))[1:]}.")
    if main.series.unreached:
        rest = _command("check", main, f"check.step={checks.step}", "check.everything=true")
        left, way = f"Left: {unreached(main.series)}.", f"For advice on a checkpoint, run {rest}."
        yield Finding("not checked", f"{left} {way}") if needs_repair else Finding("not checked", left, next_step=way)
        return
    if not advice:
        if len(main.steps) > 1 and main.series.checked:
            base = "" if 0 in main.steps else "add the base model's results as step 0, and "
            yield Finding(
                "no advice", f"To have a checkpoint named, {base}say which task training was for: report.target=TASK."
            )
        return
    found = describe_advice(advice, checkpoint_name(comparison, advice.best) if advice.best else "")
    if not (choice := advice.choice):
        ruled_out = f" {describe_ruled_out(advice)}" if advice.ruled_out else ""
        yield replace(found, text=found.text + ruled_out, next_step=_way_to_a_gain(advice, main))
        return
    analysis = comparison.runs[choice.run]
    yield _with_path(replace(found, about=about(choice.on_target) if analysis is main else ()), comparison)
    yield _with_way_to_settle(describe_checks(choice.checks, "It"), analysis, choice.checks, scoring(analysis.run))
    if cautions := list(_cautions(advice, choice, analysis)):
        yield Finding("but note", " ".join(cautions))
    gaps = "; ".join(not_checked(advice.run))
    yield Finding("not checked", f"{gaps[0].upper()}{gaps[1:]}.")


def advice_findings(comparison: Comparison) -> Iterator[Finding]:
    """What the first screen leaves out."""
    if not (advice := comparison.advice):
        return
    if advice.choice and advice.ruled_out:
        yield Finding("ruled out", describe_ruled_out(advice))
    if advice.choice and advice.tied:
        tied = listed([checkpoint_name(comparison, each) for each in (advice.choice, *advice.tied)], 5)
        yield Finding(
            "tie",
            f"A paired test cannot tell {tied} from the highest gain. Of those with at least {GAIN_TO_KEEP:.0%} of it, "
            "one that passes is preferred, and then the one that lost least.",
        )
    yield Finding("checks", "Checked: {checked}. Not checked: {not_checked}.".format(**what_was_checked(advice.run)))


def checkpoint_name(comparison: Comparison, candidate: Candidate) -> str:
    assert comparison.advice
    run = f" of {comparison.names[candidate.run]}" if comparison.advice.has_other_runs else ""
    return comparison.runs[candidate.run].step_name(candidate.step) + run


def _command(name: str, analysis: RunAnalysis, *keys: str) -> str:
    return command(name, *map(shell_word, keys), out=analysis.run.path)


def way_to_an_advice(advice: Advice, analysis: RunAnalysis) -> str:
    """Where none is advised."""
    return "".join(f" {each}" for each in (describe_ruled_out(advice), _way_to_a_gain(advice, analysis)) if each)


def _way_to_a_gain(advice: Advice, analysis: RunAnalysis) -> str:
    """No repair helps if only a limit on tokens hides the gain."""
    gain = advice.best and advice.best.on_target
    if gain and gain.doubt == CUT_OFF and gain.series.grid and not analysis.state.imported:
        return f"To settle the gain, run {_command('eval', analysis, _more_tokens(gain, 0))}."
    return _way_to_repair(analysis) if advice.ruled_out else ""


def _more_tokens(change: Change, limit: int) -> str:
    assert change.series.grid
    longest = max(limit, change.series.grid.rows["response_tokens"].fillna(0).max(), 128)
    return f"eval.per_task.{change.task}.max_tokens={4 * int(longest)}"


def _way_to_repair(analysis: RunAnalysis) -> str:
    state = analysis.state
    if state.imported:
        example = "tf-train repair checkpoints=FOLDER model=BASE train.data=FILE out=ANOTHER"
        return f"With the weights at hand, `{example}` tries to cure the last one."
    keys = [] if state.training.all_phases else ["train.data=FILE"]
    if state.training.all_phases and not (analysis.target or analysis.series.put_off):
        keys.append("report.target=TASK")
    for tried in (each for each in analysis.run.runs_inside() if each.state.training.repaired_step):
        for phase in (each for each in tried.state.training.trained if each.anchor):
            more = f"train.steps={2 * phase.steps} or train.anchor={2 * phase.anchor:g}"
            return f"To repair it further, move {tried.path} away, and repeat your `tf-train repair` with {more}."
    return f"To cure it, run {_command('repair', analysis, *keys)}."


def _with_path(found: Finding, comparison: Comparison) -> Finding:
    path, deleted = comparison.ship.loc[0, ["path", "deleted"]]
    if deleted:
        return replace(found, text=f"{found.text} Its weights are no longer {f'at {path}' if path else 'found'}.")
    export = f"To write it as one model, run {_command('export', comparison.main)}."
    return replace(found, text=f"{found.text} It is at {path}.", next_step=export) if path else found


def _with_way_to_settle(found: Finding, analysis: RunAnalysis, checks: Checks, scoring: Eval) -> Finding:
    still_open = checks.with_status(INCONCLUSIVE) if checks.status != FAIL else []
    still_open = [each for each in still_open if each.verdict != RECALIBRATED]  # more texts would not settle it
    keys, used_up, fixed = [f"check.step={checks.step}"], list[str](), list[str]()
    for change in still_open:
        own, grid = settings_for(scoring, change.task), change.series.grid
        is_own = change.task in scoring.per_task or (change.series.is_ability and ABILITIES in scoring.per_task)
        prefix = f"eval.per_task.{change.task}" if is_own else "eval"
        if change.doubt == CUT_OFF and grid:
            keys.append(_more_tokens(change, own.max_tokens or 0))
        elif change.series.is_partial:
            keys.append(f"{prefix}.until_decided=false")
        elif own.limit and (change.series.side or own.limit <= change.compared.count + change.series.overlapping):
            keys.append(f"{prefix}.limit=null")
        elif not change.doubt:
            (fixed if change.series.is_ability or change.task == DRIFT else used_up).append(change.task)
    if not (still_open and checks.step and 0 in analysis.steps and analysis.margin):
        return found
    if analysis.state.imported:
        way = f"To settle it, import more problems, and run {_command('check', analysis, keys[0])}."
        return replace(found, next_step=way) if used_up else found
    if fixed:
        wider = f"There are no more problems for {listed(fixed)}, so only a wider report.margin can pass that."
        found = replace(found, text=f"{found.text} {wider}")
    more = f"give {listed(used_up)} more problems, and " if used_up else ""
    way = f"To settle it, {more}run {_command('check', analysis, *dict.fromkeys(keys))}."
    return replace(found, next_step=way) if more or keys[1:] or not fixed else found


def _cautions(advice: Advice, choice: Candidate, analysis: RunAnalysis) -> Iterator[str]:
    """What is no check, but bears on the choice."""
    run = analysis.series
    if advice.target.measure != ACCURACY and (accuracy := run.series.get((advice.target.task, ACCURACY))):
        yield f"Too few answers are right to choose by accuracy: {describe(run.change(accuracy, 0, choice.step))}"
    read = {each.task for each in analysis.responses}
    openings = (each.means.get(choice.step, 0) for each in run.of(FIRST_TOKEN_KL) if each.task in read)
    if (opening := max(openings, default=0)) > _UNLIKE_OPENINGS:
        yield f"It opens its responses quite unlike the base (KL {opening:.1f} at the first token), so read them first."
    for each in run.of(DIVERSITY):
        if (change := run.change(each, 0, choice.step)).verdict == LOST:
            yield f"Its samples are less diverse: {describe(change)}"


def _guards(comparison: Comparison) -> Iterator[Finding]:
    for key, analysis in comparison.candidates.items():
        if stop := analysis.state.guard:
            which = "training" if len(comparison.candidates) == 1 else f"the training of {comparison.names[key]}"
            text = f"The guard stopped {which} after step {stop.last_step}. At step {stop.step}: {stop.evidence}."
            keep = f" It says to keep {f'step {stop.keep}' if stop.keep else 'the base model'}."
            yield Finding("guard", text + keep * (comparison.advice is None))
