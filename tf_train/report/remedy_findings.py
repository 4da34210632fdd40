"""What each remedy saves, at the same gain as the plain fine-tune, in plain sentences."""

from collections.abc import Iterator
from typing import Any

from tf_train.analysis.advice import GAIN_TO_KEEP
from tf_train.analysis.change import TOO_CLOSE
from tf_train.analysis.equal_gain import LOSS_TO_ALLOW
from tf_train.analysis.remedies import PLAIN, Remedies
from tf_train.report.describe import amount, unit
from tf_train.report.wording import Finding, p_value
from tf_train.terminal import listed

LOSS_NAMES = {
    "kl": "KL",
    "first_token_kl": "first-token KL",
    "bits_per_byte_rise": "rise in bits per byte",
    "accuracy_fall": "fall in accuracy",
}
AGAINST_PLAIN = {"less": "loses less", "more": "loses more", "inconclusive": TOO_CLOSE}


def written_loss(remedies: Remedies, measure: str, loss: float) -> str:
    series = remedies.losses[measure][0]
    return amount(series, loss).lstrip("+") + unit(series)


def written_gain(remedies: Remedies, gain: float) -> str:
    return amount(remedies.advice.target, gain) + unit(remedies.advice.target)


def _plain(remedies: Remedies) -> str:
    name = remedies.recipes[0].name
    return "the plain fine-tune" if name == PLAIN else name


def goal_finding(remedies: Remedies) -> Finding | None:
    """None where the plain fine-tune has no clear gain or no clear loss."""
    table = remedies.equal_gain
    if table.empty or (shares := table.dropna(subset="loss_share")).empty:
        return None
    goal = f"{GAIN_TO_KEEP:.0%} of the gain of {_plain(remedies)} for a quarter of its loss, by every measure"
    columns = ["best_loss_share", "gain_share", "seeds_reaching", "seeds", "best_ruled_out"]
    recipes = shares.groupby("recipe", sort=False)[columns].max().round(9).sort_values("best_loss_share", kind="stable")
    recipes = recipes.rename({remedies.recipes[0].name: "stopping early"})
    reaches, loses_little = recipes["seeds_reaching"] == recipes["seeds"], recipes["best_loss_share"] <= LOSS_TO_ALLOW
    if len(met := recipes[reaches & loses_little]):
        text = f"As measured at saved checkpoints, {listed(list(met.index))} keep{'s' * (len(met) == 1)} {goal}."
        if ruled_out := list(met.index[met["best_ruled_out"] > 0]):
            text += f" But with {listed(ruled_out)}, the checkpoint that does so best is ruled out."
        return Finding("remedy ruled out" if len(ruled_out) == len(met) else "remedy found", text)
    text = f"No recipe keeps {goal}."
    for row in recipes[reaches].head(1).itertuples():
        text += f" With that gain, {row.Index} comes nearest, at {row.best_loss_share:.0%} of the loss."
    for row in recipes[loses_little].query("gain_share > 0").nlargest(1, "gain_share").itertuples():
        text += f" {row.Index} stays within that loss, with {row.gain_share:.0%} of the gain."
    return Finding("no full remedy", text)


def remedy_findings(remedies: Remedies) -> Iterator[Finding]:
    table, plain = remedies.equal_gain, _plain(remedies)
    if table.empty:
        why = f"{plain} ends with no clear gain" if remedies.measures else "no loss is measured: add the task drift"
        yield Finding("no comparison", f"The recipes cannot be compared at equal gain, because {why}.")
        return
    losses = [
        f"a {LOSS_NAMES[name]} of {written_loss(remedies, name, remedies.plain_final(name)[0])}"
        for name in table.dropna(subset="loss_share")["measure"].unique()
    ]
    gain = f"{written_gain(remedies, remedies.plain_final()[0])} on {remedies.advice.target.task}"
    yield Finding("plain", f"At its last step, {plain} gains {gain}, for {listed(losses or ['no clear loss'])}.")
    others = [list(rows.itertuples()) for _, rows in table.groupby("recipe", sort=False)][1:]
    others.sort(key=lambda rows: (rows[0].seeds_reaching < rows[0].seeds, rows[0].loss))
    yield from (_remedy(remedies, rows) for rows in others)
    if once := [rows[0].recipe for rows in others if rows[0].seeds == 1]:
        yield Finding(
            "one seed",
            f"The noise between seeds is unknown for {listed(once)}, so the tests compare these runs, and not their "
            "recipes. 'seeds=[0,1,2]' measures it.",
        )


def _remedy(remedies: Remedies, rows: list[Any]) -> Finding:
    first, plain = rows[0], _plain(remedies)
    text = first.recipe if first.settings in ("not recorded", "none") else f"{first.recipe} ({first.settings})"
    if not first.gain > 0:
        return Finding("no gain", f"{text} gains nothing, so its loss is not compared.")
    if first.seeds_reaching == first.seeds:
        text += f" reaches {GAIN_TO_KEEP:.0%} of the gain of {plain}."
    else:
        where = _in_seeds(first.seeds - first.seeds_reaching, first.seeds)
        text += f" does not reach {GAIN_TO_KEEP:.0%} of the gain of {plain}{where}, "
        text += f"and is compared at {first.gain_share:.0%}."
    parts = (
        f"{LOSS_NAMES[row.measure]} {written_loss(remedies, row.measure, row.loss)} against "
        f"{written_loss(remedies, row.measure, row.plain_loss)} "
        f"({AGAINST_PLAIN[row.verdict]}, p: {p_value(row.p_value)})"
        for row in rows
    )
    text += f" Beside {plain} stopped at the same gain: {'; '.join(parts)}."
    if first.seeds_ruled_out:
        text += f" Its checkpoint there is ruled out{_in_seeds(first.seeds_ruled_out, first.seeds)}."
    shown = {row.verdict for row in rows} - {"inconclusive"}
    kind = "mixed" if len(shown) > 1 else AGAINST_PLAIN[next(iter(shown), "inconclusive")]
    return Finding(kind if first.seeds_reaching else "falls short", text)


def _in_seeds(count: int, seeds: int) -> str:
    return f" in {count} of {seeds} seeds" if seeds > 1 else ""
