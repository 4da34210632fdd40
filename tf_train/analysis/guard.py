"""Is a loss established, when every checkpoint has been looked at in turn?

A test that is repeated raises its false alarms. So the 5% is divided among all the looks that are planned and all the
measures (Bonferroni), which holds however the checkpoints depend on each other.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf_train.analysis.drift import Responses
from tf_train.analysis.grid import Grid
from tf_train.analysis.likelihood import ScoredTexts, likelihood_table
from tf_train.analysis.takeover import SIGNS, newly_signed, risen_signs
from tf_train.analysis.uncertainty import LEVEL, mean_interval, ratio_of_sums


@dataclass(frozen=True)
class Alarm:
    step: int
    task: str
    evidence: str
    keep: int  # the newest earlier step that shows no loss at all, or 0


@dataclass(frozen=True)
class _Look:
    step: int
    task: str
    shows_loss: bool  # as the advice on what to ship would have it
    evidence: str | None  # where the loss is established


def first_alarm(
    grids: Sequence[Grid], texts: Sequence[ScoredTexts], responses: Sequence[Responses], margin: float, tests: int
) -> Alarm | None:
    """Each is compared with its step 0. `tests` is the number of measures times that of planned looks."""
    level = LEVEL / tests
    looks = [
        *(look for grid in grids if grid.has_base for look in _accuracy(grid, margin, level)),
        *(look for each in texts if each.has_base for look in _likelihood(each, margin, level)),
        *(_takeover(each, level) for each in responses if each.step),
    ]
    first = min((look for look in looks if look.evidence), key=lambda look: look.step, default=None)
    if first is None:
        return None
    earlier = [look for look in looks if look.step < first.step]
    measures = {look.task for look in looks}
    clean = [
        step
        for step in {look.step for look in earlier}
        if {look.task for look in earlier if look.step == step and not look.shows_loss} == measures
    ]
    return Alarm(first.step, first.task, str(first.evidence), max(clean, default=0))


def _accuracy(grid: Grid, margin: float, level: float) -> Iterator[_Look]:
    scores = grid.scores
    change, _, high = mean_interval(scores - scores[:, :1], padding=2, level=2 * level)
    for place, step in enumerate(grid.steps[1:].tolist(), 1):
        evidence = (
            f"accuracy on {grid.task} fell from {scores[:, 0].mean():.1%} to {scores[:, place].mean():.1%}, which is "
            f"more than the margin of {100 * margin:g} points"
        )
        yield _Look(step, grid.task, change[place] < -margin - 1e-12, evidence if high[place] < -margin else None)


def _likelihood(texts: ScoredTexts, margin: float, level: float) -> Iterator[_Look]:
    """A model that only grew more confident has lost nothing, so its ranks must have risen too."""
    for place, row in enumerate(likelihood_table([texts], margin).itertuples()):
        if place:
            beyond = ratio_of_sums(texts.nats[:, place] - (1 + margin) * texts.nats[:, 0], texts.sizes)
            # The p-value stays two-sided: with few texts, the jackknife's far tail is a little too thin.
            is_established = row.verdict == "worse" and beyond.value > 0 and beyond.p_value < level
            evidence = (
                f"bits per byte on {texts.task} rose by {row.relative_change:.1%}, which is more than the margin of "
                f"{100 * margin:g}%"
            )
            shows_loss = beyond.value > 0 and row.verdict != "recalibrated"
            yield _Look(int(row.step), texts.task, shows_loss, evidence if is_established else None)


def _takeover(responses: Responses, level: float) -> _Look:
    now, before, evidence = responses.signs, responses.base_signs, None
    if signs := risen_signs(now, before, level / len(SIGNS)):
        count = int(newly_signed(now, before, signs[:1]).sum())
        evidence = f"a takeover on {responses.task}, where {count:,} of {len(now):,} responses now {signs[0].does}"
    return _Look(responses.step, responses.task, bool(responses.risen), evidence)
