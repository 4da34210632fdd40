"""The verdict in plain sentences: which checkpoint to ship, what ties with it, and what each remedy saves."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from tf_train.analysis.changes import ACCURACY, FIRST_TOKEN_KL, KL, TEXT
from tf_train.analysis.equal_gain import LOSS_TO_ALLOW
from tf_train.analysis.frontier import GAIN_TO_KEEP
from tf_train.report.comparison import Comparison
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.verdict import PLAIN, Verdict
from tf_train.report.wording import Finding, listed, p_value, points, with_interval
from tf_train.terminal import number_of, step_list

LOSS_NAMES = {KL: "KL", FIRST_TOKEN_KL: "first-token KL", TEXT: "rise in bits per byte", ACCURACY: "fall in accuracy"}
_UNLIKE_OPENINGS = 3.0  # nats: it opens as the base would a twentieth as often
_MOST_REMEDIES = 8
_ON_THE_GOAL = ("remedy found", "remedy ruled out", "no full remedy")
_DIFFERENCES = {"less": "loses less by", "more": "loses more by", "inconclusive": "is not shown to differ in"}
_KINDS = {"less": "loses less", "more": "loses more", "inconclusive": "too close to call", "mixed": "mixed"}


def written_loss(measure: str, loss: float) -> str:
    forms = {KL: f"{loss:z.3f}", FIRST_TOKEN_KL: f"{loss:z.2f}", TEXT: f"{loss:z.1%}"}
    return forms.get(measure, f"{100 * loss:z.1f} points")


def written_gain(verdict: Verdict, gain: float) -> str:
    return f"{points(gain)} points" if verdict.by_accuracy else f"{gain:z.1%}"


def verdict_findings(comparison: Comparison) -> list[Finding]:
    found = [*_ship(comparison), *_guards(comparison)]
    if verdict := comparison.remedies:
        found += [*_goal(verdict), *_remedies(verdict), *_seeds(verdict)]
    return [replace(each, topic="advice") for each in found]


def advice_in_short(comparison: Comparison) -> Iterator[Finding]:
    """For the first screen. It keeps every caution about the checkpoint that it names."""
    yield from _guards(comparison, with_advice=False)
    if comparison.remedies:
        yield from (each for each in _goal(comparison.remedies, with_plain=False) if each.kind in _ON_THE_GOAL)
    if comparison.ship.empty:
        yield from _without_a_target(comparison)
    for row in comparison.ship.itertuples():
        if pd.isna(row.step):
            yield _nothing_to_ship(comparison, row)
            continue
        analysis, over_runs = comparison.runs[row.run], _over_runs(comparison)
        choice = _choice(comparison, row)
        if not comparison.advised:
            yield replace(choice, text=choice.text + (_ruled_out_of_all(over_runs) if over_runs else _ruled_out(row)))
            continue
        tie = " Other checkpoints tie with it in gain." if over_runs and len(over_runs.tied) else ""
        yield replace(choice, text=choice.text + tie)
        if where := _where(row, comparison.main):
            yield replace(choice, text=where.lstrip())
        if cautions := _cautions(row, analysis):
            yield Finding("but note", cautions.lstrip())
        gaps = re.sub(r" \(.*?\)", "", row.not_checked)  # the page's advice says how to close them
        yield Finding("not checked", f"{gaps[0].upper()}{gaps[1:]}.")


def _ship(comparison: Comparison) -> Iterator[Finding]:
    if comparison.ship.empty:
        yield from _without_a_target(comparison)
    over_runs = _over_runs(comparison)
    for row in comparison.ship.itertuples():
        checked = f"Checked: {row.checked}. Not checked: {row.not_checked}."
        if pd.isna(row.step):
            refusal = _nothing_to_ship(comparison, row)
            yield replace(refusal, text=f"{refusal.text} {checked}")
            continue
        choice = _choice(comparison, row)
        yield replace(
            choice, text=choice.text + _where(row, comparison.main) + _cautions(row, comparison.runs[row.run])
        )
        if over_runs and (over_runs.checkpoints["ruled_out_for"] == "").sum() > 1:
            yield _ties(over_runs, row)
        yield Finding("checks", f"{_ruled_out_of_all(over_runs) if over_runs else _ruled_out(row)} {checked}".lstrip())


def _over_runs(comparison: Comparison) -> Verdict | None:
    return comparison.remedies if comparison.remedies and comparison.remedies.has_other_runs else None


def _without_a_target(comparison: Comparison) -> Iterator[Finding]:
    """Advice rests on per-problem results, so it is not offered where there are none."""
    main = comparison.main
    if (main.grids or main.texts or main.base_samples) and len(main.steps) > 1:
        base = "" if 0 in main.steps else "add the base model's results as step 0, and "
        yield Finding(
            "no advice", f"To have a checkpoint named, {base}say which task training was for: report.target=TASK."
        )


def _nothing_to_ship(comparison: Comparison, row: Any) -> Finding:
    over_runs = _over_runs(comparison)
    text = f"For {row.target}, no checkpoint can be advised: {row.reason}."
    if not row.reason.startswith("every"):
        text += _ruled_out_of_all(over_runs) if over_runs else _ruled_out(row)
    if getattr(row, "ruled_out", "") and not over_runs:
        text += " A lower learning rate or train.replay usually loses less, and study=remedies compares them."
    return Finding("nothing to ship", text)


def _choice(comparison: Comparison, row: Any) -> Finding:
    analysis, over_runs = comparison.runs[row.run], _over_runs(comparison)
    text = _best_of_all(row, over_runs, analysis) if over_runs else _best_of_one(row, analysis)
    return Finding("ship" if row.low > 0 else "no clear gain", text + _promise(row))


def _best_of_one(row: Any, analysis: RunAnalysis) -> str:
    if len(analysis.main_tasks) > 1:
        among = f" of those that keep the other tasks within {100 * row.margin:g} points"
    else:
        among = " of those that pass the checks" if row.ruled_out else ""
    return f"For {row.target}, {analysis.step_name(row.step)} is the best{among}."


def _best_of_all(row: Any, verdict: Verdict, analysis: RunAnalysis) -> str:
    among = f"{number_of(len(verdict.checkpoints), 'checkpoint')} in {len(verdict.runs)} runs"
    return f"For {row.target}, {analysis.step_name(row.step)} of {verdict.names[row.run]} is the choice among {among}."


def _promise(row: Any) -> str:
    if row.measure == "accuracy":
        gain = f"gained {with_interval(row.gain, row.low, row.high)} over the base"
    else:
        gain = f"lowered bits per byte by {row.gain:.1%} (95% interval {row.low:.1%} to {row.high:.1%})"
    text = f" Picking it this way {gain} on problems that were not used to pick it"
    return text + ("." if row.low > 0 else ", which is no clear gain.")


def _where(row: Any, main: RunAnalysis) -> str:
    if row.deleted:
        return f" Its weights are no longer {f'at {row.path}' if row.path else 'found'}."
    if not row.path:
        return ""
    return f" It is at {row.path}, and `tf-train export {shlex.quote(f'out={main.run.path}')}` writes it as one model."


def _cautions(row: Any, analysis: RunAnalysis) -> str:
    text, grid = "", analysis.grid(row.target)
    if row.measure != "accuracy" and grid and row.step in grid.steps:
        before, after = grid.scores.mean(0)[[0, list(grid.steps).index(row.step)]]
        text += f" Too few answers are right to choose by accuracy, which went from {before:.1%} to {after:.1%}."
    if (worst := getattr(row, "worst_task", None)) and row.worst_low < -row.margin:
        text += f" The change on {worst} could be as low as {points(row.worst_low)} points."
    drift = analysis.drift.dropna(subset="signs") if "signs" in analysis.drift else analysis.drift.head(0)
    if (opening := drift.loc[drift["step"] == row.step, "first_token_kl"].max()) > _UNLIKE_OPENINGS:
        text += (
            f" It opens its responses quite unlike the base (KL {opening:.1f} at the first token), so read them first."
        )
    text += "".join(f" {each.suspicion}" for each in analysis.responses if each.step == row.step and each.suspicion)
    for loss in analysis.losses:
        if loss.measure.startswith("pass@") and loss.first_step <= row.step:
            text += f" If you sample many answers, note that {loss.task} is less diverse from step {loss.first_step}."
    return text


def _ruled_out(row: Any) -> str:
    steps = list(map(int, getattr(row, "ruled_out", "").split()))
    if not steps:
        return ""
    which = f"Step {steps[0]} is ruled out: it" if len(steps) == 1 else f"Steps {step_list(steps)} are ruled out: each"
    return f" {which} {row.ruled_out_for}."


def _ruled_out_of_all(verdict: Verdict) -> str:
    table = verdict.checkpoints
    if (failed := table[table["ruled_out_for"] != ""]).empty:
        return ""
    are, each = ("is", "it") if len(failed) == 1 else ("are", "each")
    text = f" {len(failed)} of the {len(table)} checkpoints {are} ruled out: {each} "
    text += f"{' or '.join(failed['ruled_out_for'].unique())}."
    if not (best := failed["gain"].max()) <= table.drop(failed.index)["gain"].max():
        text += f" The highest gain, {written_gain(verdict, best)}, is among them."
    return text


def _ties(verdict: Verdict, row: Any) -> Finding:
    if (tied := verdict.tied).empty:
        return Finding("no tie", "By a paired test, it gains more than every other checkpoint that passes the checks.")
    table = verdict.checkpoints
    (own,) = table[(table["run"] == row.run) & (table["step"] == row.step)].itertuples()
    names = listed(["this one", *(f"step {each.step} of {verdict.names[each.run]}" for each in tied.itertuples())], 5)
    text = f"The best checkpoints tie: {names}. A paired test cannot tell any of them from the highest gain."
    if not verdict.measures:
        return Finding("tie", f"{text} No loss is measured that could settle it: add the task drift.")
    loss = f"{LOSS_NAMES[own.loss_measure]} {written_loss(own.loss_measure, own.loss)}"
    return Finding(
        "tie", f"{text} Of those with at least {GAIN_TO_KEEP:.0%} of that gain, it has the least loss ({loss})."
    )


def _guards(comparison: Comparison, with_advice: bool = True) -> Iterator[Finding]:
    for key, analysis in comparison.candidates.items():
        if not (stop := analysis.state.guard):
            continue
        which = "training" if len(comparison.candidates) == 1 else f"the training of {comparison.names[key]}"
        text = f"The guard stopped {which} at step {stop.last_step}: {stop.evidence.rstrip('.')}."
        if stop.step != stop.last_step:
            text += f" That loss on {stop.task} was established at step {stop.step}."
        if with_advice or comparison.ship.empty:
            text += f" It says to keep {f'step {stop.keep}' if stop.keep else 'the base model'}."
        for row in comparison.ship.itertuples() if with_advice else ():
            text += _advice_against_guard(row, key, stop.keep, stop.step)
        yield Finding("guard", text)


def _advice_against_guard(row: Any, key: str, keep: int, established: int) -> str:
    if pd.isna(row.step):
        return " The advice differs, since it also asks for a gain and checks every task." if keep else ""
    if row.run != key:
        return " The advice is a checkpoint of another run."
    if row.step == keep:
        return ""
    text = f" The guard looks at that loss alone, while the advice, step {row.step}, is chosen by its gain"
    text += " among those whose measured losses are within the margin."
    return f"{text} Its loss may have been missed: read its numbers first." if keep < row.step < established else text


def _plain(verdict: Verdict) -> str:
    name = verdict.recipes[0].name
    return "the plain fine-tune" if name == PLAIN else name


def _goal(verdict: Verdict, with_plain: bool = True) -> Iterator[Finding]:
    table, plain = verdict.equal_gain, _plain(verdict)
    if table.empty:
        why = f"{plain} ends with no clear gain" if verdict.measures else "no loss is measured: add the task drift"
        yield Finding("no comparison", f"The recipes cannot be compared at equal gain, because {why}.")
        return
    gain = written_gain(verdict, verdict.plain_final()[0])
    gains = f"gains {gain} on" if verdict.by_accuracy else f"lowers by {gain} the bits per byte of"
    text = f"At its last step, {plain} {gains} {verdict.target}"
    if (shares := table.dropna(subset="loss_share")).empty:
        yield Finding("nothing to remedy", f"{text}, and shows no clear loss.")
        return
    measures = list(shares["measure"].unique())
    losses = [f"a {LOSS_NAMES[name]} of {written_loss(name, verdict.plain_final(name)[0])}" for name in measures]
    text += f", for {listed(losses)}."
    goal = f"{GAIN_TO_KEEP:.0%} of that gain for a quarter of that loss"
    if not with_plain:
        text, goal = "", f"{GAIN_TO_KEEP:.0%} of the gain of {plain} for a quarter of its loss"
    if len(measures) > 1:
        goal += ", by every measure"
    reaching = shares[shares["seeds_reaching"] == shares["seeds"]]
    worst = reaching.groupby("recipe", sort=False)["best_loss_share"].max().sort_values(kind="stable")
    names = worst.index.map(lambda name: "stopping early" if name == verdict.recipes[0].name else name)
    if met := list(names[worst <= LOSS_TO_ALLOW]):
        text += f" As measured at saved checkpoints, {listed(met)} keep{'s' * (len(met) == 1)} {goal}."
        failing = worst.index.isin(table.loc[table["best_ruled_out"] > 0, "recipe"])
        if ruled_out := list(names[failing & (worst <= LOSS_TO_ALLOW)]):
            text += f" But with {listed(ruled_out)}, the checkpoint that does so best is ruled out."
        yield Finding("remedy ruled out" if ruled_out == met else "remedy found", text.lstrip())
        return
    nearest = ""
    if len(worst):
        share = f"up to {worst.iloc[0]:.0%}" if len(measures) > 1 else f"{worst.iloc[0]:.0%}"
        nearest = f" Of those that reach that gain, {names[0]} comes nearest, with {share} of the loss."
    near_miss = _short_of_the_gain(shares.drop(reaching.index))
    yield Finding("no full remedy", f"{text} No recipe keeps {goal}.{nearest}{near_miss}".lstrip())


def _short_of_the_gain(rows: pd.DataFrame) -> str:
    """Of the recipes that lose little enough, the one that comes nearest in gain."""
    by_recipe = rows.groupby("recipe")[["best_loss_share", "gain_share", "seeds_reaching", "seeds"]].max().round(9)
    within = by_recipe[(by_recipe["best_loss_share"] <= LOSS_TO_ALLOW) & (by_recipe["gain_share"] > 0)]
    if within.empty:
        return ""
    row = next(within.sort_values(["gain_share", "best_loss_share"], ascending=[False, True]).itertuples())
    if row.seeds_reaching:
        return f" {row.Index} stays within that loss, and has that gain{_in_seeds(row.seeds_reaching, row.seeds)}."
    return f" {row.Index} stays within that loss, with {row.gain_share:.0%} of the gain."


def _remedies(verdict: Verdict) -> Iterator[Finding]:
    table = verdict.equal_gain
    groups = [list(rows.itertuples()) for _, rows in table.groupby("recipe", sort=False)] if len(table) else []
    remedies = sorted(groups[1:], key=lambda rows: (rows[0].seeds_reaching < rows[0].seeds, rows[0].loss))
    yield from (_remedy(verdict, rows) for rows in remedies[:_MOST_REMEDIES])
    if (more := len(remedies) - _MOST_REMEDIES) > 0:
        yield Finding("other recipes", f"equal_gain.csv has {number_of(more, 'more recipe')}.")


def _remedy(verdict: Verdict, rows: list[Any]) -> Finding:
    first, plain = rows[0], _plain(verdict)
    text = first.recipe if first.settings in ("not recorded", "none") else f"{first.recipe} ({first.settings})"
    if not first.gain > 0:
        return Finding("no gain", f"{text} gains nothing on {verdict.target}, so its loss is not compared.")
    if first.seeds_reaching == first.seeds:
        text += f" reaches {GAIN_TO_KEEP:.0%} of the gain of {plain}."
    else:
        where = _in_seeds(first.seeds - first.seeds_reaching, first.seeds)
        text += f" does not reach {GAIN_TO_KEEP:.0%} of the gain of {plain}{where}, and is compared at "
        text += f"{first.gain_share:.0%}."
    text += f" Beside {plain} stopped at the same gain,"
    subject = "it" if first.seeds > 1 else "this one run"
    for said, words in _DIFFERENCES.items():
        if own := [_against_plain(row) for row in rows if row.verdict == said]:
            text += f" {subject if text.endswith(',') else subject.capitalize()} {words} {listed(own)}."
    if first.seeds_ruled_out:
        text += f" Its checkpoint there is ruled out{_in_seeds(first.seeds_ruled_out, first.seeds)}."
    if not first.seeds_reaching:
        return Finding("falls short", text)
    shown = {row.verdict for row in rows} - {"inconclusive"}
    return Finding(_KINDS["mixed" if len(shown) > 1 else next(iter(shown), "inconclusive")], text)


def _against_plain(row: Any) -> str:
    ours, theirs = written_loss(row.measure, row.loss), written_loss(row.measure, row.plain_loss)
    return f"{LOSS_NAMES[row.measure]} ({ours} against {theirs}, p: {p_value(row.p_value)})"


def _in_seeds(count: int, seeds: int) -> str:
    return f" in {count} of {seeds} seeds" if seeds > 1 else ""


def _seeds(verdict: Verdict) -> Iterator[Finding]:
    table, plain = verdict.equal_gain, verdict.recipes[0]
    compared = table[table["recipe"] != plain.name].drop_duplicates("recipe") if len(table) else table
    once = compared.loc[compared["seeds"] == 1, "recipe"].tolist() if len(compared) else []
    if len(plain.lines) > 1:
        table = verdict.checkpoints.set_index(["run", "step"])
        ends = table.loc[[(line.run, line.steps[-1]) for line in plain.lines]]
        text = f"Over {len(ends)} seeds, {_plain(verdict)} ends with a gain of "
        text += f"{written_gain(verdict, ends['gain'].min())} to {written_gain(verdict, ends['gain'].max())}"
        for name in verdict.measures[:1]:
            text += f", and a {LOSS_NAMES[name]} of {written_loss(name, ends[name].min())} to "
            text += written_loss(name, ends[name].max())
        text += ". The tests between recipes allow for such differences." if len(once) < len(compared) else "."
        yield Finding("seeds", text + (f" With one seed, those of {listed(once)} cannot." if once else ""))
    elif once:
        yield Finding(
            "one seed",
            "The noise between seeds is unknown, so the tests compare these runs, and not their recipes. "
            "'seeds=[0,1,2]' measures it.",
        )
