"""The five claims of the three-phase study, and the tables on selective degradation and agreement that test two."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from tf_train.analysis.change import NOT_TESTED
from tf_train.analysis.uncertainty import LEVEL, Z, holm, normal_p
from tf_train.run_folder.state import Overlap

_SUPPORTED, _REFUTED, _OPEN, _UNTESTED = "supported", "not supported", "inconclusive", "not tested"
_MOST = 0.5  # a task has returned, or a gain has stayed, if more than this share of it has


def selective_table(phases: pd.DataFrame) -> pd.DataFrame:
    """Each degraded task against each other one that the phase did not train on."""
    rows = []
    for phase, tasks in phases[phases["group"].isna()].groupby("phase", sort=False) if len(phases) else ():
        others = tasks[~tasks["trained_on"]].dropna(subset="variance")
        for fallen in tasks[tasks["verdict"] == "degraded"].itertuples():
            for other in others[others["task"] != fallen.task].itertuples():
                difference = fallen.change - other.change
                error = math.sqrt(sum(row.variance / row.problems + 2 / row.problems**2 for row in (fallen, other)))
                row = {"phase": phase, "task": fallen.task, "other": other.task, "other_verdict": other.verdict}
                row["training_known"] = other.training_known
                row |= {"difference": difference, "low": difference - Z * error, "high": difference + Z * error}
                rows.append(row | {"p_value": normal_p(difference / error)})
    if len(table := pd.DataFrame(rows)):
        table["p_value"] = table.groupby("phase")["p_value"].transform(holm)
        table["selective"] = table["other_verdict"].isin(["stable", "improved"]) & (table["p_value"] < LEVEL)
    return table


def agreement_table(runs: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """From each run's phase table. An inconclusive verdict neither agrees nor disagrees.

    Runs can agree that a task fell and differ widely in how far. `sizes_differ` says that two of the changes have
    intervals that do not overlap.
    """
    verdicts = [table.assign(run=name) for name, table in runs.items() if len(table)]
    rows = []
    for (task, phase), own in pd.concat(verdicts).groupby(["task", "phase"], sort=False) if verdicts else ():
        if len(own) > 1:
            decided = set(own["verdict"]) - {"inconclusive", NOT_TESTED}
            agreement = "agree" if own["verdict"].isin(decided).all() else "undecided"
            row = {"task": task, "phase": phase, "agreement": "disagree" if len(decided) > 1 else agreement}
            row["verdicts"] = "; ".join(f"{each.run}: {each.verdict}" for each in own.itertuples())
            row |= {"lowest_change": own["change"].min(), "highest_change": own["change"].max()}
            rows.append(row | {"sizes_differ": bool(own["low"].max() > own["high"].min())})
    return pd.DataFrame(rows)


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
    recovery = recovery if len(recovery) else pd.DataFrame(columns=["task", "phase", "measure"])
    after = recovery[(recovery["phase"] == first["phase"].iloc[0]) & recovery["task"].isin(first["task"])]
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
    rows = after[after["measure"] == "recovered_share"].drop_duplicates("task")
    if rows.empty:
        return _UNTESTED, f"no task degraded in phase {first['phase'].iloc[0]}"
    result, evidence = _share(rows, "recovered")
    if result != _SUPPORTED:
        return result, evidence
    # Test problems that overlap training rows are in no verdict, so only an earlier phase's data is left to ask about.
    for each in overlaps:
        if each.earlier_phase and each.rows and each.phase in set(after["recovery"]):
            return _OPEN, f"{evidence}, but {each.rows:,} rows of {each.phase} overlap {each.earlier_phase}"
    return result, evidence if overlaps else f"{evidence}. Overlap of the data was not checked"


def _stays(first: pd.DataFrame, after: pd.DataFrame) -> tuple[str, str]:
    trained_on = after["task"].isin(first.loc[first["trained_on"], "task"])
    rows = after[trained_on & (after["measure"] == "gain_kept")].drop_duplicates("task")
    return _share(rows, "kept") if len(rows) else (_UNTESTED, "the task that was trained on did not improve")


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
