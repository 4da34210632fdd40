"""The five claims of the three-phase study, each set against the tables that test it."""

from collections.abc import Sequence

import pandas as pd

from tf_train.run_folder.state import Overlap

_SUPPORTED, _REFUTED, _OPEN, _UNTESTED = "supported", "not supported", "inconclusive", "not tested"
_MOST = 0.5  # a task has returned, or a gain has stayed, if more than this share of it has


def claim_table(
    phases: pd.DataFrame,
    selective: pd.DataFrame,
    recovery: pd.DataFrame,
    agreement: pd.DataFrame,
    overlaps: Sequence[Overlap],
    protocols_differ: Sequence[str] | None,
    models_named: bool = True,
) -> pd.DataFrame:
    """`protocols_differ` names tasks, and is None where protocols are not known."""
    phases = phases[phases["group"].isna()]
    first = phases[phases["phase"] == phases.loc[phases["to_step"].idxmin(), "phase"]]
    after = (
        recovery[(recovery["phase"] == first["phase"].iloc[0]) & recovery["task"].isin(first["task"])]
        if len(recovery)
        else recovery
    )
    claims = {
        "One skill falls while others hold": _selective(first, selective),
        "It returns without the earlier data": _returns(first, after, overlaps),
        "The gains stay": _stays(first, after),
        "The models behave alike": _alike(agreement, models_named),
        "One protocol throughout": _one_protocol(protocols_differ),
    }
    return pd.DataFrame([(claim, *result) for claim, result in claims.items()], columns=["claim", "result", "evidence"])


def _selective(first: pd.DataFrame, selective: pd.DataFrame) -> tuple[str, str]:
    pairs = selective[selective["phase"] == first["phase"].iloc[0]] if len(selective) else selective
    if len(pairs) and len(found := pairs[pairs["selective"]]):
        best = found.loc[found["p_value"].idxmin()]
        evidence = f"{best['task']} degraded, {best['other']} was {best['other_verdict']}, p = {best['p_value']:.2g}"
        if best["training_known"]:
            return _SUPPORTED, evidence
        assumed = f"{evidence}, if the phase did not train on {best['other']}, which report.trained_on can confirm"
        return _SUPPORTED if first["trained_on"].any() else _OPEN, assumed
    others = first[~first["trained_on"]]
    evidence = ", ".join(f"{row.task} {row.verdict}" for row in others.itertuples())
    if len(others) < 2:
        return _UNTESTED, "it needs two tasks that the phase did not train on"
    settled = others["verdict"].isin(["stable", "improved"]).all() or (others["verdict"] == "degraded").all()
    return _REFUTED if settled else _OPEN, evidence


def _returns(first: pd.DataFrame, after: pd.DataFrame, overlaps: Sequence[Overlap]) -> tuple[str, str]:
    rows = _next_phase(after, "recovered_share", set(first["task"]))
    if rows.empty:
        return _UNTESTED, f"no task degraded in phase {first['phase'].iloc[0]}"
    result, evidence = _share(rows, "recovered")
    if result != _SUPPORTED or not overlaps:
        return result, f"{evidence}. Overlap of the data was not checked" if result == _SUPPORTED else evidence
    # Test problems that overlap training rows are in no verdict, so only an earlier phase's data is left to ask about.
    for each in overlaps:
        if each.earlier_phase and each.rows and each.phase in set(after["recovery"]):
            return _OPEN, f"{evidence}, but {each.rows:,} rows of {each.phase} overlap {each.earlier_phase}"
    return result, evidence


def _stays(first: pd.DataFrame, after: pd.DataFrame) -> tuple[str, str]:
    rows = _next_phase(after, "gain_kept", set(first.loc[first["trained_on"], "task"]))
    return _share(rows, "kept") if len(rows) else (_UNTESTED, "the task that was trained on did not improve")


def _next_phase(after: pd.DataFrame, measure: str, tasks: set[str]) -> pd.DataFrame:
    if after.empty:
        return after
    return after[(after["measure"] == measure) & after["task"].isin(tasks)].drop_duplicates("task")


def _share(rows: pd.DataFrame, verb: str) -> tuple[str, str]:
    evidence = ", ".join(f"{r.task} {verb} {r.value:.0%} ({r.low:.0%} to {r.high:.0%})" for r in rows.itertuples())
    return _SUPPORTED if (rows["low"] > _MOST).all() else _REFUTED if (rows["high"] < _MOST).any() else _OPEN, evidence


def _alike(agreement: pd.DataFrame, models_named: bool) -> tuple[str, str]:
    if agreement.empty:
        return _UNTESTED, "it needs a second model: set other_models= or compare="
    counts = agreement["agreement"].value_counts()
    result = _REFUTED if "disagree" in counts else _OPEN if "undecided" in counts else _SUPPORTED
    evidence = "verdicts: " + ", ".join(f"{count} {name}" for name, count in counts.items())
    if unlike := int((agreement["sizes_differ"] & (agreement["agreement"] == "agree")).sum()):
        evidence += f", of which {unlike} in direction but not in size"
    if not models_named:
        evidence += ", if the runs are of different models, which they do not say"
    return result, evidence


def _one_protocol(differ: Sequence[str] | None) -> tuple[str, str]:
    if differ is None:
        return _UNTESTED, "the imported results do not say how they were made"
    if differ:
        return _REFUTED, f"runs of one model differ on {', '.join(differ)}"
    return _SUPPORTED, "each task has one protocol fingerprint at every step"
