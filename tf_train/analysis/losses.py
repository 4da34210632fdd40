"""Every loss that a run shows, the first step at which it is established, and its likeliest cause."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.analysis.causes import DIVERSITY, FORMAT, RUN_ON, UNKNOWN, Cause, ResponsePair, cause_of_fall
from tf_train.analysis.drift import Responses
from tf_train.analysis.exact import pass_curve
from tf_train.analysis.grid import Grid
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.uncertainty import LEVEL, holm, sign_flip_p

_FEWEST_SAMPLES = 4  # for Pass@k to say anything that Pass@1 does not
_MOST_EXAMPLES = 3


@dataclass(frozen=True)
class Loss:
    task: str
    measure: str  # accuracy, pass@k, likelihood or takeover
    from_step: int
    first_step: int
    at_step: int  # where the cause was looked for
    cause: Cause


@dataclass(frozen=True)
class Fall:
    """An established fall in accuracy, by the places of its ends in the grid."""

    grid: Grid
    start: int
    end: int


def loss_table(losses: Sequence[Loss]) -> pd.DataFrame:
    rows = [
        {name: value for name, value in vars(loss).items() if name != "cause"}
        | {"cause": loss.cause.name, "evidence": loss.cause.evidence}
        | {"examples": " ".join(each.problem_id for each in loss.cause.examples)}
        for loss in losses
    ]
    return pd.DataFrame(rows)


def falls(grids: Sequence[Grid], phases: pd.DataFrame, whole_run: pd.DataFrame, turns: pd.DataFrame) -> list[Fall]:
    """Each degraded phase. For a task that has none: its fall over the whole run, or else its decline from a peak."""
    found: list[tuple[str, int, int]] = []
    for candidates in (
        [(row.task, row.from_step, row.to_step) for row in phases.itertuples() if row.verdict == "degraded"],
        [(row.task, row.from_step, row.to_step) for row in whole_run.itertuples() if row.verdict == "degraded"],
        [(row.task, row.peak_step, row.trough_step) for row in turns.itertuples() if row.declined],
    ):
        told = {task for task, *_ in found}
        found += [each for each in candidates if each[0] not in told]
    by_name = {grid.task: grid for grid in grids}
    return [
        Fall(by_name[task], *map(list(by_name[task].steps).index, steps)) for task, *steps in found if task in by_name
    ]


def accuracy_loss(fall: Fall, before: pd.DataFrame, after: pd.DataFrame) -> Loss:
    grid = fall.grid
    between = [place for place in grid.line if fall.start < place < fall.end]
    first = _first_established(between, lambda place: grid.scores[:, place] - grid.scores[:, fall.start], fall.end)
    from_step, first_step, at_step = grid.steps[[fall.start, first, fall.end]].tolist()
    return Loss(grid.task, "accuracy", from_step, first_step, at_step, cause_of_fall(before, after))


def _first_established(earlier: Sequence[int], change_at: Callable[[int], np.ndarray], end: int) -> int:
    """The loss is known at `end`. An earlier place has to pass a test that is corrected for looking at them all."""
    for place in earlier:
        change = change_at(place)
        if change.mean() < 0 and sign_flip_p(change) * len(earlier) < LEVEL:
            return place
    return end


def diversity_losses(grids: Sequence[Grid]) -> Iterator[Loss]:
    """The last checkpoint solves fewer problems in k tries than the base does, though one try is not shown worse."""
    sampled = [g for g in grids if g.has_base and len(g.line) > 1 and g.drawn[:, g.line].min() >= _FEWEST_SAMPLES]
    changes = [pass_at_k(grid, grid.line[-1]) - pass_at_k(grid, 0) for grid in sampled]
    for grid, change, p_value in zip(sampled, changes, holm(list(map(sign_flip_p, changes))), strict=True):
        in_one_try = grid.solved[:, grid.line[-1]] - grid.solved[:, 0]
        is_simply_worse = in_one_try.mean() < 0 and sign_flip_p(in_one_try) < LEVEL
        if change.mean() < 0 and p_value < LEVEL and not is_simply_worse:
            yield _diversity_loss(grid, change)


def pass_at_k(grid: Grid, place: int) -> np.ndarray:
    return pass_curve(grid.right[:, [place]], grid.drawn[:, [place]], int(grid.drawn[:, grid.line].min()))[:, -1]


def _diversity_loss(grid: Grid, change: np.ndarray) -> Loss:
    last, k, base = grid.line[-1], int(grid.drawn[:, grid.line].min()), pass_at_k(grid, 0)
    first = _first_established(grid.line[1:-1], lambda place: pass_at_k(grid, place) - base, last)
    evidence = (
        f"Pass@{k} fell from {base.mean():.1%} to {(base + change).mean():.1%}, while Pass@1 went from "
        f"{grid.solved[:, 0].mean():.1%} to {grid.solved[:, last].mean():.1%}."
    )
    examples = [
        ResponsePair(
            grid.problems[n], "", *(f"Right in {grid.right[n, at]} of {grid.drawn[n, at]} samples." for at in (0, last))
        )
        for n in np.lexsort([-grid.solved[:, 0], change])[:_MOST_EXAMPLES]
        if change[n] < 0
    ]
    steps = int(grid.steps[first]), int(grid.steps[last])
    return Loss(grid.task, f"pass@{k}", 0, *steps, Cause(DIVERSITY, evidence, examples))


def takeover_losses(responses: Sequence[Responses]) -> Iterator[Loss]:
    for task in dict.fromkeys(each.task for each in responses):
        if taken := [each for each in responses if each.task == task and each.risen]:
            worst = max(reversed(taken), key=lambda each: (not each.is_blend, each.affected.sum()))
            yield Loss(task, "takeover", 0, taken[0].step, worst.step, _cause_of_takeover(worst))


def _cause_of_takeover(responses: Responses) -> Cause:
    now, then = responses.signs.sum(), responses.base_signs.sum()
    sign = max(responses.risen, key=lambda sign: now[sign.name] - then[sign.name])
    evidence = (
        f"At step {responses.step}, {now[sign.name]:,} of {len(responses.own):,} responses {sign.does}, against "
        f"{then[sign.name]:,} of the base's."
    )
    shown = np.flatnonzero(responses.signs[sign.name] & ~responses.base_signs[sign.name])[:_MOST_EXAMPLES]
    own, base = responses.own, responses.base
    examples = [
        ResponsePair(own["problem_id"][n], own["question"][n], base["response"][n], own["response"][n]) for n in shown
    ]
    return Cause(FORMAT if sign.is_of_format else RUN_ON, evidence, examples)


def likelihood_losses(tasks: Sequence[ScoredTexts], table: pd.DataFrame) -> Iterator[Loss]:
    """A loss that some step shows, allowing for the search over steps. No response is written, so none says why."""
    for task in tasks:
        rows = table[(table["task"] == task.task) & (table["step"] > 0)]
        worse = rows[rows["verdict"] == "worse"]
        certain = worse[worse[["p_value", "rank_p_value"]].max(axis=1) * len(rows) < LEVEL]
        trained = rows[rows["kind"] != "blend"]
        established = certain if len(certain) else worse[worse["step"].isin(trained["step"].tail(1))]
        if len(established):
            worst = established.loc[established["change"].idxmax()]
            cause = _cause_of_worse_likelihood(task, worst)
            yield Loss(task.task, "likelihood", 0, int(established["step"].min()), int(worst["step"]), cause)


def _cause_of_worse_likelihood(task: ScoredTexts, row: pd.Series) -> Cause:
    place = list(task.steps).index(row["step"])
    bits = task.nats / np.log(2) / task.sizes[:, None]
    rises = task.nats[:, place] - task.nats[:, 0]
    examples = [
        ResponsePair(task.ids[n], task.texts[n], *(f"{bits[n, at]:.2f} bits per byte" for at in (0, place)))
        for n in np.argsort(bits[:, 0] - bits[:, place], kind="stable")[:_MOST_EXAMPLES]
    ]
    at_first_token = (task.first_nats[:, place] - task.first_nats[:, 0]).sum() / rises.sum()
    if at_first_token > 0.5 and task.tokens[:, 0].mean() > 4:
        evidence = f"{min(at_first_token, 1):.0%} of the rise is at the first token, so it would begin in another way."
        return Cause(FORMAT, evidence, examples)
    evidence = (
        f"{int((rises > 0).sum()):,} of {len(rises):,} texts became less likely, and the right tokens fell in rank, "
        "so it is more than a change of confidence."
    )
    return Cause(UNKNOWN, evidence, examples)
