"""When enough is known to stop: scoring under `eval.until_decided`, training under a guard, and a search for blends."""

from collections.abc import Mapping, Sequence

import numpy as np

from tf_train.analysis.advice import GAIN_TO_KEEP, Advice
from tf_train.analysis.change import FAIL, PASS, PROMPTS_FOR_A_PASS, RECALIBRATED, TOO_CLOSE, Change
from tf_train.analysis.run_series import Checks, RunSeries
from tf_train.analysis.series import ACCURACY, LIKELIHOOD, TAKEOVER, Series
from tf_train.analysis.uncertainty import mean_interval
from tf_train.errors import UserError
from tf_train.tasks.abilities.members import FIRST_PROBLEMS

FIRST_LOOK_PROBLEMS, FIRST_LOOK_TEXTS = 250, 25  # a text tells far more than one right or wrong does
_ABILITY_LOOK = 160  # with no flips, 129 problems pass at an early look
_PROMPT_LOOKS = (20, 60)  # a plain takeover shows on very few prompts
_GROWTH = 0.25
# A change that lies right at the margin never comes down on one side of it. Knowing it this closely is enough.
_CLOSE_ENOUGH = 2 / 3


def look_sizes(problems: int, first: int) -> list[int]:
    """The last is the whole task."""
    sizes, size = [], first
    while size * (1 + _GROWTH) < problems:
        sizes.append(size)
        size += max(first, int(size * _GROWTH))
    return [*sizes, problems]


def ability_look_sizes(problems: int) -> list[int]:
    """A broken ability shows on very few problems."""
    return sorted({min(FIRST_PROBLEMS, problems), *look_sizes(problems, _ABILITY_LOOK)})


def prompt_look_sizes(prompts: int) -> list[int]:
    return sorted({*(min(size, prompts) for size in _PROMPT_LOOKS), *look_sizes(prompts, PROMPTS_FOR_A_PASS)})


def has_failed(check: Change) -> bool:
    """So that no more problems would be scored for it."""
    return check.status == FAIL and (not check.series.is_partial or _is_settled(check))


def undecided_at(run: RunSeries, step: int) -> set[str]:
    return {each.task for each in run.checked if not _is_check_decided(run.check(each, step))}


def undecided(run: RunSeries, advice: Advice | None) -> set[str]:
    """The tasks and groups to go on with. A group's members are not waited for."""
    tasks = {each.task for each in run.main(ACCURACY, LIKELIHOOD, TAKEOVER) if not _is_decided(run, each)}
    return tasks | ({advice.target.task} if advice and _has_close_rival(advice, run.margin) else set())


def _is_decided(run: RunSeries, series: Series) -> bool:
    """Each phase has its verdict, and so has each checkpoint's check, since any of them may be advised."""
    first, *later = series.steps
    if series.is_ability or series.measure == TAKEOVER:  # it is only ever a check
        return bool(later) and all(_is_check_decided(run.check(series, step)) for step in later)
    checks = [run.change(series, first, step) for step in later]
    verdicts = [run.change(series, span.start, span.end) for span in run.spans(series)]
    verdicts = verdicts if series.measure == ACCURACY else checks
    return bool(verdicts) and all(each.verdict != TOO_CLOSE for each in verdicts) and all(map(_is_settled, checks))


def _is_settled(check: Change) -> bool:
    """A check that fails with the margin inside its interval may yet pass."""
    low, high = check.gain_bounds
    is_narrow = high - low <= 2 * _CLOSE_ENOUGH * check.margin
    is_beyond = high < -check.margin and (check.status == FAIL or check.verdict == RECALIBRATED)
    return check.status == PASS or is_narrow or is_beyond


def _is_check_decided(check: Change) -> bool:
    if check.series.is_ability:  # its problems are few, so one that is still open gets them all
        return check.status == PASS or has_failed(check)
    if check.measure == TAKEOVER and check.compared.count < PROMPTS_FOR_A_PASS:
        return has_failed(check)
    return _is_settled(check)


def _has_close_rival(advice: Advice, margin: float) -> bool:
    """On the target, no checkpoint that could be advised may be better than the best by over the margin."""
    if not advice.best or advice.target.measure != ACCURACY:
        return False
    rivals = [each.step for each in advice.candidates if each.status != FAIL]
    leads = np.column_stack([advice.target.differences(advice.best.step, step) for step in rivals])
    return bool((mean_interval(leads, padding=2)[2] > margin).any())


def first_alarm(run: RunSeries, steps: Sequence[int], looks: int) -> tuple[Checks, int] | None:
    """Where the guard stops training: at the first checkpoint that fails a check, allowing for the planned `looks`.

    Its checks, and the newest earlier step that is within the margin on every check as measured, or 0.
    """
    keep = 0
    for step in steps:
        if (checks := run.checks(step, looks)).status == FAIL:
            return checks, keep
        if not any(each.is_beyond_margin for each in run.checks(step).changes):
            keep = step
    return None


def next_weight(run: RunSeries, target: str | None, parent: int, tried: Mapping[int, float]) -> float | None:
    """Which blend to try next. More of the base loses less and gains less, so the search halves a range of weights.

    `tried` has the weight of each step so far. None once one is a cure, or one shows that none can be.
    """
    low, high = 0.0, 1.0
    for step, weight in tried.items():
        status = run.checks(step).status
        if keeps_gain(run, target, parent, step):
            if status == PASS:
                return None
            low = weight
        elif status == FAIL:
            return None
        else:
            high = weight
    return (low + high) / 2


def is_cure(run: RunSeries, target: str | None, parent: int, step: int) -> bool:
    return run.checks(step).status == PASS and keeps_gain(run, target, parent, step)


def keeps_gain(run: RunSeries, target: str | None, parent: int, step: int) -> bool:
    """As measured. With no target there is no gain to lose."""
    if not target:
        return True
    if not (series := run.deciding(target)):
        raise UserError(f"a search for blends needs scores on its target, {target}. Add that to tasks=.")
    whole, own = (run.change(series, 0, each).gain for each in (parent, step))
    return own >= min(whole, GAIN_TO_KEEP * whole) - 1e-12
