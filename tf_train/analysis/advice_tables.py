"""The advice and the checks as records: ship.csv, checks.csv and verdict.json."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from tf_train.analysis.advice import Advice, not_checked
from tf_train.analysis.change import FAIL, Change
from tf_train.analysis.run_series import Checks, RunSeries
from tf_train.analysis.series import ACCURACY, LIKELIHOOD, TAKEOVER
from tf_train.terminal import listed


def failures(checks: Iterable[Checks], joined_by: str = " or ", name: Callable[[str], str] = str) -> str:
    """Completes "it ...", or is empty where none of them fails."""
    failed = [change for each in checks for change in each.with_status(FAIL)]
    ways = {
        TAKEOVER: "is taken over on {}",
        ACCURACY: "falls past the margin on {}",
        LIKELIHOOD: "is worse on {} by more than the margin",
    }
    tasks = {
        measure: list(dict.fromkeys(name(each.task) for each in failed if each.measure == measure)) for measure in ways
    }
    return joined_by.join(ways[measure].format(listed(own)) for measure, own in tasks.items() if own)


def what_was_checked(run: RunSeries) -> dict[str, str]:
    tasks = {name: [each for each in run.checked if each.measure == name] for name in (TAKEOVER, ACCURACY, LIKELIHOOD)}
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
