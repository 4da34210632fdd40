"""`compare`: the one place that decides whether something was gained or lost, and whether a check passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tf_train.analysis import uncertainty
from tf_train.analysis.series import LIKELIHOOD, TAKEOVER, Series
from tf_train.analysis.uncertainty import EARLY_LEVEL, EARLY_P_FACTOR, LEVEL, holm, normal_quantile

GAINED, LOST, HELD, TOO_CLOSE, NOT_TESTED = "gained", "lost", "held", "too close to call", "not tested"
RECALIBRATED = "recalibrated"
PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"
CUT_OFF = "responses that were cut off could explain it"

_EXACTLY = 1e-12  # a change of 3 in 100 is not beyond a margin of 0.03
# Scaling the logits leaves every rank as it is, but for ties that rounding makes or breaks.
_RANK_ROUNDING, _RANK_ROUNDING_A_NAT = 0.001, 0.05
# Where a model has really lost something, its log-rank rises by about as much as its loss in nats.
_RANK_RISE_OF_A_LOSS = 0.5
_MOST_OF_A_FALL = 0.75
PROMPTS_FOR_A_PASS = 200  # a habit must show on several responses to be noticed at all, so a few could hide a rare one

Pair = tuple[Series, int, int]  # and the two steps


@dataclass(frozen=True, eq=False)
class Change:
    """One series between two steps. `low` and `high` bound `after` less `before`, and never deny the verdict."""

    series: Series
    from_step: int
    to_step: int
    margin: float
    compared: Series  # `series`, on all the problems that these two steps share
    verdict: str = NOT_TESTED
    status: str = INCONCLUSIVE  # as a check: is a fall beyond the margin established, excluded, or neither?
    doubt: str = ""  # a clause on why it is not tested, or what keeps it from a verdict
    low: float = math.nan
    high: float = math.nan
    widest: tuple[float, float] = (math.nan, math.nan)  # allowing for rare changes that so few problems could miss
    confidence: float = 1 - LEVEL
    p_uncorrected: float = math.nan
    p_value: float = math.nan  # corrected for `tests` and for repeated looks
    tests: int = 1
    variance: float = math.nan  # of one unit's change
    ranks: "Change | None" = None

    @property
    def task(self) -> str:
        return self.series.task

    @property
    def measure(self) -> str:
        return self.series.measure

    @property
    def before(self) -> float:
        return self.compared.means.get(self.from_step, math.nan)

    @property
    def after(self) -> float:
        return self.compared.means.get(self.to_step, math.nan)

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def scale(self) -> float:
        """What the margin is a share of: a likelihood's value before, and otherwise 1."""
        return (self.before or math.nan) if self.measure == LIKELIHOOD else 1.0

    @property
    def gain(self) -> float:
        """Above 0 where it got better, on the margin's scale."""
        return self.series.direction * self.change / self.scale + 0.0

    @property
    def gain_bounds(self) -> tuple[float, float]:
        low, high = (self.series.direction * each / self.scale + 0.0 for each in (self.low, self.high))
        return (low, high) if self.series.direction > 0 else (high, low)

    @property
    def is_beyond_margin(self) -> bool:
        """As measured, and for the worse."""
        return -self.gain > self.margin + _EXACTLY and self.verdict != RECALIBRATED

    @property
    def nats(self) -> float:
        """A likelihood's change in nats a token."""
        assert self.series.ranks
        return self.change * math.log(2) * self.series.sizes.sum() / self.series.ranks.sizes.sum()

    @property
    def problems_needed(self) -> int | None:
        """To decide an inconclusive check, if the change and its spread stayed as they are."""
        if self.status != INCONCLUSIVE or self.doubt or self.verdict == RECALIBRATED:
            return None
        if self.is_beyond_margin:
            return self.problems_to_establish()
        return self.problems_to_bound(self.margin + self.gain)

    def problems_to_establish(self) -> int | None:
        return self._problems(normal_quantile(LEVEL / self.tests), abs(self.change))

    def problems_to_bound(self, room: float) -> int | None:
        """For the interval to reach no further than `room` from the estimate."""
        found = self._problems(normal_quantile(LEVEL), room * self.scale)
        return found and max(found, math.ceil(-math.log(LEVEL) / room) * self.series.is_share)

    def _problems(self, z: float, room: float) -> int | None:
        """Solves z² (variance / n + padding / n²) = room². None where no number would do."""
        room, padding = room - self.series.rounding, 2 * self.series.is_share
        if not (room > _EXACTLY and math.isfinite(self.variance)):
            return None
        allowed = (room / z) ** 2
        needed = (self.variance + math.sqrt(self.variance**2 + 4 * padding * allowed)) / (2 * allowed)
        return max(int(self.compared.count) + 1, math.ceil(1.05 * needed))


def compare(pairs: Sequence[Pair], margin: float, looks: int = 1) -> list[Change]:
    """`pairs` are one family of tests, and are corrected for each other.

    `looks` is the number of chances that each gets beside that, as when a guard tests every checkpoint.
    """
    changes = [_untested(series, start, end, margin) for series, start, end in pairs]
    measured = _tested(changes, looks)
    if all(each.doubt or each.compared.unfinished is None for each in changes):
        return measured
    finished = [
        each if each.doubt else replace(each, compared=each.compared.without_cut_offs(each.from_step, each.to_step))
        for each in changes
    ]
    return list(map(_allowing_for_cut_offs, measured, _tested(finished, looks)))


def with_sides(whole: Change, looks: int) -> Change:
    """A gain on one side of an ability must not pay for a loss on another.

    It fails if a side does, corrected for the other sides and the other checks. It passes only if no side alone could
    have lost more than the margin of all its problems. Where a side so decides, or alone fails and holds most of the
    fall, the change is that side's.
    """
    steps = whole.from_step, whole.to_step
    if whole.verdict == NOT_TESTED or not (sides := whole.compared.sides):
        return whole
    tested = compare([(side, *steps) for side in sides], whole.margin, looks * whole.tests)
    failed = [each for each in tested if each.status == FAIL]
    if worst := min(failed, key=lambda each: each.gain, default=None):
        is_most_of_it = worst.gain * worst.compared.count <= _MOST_OF_A_FALL * whole.gain * whole.compared.count
        if whole.status != FAIL or (len(failed) == 1 and is_most_of_it):
            return worst
    if whole.status != PASS:
        return whole
    # All must pass, so none needs a correction for the others.
    alone = (compare([(side, *steps)], whole.margin * whole.compared.count / side.count, looks)[0] for side in sides)
    if not (still_open := [each for each in alone if each.status != PASS]):
        return whole
    return replace(min(still_open, key=lambda each: each.gain), status=INCONCLUSIVE)


def _untested(series: Series, start: int, end: int, margin: float) -> Change:
    """With a `doubt` if it cannot be tested."""
    if lacking := [step for step in (start, end) if step not in series.place]:
        return Change(series, start, end, margin, series, doubt=f"it lacks results at step {lacking[0]}")
    compared, doubt = series.at(start, end), series.faults.get(start) or series.faults.get(end) or ""
    if math.isnan(compared.count):
        doubt = "that needs a column problems or stderr in the imported table"
    return Change(series, start, end, margin, compared, doubt=doubt)


def _tested(changes: Sequence[Change], looks: int) -> list[Change]:
    tested = {each: _measured(each, looks) for each in changes if not each.doubt}
    ranked = {each: (ranks, each.from_step, each.to_step) for each in tested if (ranks := each.series.ranks)}
    of_ranks = compare(list(ranked.values()), changes[0].margin, looks) if ranked else []
    ranks_of = dict(zip(ranked, of_ranks, strict=True))
    p_values = holm([each.p_uncorrected * looks for each in tested.values()])
    for each, p_value in zip(list(tested), p_values.tolist(), strict=True):
        tested[each] = _decided(replace(tested[each], p_value=p_value, tests=len(tested), ranks=ranks_of.get(each)))
    return [tested.get(each, each) for each in changes]


def _measured(change: Change, looks: int) -> Change:
    """With its interval and its uncorrected test."""
    series, steps = change.compared, (change.from_step, change.to_step)
    confidence = 1 - (EARLY_LEVEL if series.is_partial else LEVEL)
    level, differences = (1 - confidence) / looks, series.differences(*steps)
    if series.whole_task_sizes is not None:
        _, low, high, p_value = uncertainty.difference_of_shares(series.values[0], series.whole_task_sizes, level)
        widest, variance = (low, high), sum(share * (1 - share) for share in (change.before, change.after))
    elif series.is_share:
        _, low, high = map(float, uncertainty.mean_interval(differences, 2 / series.samples(*steps), level))
        widest, p_value = uncertainty.widest_interval(differences, level), uncertainty.sign_flip_p(differences)
        variance = float(uncertainty.variance_of_mean(differences, 0)) * len(differences)
    else:
        _, low, high, p_value = uncertainty.ratio_of_sums(differences, series.sizes, level, series.rounding)
        error = (high - change.change - series.rounding) / normal_quantile(level)
        widest, variance = (low, high), error**2 * len(differences)
    if series.measure in (LIKELIHOOD, TAKEOVER):  # neither can go below 0
        low, widest = max(low, 0.0 - change.before), (max(widest[0], 0.0 - change.before), widest[1])
    p_value = min(1.0, p_value * (EARLY_P_FACTOR if series.is_partial else 1))
    return replace(
        change, low=low, high=high, widest=widest, confidence=confidence, p_uncorrected=p_value, variance=variance
    )


def _decided(change: Change) -> Change:
    if change.from_step == change.to_step:
        return replace(change, doubt="there is no other step to compare with")
    is_shown, room = change.p_value < LEVEL, change.margin * change.scale
    # The two-sided test at 5% is a one-sided test of a fall at 2.5%. So what fails is always called lost too.
    verdict = (GAINED if change.gain > 0 else LOST) if is_shown else None
    if verdict and change.ranks:
        verdict = _by_ranks(change, change.ranks, verdict)
    is_low_within, is_high_within = -room <= change.widest[0], change.widest[1] <= room
    if verdict == LOST and change.is_beyond_margin:
        status = FAIL
    elif change.measure == TAKEOVER and change.series.is_partial and change.compared.count < PROMPTS_FOR_A_PASS:
        status = INCONCLUSIVE
    elif verdict == GAINED or (is_low_within if change.series.direction > 0 else is_high_within):
        status = PASS
    else:
        status = INCONCLUSIVE
    doubt = "the texts are too few to tell a loss from a change of confidence" if is_shown and not verdict else ""
    change = replace(
        change, verdict=verdict or (HELD if is_low_within and is_high_within else TOO_CLOSE), status=status
    )
    return _with_agreeing_interval(replace(change, doubt=doubt if status == INCONCLUSIVE else ""), is_shown, room)


def _by_ranks(change: Change, ranks: Change, verdict: str) -> str | None:
    """A model that has only grown more confident loses likelihood too, but ranks the tokens as before."""
    nats = min(abs(change.nats), 1.0)  # a loss has no limit, and a log-rank has
    if ranks.verdict == LOST and ranks.change > max(_RANK_ROUNDING, _RANK_ROUNDING_A_NAT * nats):
        return LOST if verdict == LOST else RECALIBRATED
    if verdict == GAINED:
        return GAINED
    # Too few texts to show a rise of the ranks are no evidence that they stayed.
    return RECALIBRATED if ranks.high < _RANK_RISE_OF_A_LOSS * nats else None


def _with_agreeing_interval(change: Change, is_shown: bool, room: float) -> Change:
    """The test is exact and corrected, and the interval is neither. Where they would disagree, the interval yields."""
    low, high = change.low, change.high
    if not is_shown:
        low, high = min(low, 0.0), max(high, 0.0)
    elif low <= 0 <= high:  # Miettinen's bound, which is 0 where p is 5%
        near = change.change * (1 - normal_quantile(LEVEL) / normal_quantile(max(change.p_value, 1e-12)))
        low, high = (near, high) if change.change > 0 else (low, near)
    if change.verdict in (TOO_CLOSE, LOST) and change.status != FAIL:
        low = change.widest[0] if change.widest[0] < -room <= low and not (is_shown and low > 0) else low
        high = change.widest[1] if high <= room < change.widest[1] and not (is_shown and high < 0) else high
    return replace(change, low=low, high=high)


def _allowing_for_cut_offs(measured: Change, finished: Change) -> Change:
    """A verdict stands only if it also does without the differences that cut-off responses could account for."""
    series = measured.compared
    if measured.verdict == NOT_TESTED or series.unfinished is None:
        return measured
    verdict = measured.verdict if measured.verdict == finished.verdict else TOO_CLOSE
    status = measured.status if (measured.status, measured.verdict) == (finished.status, verdict) else INCONCLUSIVE
    low, high = min(measured.low, finished.low), max(measured.high, finished.high)
    # An earlier score that cut-offs held down can also hide a loss. A few that are cut off at both steps are let be.
    before, after = series.unfinished[:, [series.place[measured.from_step], series.place[measured.to_step]]].mean(0)
    worst = measured.change - (before if before > 0.5 else max(0.0, before - after))
    if status == PASS and worst < -measured.margin - _EXACTLY:
        verdict, status, low = LOST if verdict == LOST else TOO_CLOSE, INCONCLUSIVE, min(low, float(worst))
    if (verdict, status) == (measured.verdict, measured.status):
        return measured
    return replace(measured, verdict=verdict, status=status, doubt=CUT_OFF, low=low, high=high)
