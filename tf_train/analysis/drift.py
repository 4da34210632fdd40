"""The KL divergence of each checkpoint from its base model, and whether one form of answer has taken over."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tf_train.analysis.likelihood import ScoredTexts, whole_steps
from tf_train.analysis.takeover import SIGNS, Sign, main_signs, newly_signed, risen_signs, signs_of, suspected_signs
from tf_train.analysis.uncertainty import ratio_of_sums

COLUMNS = ["task", "step", "kl", "kl_low", "kl_high", "first_token_kl", "takeover"]
# As a multiple of that of a mean over tokens. First tokens follow the same template, so they round alike.
_FIRST_TOKEN_ROUNDING = 5


@dataclass(frozen=True, eq=False)
class Responses:
    """What one checkpoint wrote, beside what the base wrote to the same prompts."""

    task: str
    step: int
    own: pd.DataFrame
    base: pd.DataFrame
    base_signs: pd.DataFrame

    @property
    def is_blend(self) -> bool:
        return "kind" in self.own and self.own["kind"].iloc[0] == "blend"

    @cached_property
    def signs(self) -> pd.DataFrame:
        return signs_of(self.own, self.base)

    @cached_property
    def risen(self) -> list[Sign]:
        return risen_signs(self.signs, self.base_signs, 0.05)

    @cached_property
    def _new_signs(self) -> list[Sign]:
        return risen_signs(self.signs, self.base_signs)

    @cached_property
    def affected(self) -> np.ndarray:
        """For each prompt, whether it shows the takeover."""
        return newly_signed(self.signs, self.base_signs, self._new_signs)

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
            "signs": " ".join(sign.name for sign in self._new_signs),
            "response_tokens": self.own["response_tokens"].mean(),
            **{sign.name: self.signs[sign.name].mean() for sign in SIGNS},
        }

    @cached_property
    def _main_signs(self) -> list[Sign]:
        return main_signs(self.signs, self.base_signs, self._new_signs)

    @property
    def suspicion(self) -> str:
        """A sentence, where there are signs of a takeover that the prompts are too few to establish."""
        if self.risen or not (signs := suspected_signs(self.signs, self.base_signs)):
            return ""
        now, then = (int(each[signs[0].name].sum()) for each in (self.signs, self.base_signs))
        return (
            f"{now:,} of its {len(self.own):,} responses to the prompts of {self.task} {signs[0].does}, "
            f"against {then:,} of the base's. That is too few to establish a takeover, so score more prompts before "
            "you rely on it."
        )


def responses_by_step(stored: pd.DataFrame) -> Iterator[Responses]:
    for task, own in stored.groupby("task"):
        by_step = {step: rows.reset_index(drop=True) for step, rows in whole_steps(own).groupby("step")}
        if (base := by_step.get(0)) is not None:
            base_signs = signs_of(base, base)
            yield from (Responses(str(task), int(step), rows, base, base_signs) for step, rows in by_step.items())


def drift_table(base_samples: list[ScoredTexts], responses: list[Responses]) -> pd.DataFrame:
    """`takeover` is false where no responses were looked at: on a task's own prompts, its form is what was wanted."""
    kl = pd.DataFrame([_kl(task, place) for task in base_samples if task.has_base for place in range(len(task.steps))])
    if kl.empty:
        return pd.DataFrame(columns=COLUMNS)
    seen = pd.DataFrame(map(_behaviour, responses)) if responses else pd.DataFrame(columns=["task", "step", "takeover"])
    table = kl.merge(seen.astype({"step": int}), how="left", on=["task", "step"])
    # A step whose responses are still being written would pass for one that was checked.
    table = table[table["takeover"].notna() | ~table["task"].isin(seen["task"])].reset_index(drop=True)
    table["takeover"] = table["takeover"].eq(True)
    return table[[*COLUMNS, *table.columns.drop(COLUMNS)]]


def _kl(task: ScoredTexts, place: int) -> dict[str, object]:
    kl = ratio_of_sums(task.nats[:, place] - task.nats[:, 0], task.tokens[:, 0], bias=task.rounding)
    first = ratio_of_sums(
        task.first_nats[:, place] - task.first_nats[:, 0],
        np.ones(len(task.ids)),
        bias=_FIRST_TOKEN_ROUNDING * task.rounding,
    )
    bounds = (kl.low, kl.high, first.low, first.high) if place else (0.0,) * 4
    return {
        "task": task.task,
        "step": task.steps[place],
        "kl": kl.value,
        "first_token_kl": first.value,
        **dict(zip(("kl_low", "kl_high", "first_token_kl_low", "first_token_kl_high"), bounds, strict=True)),
        "phase": task.phases[place],
        "kind": task.kinds[place],
        "prompts": len(task.ids),
    }


def _behaviour(responses: Responses) -> dict[str, object]:
    return {
        "task": responses.task,
        "step": responses.step,
        "takeover": bool(responses.risen),
        "signs": " ".join(sign.name for sign in responses.risen),
        "affected": responses.affected.mean(),
        "response_tokens": responses.own["response_tokens"].mean(),
        **{sign.name: responses.signs[sign.name].mean() for sign in SIGNS},
    }
