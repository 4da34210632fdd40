"""The KL divergence of each checkpoint from its base model, and whether one form of answer has taken over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tf_train.analysis.change import LOST, Change
from tf_train.analysis.likelihood import change_columns, whole_steps
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import FIRST_TOKEN_KL, KL, TAKEOVER, Series
from tf_train.analysis.takeover import SIGNS, Sign, main_signs, newly_signed, risen_signs, signs_of
from tf_train.analysis.uncertainty import with_bounds

_COLUMNS = ["task", "step", "kl", "kl_low", "kl_high", "first_token_kl", "takeover"]


@dataclass(frozen=True, eq=False)
class Responses:
    """What one checkpoint wrote, beside what the base wrote to the same prompts."""

    task: str
    step: int
    own: pd.DataFrame
    base: pd.DataFrame
    base_signs: pd.DataFrame

    @cached_property
    def signs(self) -> pd.DataFrame:
        return signs_of(self.own, self.base)

    @cached_property
    def risen(self) -> list[Sign]:
        return risen_signs(self.signs, self.base_signs)

    @cached_property
    def affected(self) -> np.ndarray:
        """For each prompt, whether it shows the takeover."""
        return newly_signed(self.signs, self.base_signs, self.risen)

    @property
    def description(self) -> str:
        """Completes "N of M responses ...", for those that are affected."""
        return ", or ".join(sign.does for sign in self._main_signs)

    @property
    def is_of_format(self) -> bool:
        """False where they run on or repeat themselves."""
        return all(sign.is_of_format for sign in self._main_signs[:1])

    @property
    def columns(self) -> dict[str, object]:
        """Its part of a row of the table `drift`."""
        return {
            "signs": " ".join(sign.name for sign in self.risen),
            "response_tokens": self.own["response_tokens"].mean(),
            **{sign.name: self.signs[sign.name].mean() for sign in SIGNS},
        }

    @cached_property
    def _main_signs(self) -> list[Sign]:
        return main_signs(self.signs, self.base_signs, self.risen)


def responses_by_step(stored: pd.DataFrame) -> Iterator[Responses]:
    for task, own in stored.groupby("task"):
        by_step = {step: rows.reset_index(drop=True) for step, rows in whole_steps(own).groupby("step")}
        if (base := by_step.get(0)) is not None:
            base_signs = signs_of(base, base)
            yield from (Responses(str(task), int(step), rows, base, base_signs) for step, rows in by_step.items())


def takeover_series(responses: Sequence[Responses]) -> Series:
    """From one task's responses at each step."""
    values = np.column_stack([each.affected for each in responses]).astype(float)
    steps, prompts = [each.step for each in responses], responses[0].own["problem_id"].to_numpy()
    return Series(responses[0].task, TAKEOVER, "takeover rate", steps, values, np.ones(len(values)), prompts)


def drift_table(run: RunSeries, responses: Sequence[Responses]) -> pd.DataFrame:
    """`takeover` is false where no responses were looked at: on a task's own prompts, its form is what was wanted.

    The KL is missing where `check` has stopped before it.
    """
    written, rows = {(each.task, each.step): each for each in responses}, []
    for task in dict.fromkeys(each.task for each in run.of(KL, TAKEOVER)):
        kl, taken = run.series.get((task, KL)), run.series.get((task, TAKEOVER))
        # A step whose responses are still being written would pass for one that was checked.
        main = taken or run.series[task, KL]
        for step in main.steps:
            row: dict[str, object] = {"task": task, "step": step}
            for name in (KL, FIRST_TOKEN_KL) if kl and step in kl.place else ():
                row |= _with_bounds(name, run.change(run.series[task, name], 0, step))
            row |= dict(zip(("phase", "kind"), run.timeline[step], strict=True)) | {"prompts": (kl or main).count}
            row["takeover"] = bool(taken and run.change(taken, 0, step).verdict == LOST)
            if taken:
                row |= _with_bounds("affected", run.change(taken, 0, step)) | written[task, step].columns
            rows.append(row)
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=_COLUMNS)
    return table.reindex(columns=[*_COLUMNS, *table.columns.drop(_COLUMNS, errors="ignore")])


def _with_bounds(name: str, change: Change) -> dict[str, float]:
    return with_bounds(name, map(change_columns(change).get, ("change", "low", "high")))
