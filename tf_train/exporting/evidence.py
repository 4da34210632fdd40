"""What a run's results say about one checkpoint, against its base model, as sentences of Markdown."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tf_train.analysis.uncertainty import LEVEL, allowing_for_looks, interval_level, mean_interval, sign_flip_p
from tf_train.exporting.markdown import name, text
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.wording import percent, with_interval
from tf_train.terminal import number_of

GAINED, LOST, OTHER = "Gained", "Lost", "Other results"
Result = tuple[str, str, str]  # its heading, its task and its sentence

_LIKELIHOOD_VERDICTS = {
    "better": (GAINED, "Better"),
    "worse": (LOST, "Worse"),
    "recalibrated": (OTHER, "Recalibrated: its confidence changed, and not what it ranks first"),
    "stable": (OTHER, "Stable"),
    "inconclusive": (OTHER, "Inconclusive"),
}
_A_PART = " drawn at random from the task"


@dataclass(frozen=True)
class Evidence:
    step: int
    analysis: RunAnalysis | None  # None where the run is not scored
    advice: Mapping[str, Any]  # a row of the table `ship` that judged this run, if there is one
    is_advised: bool
    is_alone: bool = False  # the advice is for this run by itself, and that over the whole study is another

    @property
    def is_scored(self) -> bool:
        return bool(self.analysis and self.step in self.analysis.steps)

    @property
    def ruled_out_for(self) -> str | None:
        """Completes "it ..."."""
        if self.is_advised or str(self.step) not in str(self.advice.get("ruled_out", "")).split():
            return None
        return self.advice["ruled_out_for"]

    def results(self) -> list[Result]:
        if not self.analysis:
            return []
        kinds = _guard_stop, _accuracy, _diversity, _likelihood, _drift
        return [result for kind in kinds for result in kind(self.analysis, self.step)]

    def not_checked(self) -> list[str]:
        results = self.results()
        if not self.analysis or not results:
            return ["Everything: this checkpoint was not scored on any task."]
        unscored = sorted(set(self.analysis.all_tasks) - {task for _, task, _ in results})
        gaps = [f"{name(task)}: the run has this task, but no result at this step." for task in unscored]
        if known := self.advice.get("not_checked"):
            return gaps + [text(f"{gap[0].upper()}{gap[1:]}.") for gap in known.split("; ")]
        drift = self.analysis.drift
        if "signs" not in drift or drift["signs"].isna().all():
            gaps.append("Whether it still answers ordinary prompts.")
        return [*gaps, "Safety, and whatever no task here measures."]


def _guard_stop(analysis: RunAnalysis, step: int) -> Iterator[Result]:
    if (stop := analysis.state.guard) and stop.step <= step <= stop.last_step:
        yield LOST, stop.task, f"the guard established a loss here at step {stop.step}, and stopped training."


def _accuracy(analysis: RunAnalysis, step: int) -> Iterator[Result]:
    margin = analysis.settings.margin
    for grid in (grid for grid in analysis.grids if grid.task in analysis.main_tasks and step in grid.steps):
        own, problems = grid.scores[:, list(grid.steps).index(step)], number_of(len(grid.problems), "problem")
        if grid.is_partial:
            problems += _A_PART
        if not step or not grid.has_base:
            yield OTHER, grid.task, f"accuracy {percent(own.mean())} on {problems}."
            continue
        changes, level = own - grid.scores[:, 0], interval_level(grid.is_partial)
        change, low, high = map(float, mean_interval(changes, 2, level))
        is_too_early = grid.is_partial and allowing_for_looks(sign_flip_p(changes), True) >= LEVEL
        sentence = (
            f"accuracy went from {percent(grid.scores[:, 0].mean())} to {percent(own.mean())} on {problems}, "
            f"{with_interval(change, low, high, 1 - level)}."
        )
        if (low > 0 or high < 0) and not is_too_early:
            yield GAINED if low > 0 else LOST, grid.task, sentence
        else:
            doubt = f", but a loss of more than {100 * margin:g} points is not ruled out" if low < -margin else ""
            yield OTHER, grid.task, f"{sentence} No clear change{doubt}."


def _diversity(analysis: RunAnalysis, step: int) -> Iterator[Result]:
    for loss in analysis.losses:
        if loss.measure.startswith("pass@") and loss.first_step <= step:
            yield LOST, loss.task, f"its samples are less diverse from step {loss.first_step} on ({loss.measure} fell)."


def _likelihood(analysis: RunAnalysis, step: int) -> Iterator[Result]:
    table = analysis.likelihood
    for row in table[(table["step"] == step) & table["task"].isin(analysis.all_tasks)].itertuples():
        texts = number_of(row.texts, "text")
        if row.confidence > 1 - LEVEL:  # widened for eval.until_decided
            texts += _A_PART
        if not step or row.verdict not in _LIKELIHOOD_VERDICTS:
            yield OTHER, row.task, f"{row.bits_per_byte:.3f} bits per byte on {texts}."
            continue
        heading, verdict = _LIKELIHOOD_VERDICTS[row.verdict]
        change = f"from {row.bits_per_byte - row.change:.3f} to {row.bits_per_byte:.3f}"
        bounds = f"{row.confidence:.0%} interval of the change {row.low:+.3f} to {row.high:+.3f}"
        yield heading, row.task, f"bits per byte went {change} on {texts} ({bounds}). {verdict}."


def _drift(analysis: RunAnalysis, step: int) -> Iterator[Result]:
    for row in analysis.drift[analysis.drift["step"] == step].itertuples():
        sentence = (
            f"KL divergence from the base model of {row.kl:.3f} nats per token on {number_of(row.prompts, 'prompt')} "
            f"(95% interval {row.kl_low:.3f} to {row.kl_high:.3f})."
        )
        if row.takeover:
            takeover = f"one form of answer has taken over {row.affected:.0%} of the responses."
            yield LOST, row.task, f"{takeover} {sentence}"
        else:
            were_read = step and isinstance(getattr(row, "signs", None), str)
            signs = (each.suspicion for each in analysis.responses if (each.task, each.step) == (row.task, step))
            found = next(signs, "") or "No form of answer was found to take over."
            yield OTHER, row.task, f"{sentence} {found}" if were_read else sentence
