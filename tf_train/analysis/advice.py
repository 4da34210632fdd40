"""`advise`: the one place that picks a checkpoint, from a list of runs, and the advice and the checks as records.

The choice is made on all problems. What it promises is measured by choosing on some problems and scoring on the others.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.change import FAIL, GAINED, INCONCLUSIVE, NOT_TESTED, PASS, Change
from tf_train.analysis.pairing import GainAndLoss, PairedRuns, pair_runs
from tf_train.analysis.run_series import Checks, RunSeries
from tf_train.analysis.series import ACCURACY, LIKELIHOOD, TAKEOVER, Series
from tf_train.analysis.uncertainty import mean_interval, promised_gain
from tf_train.config.schema import ABILITIES, ABILITY_TASKS, HOLDOUT
from tf_train.errors import UserError, did_you_mean
from tf_train.terminal import listed

GAIN_TO_KEEP = 0.9


@dataclass(frozen=True, eq=False)
class Candidate:
    run: str
    step: int
    checks: Checks
    on_target: Change

    @property
    def status(self) -> str:
        return self.checks.status


@dataclass(frozen=True, eq=False)
class Advice:
    reported: RunSeries
    target: Series
    pairing: PairedRuns | None = None
    candidates: list[Candidate] = field(default_factory=list)  # every checkpoint that is scored on everything
    best: Candidate | None = None  # of those that are not ruled out
    tied: list[Candidate] = field(default_factory=list)  # a paired test cannot tell them from the highest gain
    gain: tuple[float, float, float] = (math.nan, math.nan, math.nan)  # of `best`, cross-validated, and its bounds
    discount: float = 0.0  # how much more `best` gains as measured, which cut-off responses could explain
    refusal: str = ""  # a clause on why none is advised

    @property
    def choice(self) -> Candidate | None:
        return None if self.refusal else self.best

    @property
    def run(self) -> RunSeries:
        """That of the advised checkpoint, or else the reported one."""
        return self.pairing.runs[self.choice.run].run if self.pairing and self.choice else self.reported

    @property
    def status(self) -> str:
        return self.choice.status if self.choice else FAIL

    @property
    def ruled_out(self) -> list[Candidate]:
        return [each for each in self.candidates if each.status == FAIL]

    @property
    def has_other_runs(self) -> bool:
        return any(len(each.steps) > 1 for each in list(self.pairing.runs.values())[1:]) if self.pairing else False


def advise(runs: Mapping[str, RunSeries], task: str, copies: Collection[tuple[str, int]] = ()) -> Advice:
    """The first run is the reported one. `copies` are checkpoints that a branch shares with another of the runs."""
    first = next(iter(runs.values()))
    advice = Advice(first, target := _target(list(runs.values()), task))
    if lacking := [each.task for each in (target, *first.checked) if 0 not in each.place]:
        return replace(advice, refusal=f"{lacking[0]} is not scored at step 0, the base model")
    pairing = pair_runs(runs, target)
    candidates = [  # of equal ones the first is taken: the earlier run, and its later step
        Candidate(name, step, each.run.checks(step), each.run.change(each.run.series[task, target.measure], 0, step))
        for name, each in pairing.runs.items()
        for step in each.steps[:0:-1]
    ]
    advice = replace(advice, pairing=pairing, candidates=candidates)
    if not (allowed := [each for each in candidates if each.status != FAIL and (each.run, each.step) not in copies]):
        is_every = len(candidates) == sum(len(each.target.steps) - 1 for each in pairing.runs.values())
        why = "every checkpoint" if is_every else "every checkpoint that is scored on every task"
        return replace(advice, refusal=f"{why} is ruled out" if candidates else "no checkpoint is scored on every task")
    if not (tested := [each for each in allowed if each.on_target.verdict != NOT_TESTED]):
        return replace(advice, refusal=f"its gain is not tested: {allowed[0].on_target.doubt}")
    gains = np.column_stack([_gains(pairing.runs[each.run].target, each.step) for each in tested])
    advice = _with_best(advice, tested, gains, pairing.runs)
    assert advice.best
    advice = _with_both_readings(advice, pairing.runs[advice.best.run].target, advice.best.step)
    assert advice.best
    on_target, none = advice.best.on_target, "none that is not ruled out" if advice.ruled_out else "none"
    if not on_target.gain > 0:
        return replace(advice, best=None, refusal=f"{none} beats the base model")
    if not (advice.gain[1] > 0 and on_target.verdict == GAINED):
        gain, low, high = advice.gain
        return replace(advice, gain=(gain, min(low, 0.0), high), refusal=f"{none} has a clear gain")
    return advice


def _target(runs: Sequence[RunSeries], task: str) -> Series:
    if task == ABILITIES or task in ABILITY_TASKS:
        raise UserError(f"report.target={task}: abilities are only checked. Name the task that training was for.")
    if not (found := runs[0].deciding(task)):
        known = [each.task for each in runs[0].of(ACCURACY, LIKELIHOOD)]
        raise UserError(f"the target {task} is no task with an accuracy or a likelihood.{did_you_mean(task, known)}")
    is_often_right = any((own := run.deciding(task)) and own.measure == ACCURACY for run in runs)
    return runs[0].series.get((task, ACCURACY), found) if is_often_right else found


def _gains(target: Series, step: int) -> np.ndarray:
    """By problem, with the gain for their mean. What cut-off responses could explain is never a gain."""
    own = []
    for series in (target, target.without_cut_offs(0, step)):
        sizes = series.values[:, 0] if series.measure == LIKELIHOOD else series.sizes
        own.append(series.direction * series.differences(0, step) / sizes.mean())
    return min(own, key=np.mean)


def _with_both_readings(advice: Advice, target: Series, step: int) -> Advice:
    """Responses that were cut off may well have been wrong, so the interval also reaches the gain as measured."""
    if target.unfinished is None:
        return advice
    discount, (gain, low, high) = float((target.differences(0, step) - _gains(target, step)).mean()), advice.gain
    return replace(advice, discount=discount, gain=(gain, low, min(high + discount, 1.0)))


def _with_best(advice: Advice, allowed: list[Candidate], gains: np.ndarray, runs: Mapping[str, GainAndLoss]) -> Advice:
    if not advice.target.is_paired:  # with no problems to hold out, the interval allows for the choice
        best = allowed[int(gains[0].argmax())]
        change = runs[best.run].run.change(advice.target, 0, best.step, looks=len(allowed))
        return replace(advice, best=best, gain=(change.gain, *change.gain_bounds))
    padding = 2 * advice.target.is_share
    losses = np.array([_sharpest_loss(runs[each.run], each.step) for each in allowed])
    is_open = np.array([each.status == INCONCLUSIVE for each in allowed])
    # Of many near the margin, one passes by luck. So a rival displaces the highest gain only if it passes allowing for
    # the other rivals, and for the further chances that ruling out the unlucky ones has given.
    looks = max(1, int(_close_to_the_highest(gains, padding)[1].sum()) - 1) * (1 + len(advice.ruled_out))
    may_displace = is_open | [
        each.status == PASS and runs[each.run].run.checks(each.step, looks).status == PASS for each in allowed
    ]
    place, tied, gain = choose(gains, losses, padding, is_open, may_displace)
    return replace(advice, best=allowed[place], tied=[allowed[each] for each in tied], gain=gain)


def _sharpest_loss(run: GainAndLoss, step: int) -> float:
    return next((run.estimate(column, step)[0] for column in run.losses), 0.0)


def choose(
    gains: np.ndarray, losses: np.ndarray, padding: float, is_open: np.ndarray, may_displace: np.ndarray
) -> tuple[int, list[int], tuple[float, float, float]]:
    """From problems by candidates: the place of the best, those of the others that tie, and the promised gain.

    Of those close to the highest gain, one that passes comes first, and then the one that lost least. Both are measured
    on other tasks, so they hold in every fold.
    """

    def pick(some: np.ndarray) -> int:
        means = some.mean(0).round(12)
        is_highest = np.arange(len(means)) == means.argmax()
        close = np.flatnonzero(_close_to_the_highest(some, padding)[1] & (may_displace | is_highest))
        return int(close[np.lexsort([-means[close], losses[close].round(12), is_open[close]])[0]])

    best, is_tied = pick(gains), _close_to_the_highest(gains, padding)[0]
    tied = [int(place) for place in np.argsort(-gains.mean(0), kind="stable") if is_tied[place] and place != best]
    return best, tied, promised_gain(gains, pick, padding)


def _close_to_the_highest(gains: np.ndarray, padding: float) -> tuple[np.ndarray, np.ndarray]:
    """Which tie with it, and which of those have most of it. On a few problems nearly everything ties."""
    means = gains.mean(0).round(12)
    is_tied = ~(mean_interval(gains[:, [means.argmax()]] - gains, padding)[1] > 0)
    return is_tied, is_tied & (means >= min(means.max(), GAIN_TO_KEEP * means.max() - 1e-12))


def lacking_abilities(run: RunSeries) -> list[str]:
    return [f"the task {name}, since {why}" for name, why in run.lacking.items()]


def unreached(run: RunSeries) -> str:
    return f"{listed(run.unreached)}, which check did not reach"


def not_checked(run: RunSeries) -> dict[str, str]:
    """What a checkpoint may have lost although it passes, and how to check that."""
    general = {each.measure for each in run.checked if not (each.task.startswith(HOLDOUT) or each.is_ability)}
    gaps = {
        TAKEOVER: ("whether it still answers ordinary prompts", "add the task drift"),
        ACCURACY: ("other skills and knowledge", "add the tasks of retention"),
        LIKELIHOOD: ("the likelihood of general text", "add wikitext, or a .txt file"),
    }
    found = dict.fromkeys(lacking_abilities(run), "")
    if run.unreached:
        found[unreached(run)] = "add check.everything=true"
    if not (run.lacking or {*run.put_off} & {*ABILITY_TASKS} or any(each.is_ability for each in run.checked)):
        found["a chat model's abilities, such as calling tools"] = "add the task abilities"
    found |= dict(gap for measure, gap in gaps.items() if measure not in general)
    if run.measures_agreement:
        gap = "whether its answers are right, since holdout's references are the fine-tune's own"
        found[gap] = "give an answer key"
    if not run.knows_overlap and run.deciding(HOLDOUT):
        gap = "the gain on new inputs, since the fine-tune may have been trained on the rows of holdout"
        found[gap] = "score rows that it never saw, and name that task in report.target"
    found |= {} if run.knows_overlap else {"whether the tasks overlap the training data": ""}
    return found | {"safety, and whatever no task here measures": ""}


def failures(checks: Iterable[Checks], joined_by: str = " or ", name: Callable[[str], str] = str) -> str:
    """Completes "it ...", or is empty where none of them fails."""
    failed = [change for each in checks for change in each.with_status(FAIL)]
    ways = {
        TAKEOVER: "is taken over on {}",
        ACCURACY: "falls past the margin on {}",
        LIKELIHOOD: "is worse on {} by more than the margin",
    }
    # A measure that has no words of its own is named by its metric.
    ways |= {e.measure: f"falls past the margin on {{}} ({e.series.metric})" for e in failed if e.measure not in ways}
    tasks = {
        measure: list(dict.fromkeys(name(each.task) for each in failed if each.measure == measure)) for measure in ways
    }
    return joined_by.join(ways[measure].format(listed(own)) for measure, own in tasks.items() if own)


def what_was_checked(run: RunSeries) -> dict[str, str]:
    measures = [TAKEOVER, ACCURACY, LIKELIHOOD, *(each.measure for each in run.checked)]
    tasks = {name: [each for each in run.checked if each.measure == name] for name in measures}
    checked = (f"{name} on {listed([each.task for each in own], 10)}" for name, own in tasks.items() if own)
    gaps = (f"{gap} ({way})" if way else gap for gap, way in not_checked(run).items())
    return {"checked": "; ".join(checked), "not_checked": "; ".join(gaps)}


def ship_table(advice: Advice) -> pd.DataFrame:
    """One row. `ruled_out` has steps of the advised run, or else of the reported one."""
    choice, run = advice.choice, advice.run
    ruled_out = [each for each in advice.ruled_out if each.run == (choice or advice.candidates[0]).run]
    row: dict[str, Any] = {"target": advice.target.task, "margin": run.margin, "step": choice and choice.step}
    row |= {"status": advice.status, "reason": advice.refusal or "the best of those that are not ruled out"}
    row |= dict(zip(("gain", "low", "high"), advice.gain, strict=True))
    row["ruled_out"] = " ".join(map(str, sorted(each.step for each in ruled_out)))
    row["ruled_out_for"] = failures(each.checks for each in ruled_out)
    others = [each for each in choice.checks.changes if each.measure == ACCURACY] if choice else []
    if others := [each for each in others if each.task != advice.target.task and math.isfinite(each.low)]:
        worst = min(others, key=lambda each: each.low)
        row |= {"worst_task": worst.task, "worst_change": worst.change, "worst_low": worst.low}
    row["measure"] = "accuracy" if advice.target.measure == ACCURACY else "bits_per_byte"
    row |= what_was_checked(run) | {"run": choice.run if choice else ""}
    row["tied_with"] = "; ".join(f"{each.run} step {each.step}" for each in advice.tied) if choice else ""
    return pd.DataFrame([row])


def check_record(change: Change) -> dict[str, Any]:
    """`change`, `low` and `high` are on the margin's scale. A number that is not known is None."""
    numbers = {name: getattr(change, name) / change.scale for name in ("change", "low", "high")}
    numbers |= {"before": change.before, "after": change.after, "p_value": change.p_value}
    numbers |= {"confidence": change.confidence, "problems": change.compared.count}
    return {
        "task": change.task,
        "measure": change.measure,
        "side": change.series.side or None,
        "status": change.status,
        "verdict": change.verdict,
        "better": "higher" if change.series.direction > 0 else "lower",
        **{name: value if math.isfinite(value) else None for name, value in numbers.items()},
        "problems_needed": change.problems_needed,
        "overlapping": change.series.overlapping,
        "doubt": change.doubt or None,
    }


def check_table(run: RunSeries) -> pd.DataFrame:
    """Every check of every checkpoint."""
    steps = [step for step in run.timeline if step] if 0 in run.timeline else []
    return pd.DataFrame({"step": step} | check_record(each) for step in steps for each in run.checks(step).changes)


def verdict_record(run: RunSeries, checks: Checks, advice: Advice | None) -> dict[str, Any]:
    record = {"status": checks.status, "step": checks.step, "margin": run.margin}
    record |= {"checks": list(map(check_record, checks.changes)), "not_checked": list(not_checked(run)), "advice": None}
    if advice:
        choice = advice.choice
        gains = (each if math.isfinite(each) else None for each in advice.gain)
        record["advice"] = {
            "status": advice.status,
            "step": choice and choice.step,
            "run": choice and choice.run,
            "target": advice.target.task,
            **dict(zip(("gain", "low", "high"), gains, strict=True)),
            "reason": advice.refusal or None,
            "checks": list(map(check_record, choice.checks.changes)) if choice else [],
        }
    return record
