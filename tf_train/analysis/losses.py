"""Every loss that a run shows, with its first step and its cause, and what training did to each task in all."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tf_train.analysis.causes import (
    Cause,
    cause_of_less_diversity,
    cause_of_takeover,
    cause_of_worse_likelihood,
    causes_of_falls,
)
from tf_train.analysis.change import FAIL, LOST, Change
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY, DIVERSITY, LIKELIHOOD, TAKEOVER, Series
from tf_train.analysis.stored_run import StoredRun
from tf_train.analysis.turns import TurningPoints, declines
from tf_train.results.store import OutcomeStore


@dataclass(frozen=True)
class Loss:
    fall: Change  # its end is where the cause was looked for
    first_step: int
    cause: Cause

    @classmethod
    def of(cls, run: RunSeries, fall: Change, cause: Cause) -> "Loss":
        earlier = (step for step in run.line(fall.series) if fall.from_step < step < fall.to_step)
        lost = (step for step in earlier if run.change(fall.series, fall.from_step, step).verdict == LOST)
        return cls(fall, next(lost, fall.to_step), cause)

    @property
    def measure(self) -> str:
        return self.fall.series.metric.lower() if self.fall.measure == DIVERSITY else self.fall.measure


def find_losses(stored: StoredRun, turns: Sequence[TurningPoints]) -> list[Loss]:
    run = stored.series

    def falls_in(measure: str) -> list[Change]:
        return [fall for each in run.main(measure) if each.is_paired for fall in falls(run, each, turns)]

    written, texts = {(e.task, e.step): e for e in stored.responses}, {each.task: each for each in stored.texts}
    in_accuracy = falls_in(ACCURACY)
    found = [
        *((each, cause_of_takeover(written[each.task, each.to_step])) for each in falls_in(TAKEOVER)),
        *zip(in_accuracy, causes_of_falls(in_accuracy, OutcomeStore(stored.run)), strict=True),
        *((each, cause_of_less_diversity(each, run.series[each.task, ACCURACY])) for each in falls_in(DIVERSITY)),
        *((each, cause_of_worse_likelihood(texts[each.task], each.to_step)) for each in falls_in(LIKELIHOOD)),
    ]
    return [Loss.of(run, fall, cause) for fall, cause in found]


def loss_table(losses: Sequence[Loss]) -> pd.DataFrame:
    return pd.DataFrame(
        {"task": loss.fall.task, "measure": loss.measure, "from_step": loss.fall.from_step}
        | {"first_step": loss.first_step, "at_step": loss.fall.to_step}
        | {"cause": loss.cause.name, "evidence": loss.cause.evidence}
        | {"examples": " ".join(each.problem_id for each in loss.cause.examples)}
        for loss in losses
    )


def falls(run: RunSeries, series: Series, turns: Sequence[TurningPoints]) -> list[Change]:
    """The established falls that tell a series' story, each once."""
    whole = [change] if (change := run.whole_run(series)).verdict == LOST else []
    if series.measure == DIVERSITY:  # where one try is worse too, that is the loss
        return [] if run.whole_run(run.series[series.task, ACCURACY]).verdict == LOST else whole
    if series.measure == ACCURACY:
        phases = (run.change(series, span.start, span.end) for span in run.spans(series) if not span.blend)
        return [each for each in phases if each.verdict == LOST] or whole or declines(series, turns)
    # The worst step against the base. Unless its check fails, it must allow for the search over the steps.
    later = series.steps[:0:-1]
    lost = (each for each in (run.change(series, 0, step) for step in later) if each.verdict == LOST)
    whole += [
        each for each in lost if each.status == FAIL or run.change(series, 0, each.to_step, len(later)).verdict == LOST
    ]
    return sorted(whole, key=lambda each: (each.to_step in run.blend_steps, each.gain))[:1]
