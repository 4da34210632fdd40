"""Likelihood, drift, and when and why each loss came about, in plain sentences."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from tf_train.analysis.causes import UNKNOWN, Cause
from tf_train.analysis.losses import Loss
from tf_train.analysis.takeover import FEWEST_PROMPTS
from tf_train.analysis.uncertainty import LEVEL
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.terms import HELD, NO_TAKEOVER, TOO_CLOSE
from tf_train.report.wording import Finding, clipped
from tf_train.terminal import number_of, step_list

_LIKELIHOOD_KINDS = {
    "worse": "worse",
    "recalibrated": "recalibrated",
    "better": "better",
    "stable": HELD,
    "inconclusive": TOO_CLOSE,
}


def _last_trained(table: pd.DataFrame) -> list[Any]:
    return list(table[table["kind"] != "blend"].groupby("task").tail(1).itertuples()) if len(table) else []


def when_and_why(loss: Loss) -> str:
    when = f"It is already clear at step {loss.first_step}. " if loss.first_step < loss.at_step else ""
    return when + _why(loss.cause)


def _why(cause: Cause) -> str:
    text = f"{'Cause unknown' if cause.name == UNKNOWN else f'Likeliest cause: {cause.name}'}. {cause.evidence}"
    shown = next((each for each in cause.examples if each.question and cause.name != UNKNOWN), None)
    if shown:
        text += f' For example, "{clipped(shown.question, 70)}" gets "{clipped(shown.after, 70)}".'
    return text


def drift_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    takeovers = {loss.task: loss for loss in analysis.losses if loss.measure == "takeover"}
    for row in _last_trained(analysis.drift):
        if not row.step:
            yield Finding("drift", f"Only the base model is scored on {row.task}, and drift is measured from it.")
            continue
        bounds = (
            f"95% interval {row.kl_low:z.3f} to {row.kl_high:z.3f}"
            if row.prompts > 1
            else "on one prompt, so with no interval"
        )
        kl = (
            f"At step {row.step}, the KL divergence from the base is {row.kl:z.3f} nats per token ({bounds}), "
            f"and {row.first_token_kl:z.2f} at the first token."
        )
        if loss := takeovers.get(row.task):
            own = analysis.drift[(analysis.drift["task"] == row.task) & analysis.drift["takeover"]]
            steps, blends = own.loc[own["kind"] != "blend", "step"].tolist(), (own["kind"] == "blend").sum()
            where = [f"at step{'s' * (len(steps) > 1)} {step_list(steps)}"] if steps else []
            where += [f"in {number_of(blends, 'blend')}"] if blends else []
            text = f"On the prompts of {row.task}, the model no longer answers as it did {', and '.join(where)}."
            yield Finding("takeover", f"{text} {_why(loss.cause)} {kl}")
        elif pd.notna(getattr(row, "signs", None)):
            text = f"No checkpoint shows a takeover on the {number_of(row.prompts, 'prompt')} of {row.task}"
            few = f", but it takes {FEWEST_PROMPTS} or more to tell" if row.prompts < FEWEST_PROMPTS else ""
            yield Finding(NO_TAKEOVER, f"{text}{few}. {kl}")
        else:
            yield Finding("drift", f"On the prompts of {row.task}: {kl[0].lower()}{kl[1:]}")


def likelihood_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    losses = {loss.task: loss for loss in analysis.losses if loss.measure == "likelihood"}
    order = [*_LIKELIHOOD_KINDS, None]
    last_rows = sorted(
        _last_trained(analysis.likelihood), key=lambda row: order.index(row.verdict if pd.notna(row.verdict) else None)
    )
    for row in last_rows:
        if not row.step or pd.isna(row.verdict):
            yield Finding("scored", f"{row.task} takes {row.bits_per_byte:.3f} bits per byte at step {row.step}.")
            continue
        text = f"From step 0 to {row.step}, {_likelihood_change(row)}"
        loss, margin = losses.get(row.task), analysis.settings.margin
        if row.verdict == "worse" and row.relative_change <= margin:
            text += f" That is certain, but within the margin of {margin:.0%}."
        if row.verdict == "recalibrated":
            text += " The right tokens' ranks do not follow, so the model's confidence changed more than its knowledge."
        if row.verdict == "inconclusive" and row.p_value < LEVEL:
            text += f" {row.texts:,} texts are too few to tell a loss from a change of confidence."
        if loss and row.verdict == "worse":
            text += f" {when_and_why(loss)}"
        yield Finding(_LIKELIHOOD_KINDS[row.verdict], text)
        if loss and row.verdict != "worse":
            text = f"At {analysis.step_name(loss.at_step)}, the likelihood of {row.task} is worse than the base's."
            yield Finding("worse", f"{text} {when_and_why(loss)}")


def _likelihood_change(row: Any) -> str:
    base = row.bits_per_byte - row.change
    size = (
        f"{row.confidence:.0%} interval {row.low / base:+z.1%} to {row.high / base:+z.1%}"
        if row.texts > 1
        else "on one text, so with no interval"
    )
    return (
        f"the bits per byte of {row.task} went from {base:.3f} to {row.bits_per_byte:.3f}: "
        f"{row.relative_change:+z.1%} ({size}), where lower is better."
    )


def diversity_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    for loss in analysis.losses:
        if loss.measure.startswith("pass@"):
            text = f"On {loss.task}, step {loss.at_step} solves fewer problems in many tries than the base does."
            yield Finding("less diverse", f"{text} {when_and_why(loss)}")


def margin_findings(analysis: RunAnalysis) -> Iterator[Finding]:
    """Only where accuracy has shown no change."""
    phases, margins = analysis.trained_phases, analysis.margins
    if margins.empty:
        return
    moved = set(phases.loc[phases["verdict"].isin(["degraded", "improved"]), "task"])
    for row in margins[~margins["step"].isin(analysis.blend_steps)].groupby("task").tail(1).itertuples():
        if row.task in analysis.main_tasks and row.task not in moved and row.change < 0 and row.p_value < LEVEL:
            yield Finding(
                "lead fell",
                f"On {row.task}, the right choice's lead in log-likelihood changed by {row.change:+.3f} from step 0 to "
                f"{row.step} (95% interval {row.low:+.3f} to {row.high:+.3f}). Accuracy does not show that yet, and a "
                "change of confidence alone can move it.",
            )
