"""`Series`: one measure of one task at every step. Every verdict is about one of these."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.pass_at_k import pass_curve
from tf_train.config.schema import ABILITY_TASKS
from tf_train.tasks.abilities.writing import side_of

ACCURACY, LIKELIHOOD, TAKEOVER = "accuracy", "likelihood", "takeover"
DIVERSITY, LEAD, LOG_RANK, KL, FIRST_TOKEN_KL = "diversity", "lead", "log_rank", "kl", "first_token_kl"
SHARES = {ACCURACY, DIVERSITY, TAKEOVER}  # from 0 to 1, with changes in points
HIGHER_IS_BETTER = {ACCURACY, DIVERSITY, LEAD}
ALWAYS_CHECKED = {TAKEOVER}  # beside the accuracy or the likelihood that decides each task
_FEWEST_SAMPLES = 4  # for Pass@k to say anything that Pass@1 does not


@dataclass(frozen=True, eq=False)
class Series:
    """At a step, the measure is the sum of the units' `values` over the sum of their `sizes`.

    A unit is a problem, a text or a prompt. A score of a whole task has no units to pair, and is one row.
    """

    task: str
    measure: str
    metric: str  # what a reader calls it, such as acc_norm
    steps: list[int]
    values: np.ndarray  # units by steps
    sizes: np.ndarray
    units: Sequence[str] | np.ndarray = ()  # equal only for the same problem, in any run
    protocol: str = ""  # how they were asked and graded
    group: str | None = None  # that stands for this task
    whole_task_sizes: np.ndarray | None = None  # by step, for scores of whole tasks. NaN where it is not known
    # Where some step lacks many problems, and so the others do here: the series of all that two steps share.
    between: Callable[[int, int], "Series"] | None = None
    grid: Grid | None = None  # the outcomes behind an accuracy
    unfinished: np.ndarray | None = None  # by unit and step, the share that more tokens might have made right
    ranks: "Series | None" = None  # beside a likelihood
    rounding: float = 0.0  # how far 16-bit arithmetic alone may move the measure
    is_partial: bool = False  # a random part of the task, whose size depended on the results
    overlapping: int = 0  # problems that are left out, because they overlap the training data
    faults: Mapping[int, str] = field(default_factory=dict)  # by step, a clause on why it cannot be tested
    side: str = ""  # where it is only one side of an ability

    @classmethod
    def of_accuracy(cls, grid: Grid, metric: str = ACCURACY) -> "Series":
        unfinished = grid.share(grid.rows["unfinished"]) if grid.rows["unfinished"].any() else None
        contents = grid.rows["problem_content"].iloc[np.cumsum(grid.drawn.sum(1)) - 1].astype(object).fillna("")
        return cls(
            *(grid.task, ACCURACY, metric, grid.steps.tolist(), grid.scores, np.ones(len(grid.problems))),
            units=grid.problems + " " + contents.to_numpy(),
            protocol=f"{grid.protocol} {grid.graders}",
            group=grid.group,
            grid=grid,
            unfinished=unfinished,
            is_partial=grid.is_partial,
        )

    def beside_accuracy(self) -> Iterator["Series"]:
        """The right choice's lead, and Pass@k, where the outcomes of this accuracy give them."""
        if not (grid := self.grid) or not grid.has_base:
            return
        plain = replace(self, grid=None, unfinished=None, between=None)
        leads = grid.share(grid.rows["margin"])
        if (known := np.isfinite(leads).all(1)).sum() > 1:  # a problem with several right choices has none
            yield replace(plain, measure=LEAD, metric="lead", values=leads[known], sizes=self.sizes[known], units=())
        if (k := int(grid.drawn[:, grid.line].min())) >= _FEWEST_SAMPLES and not self.group:
            solved = [pass_curve(grid.right[:, [place]], grid.drawn[:, [place]], k)[:, -1] for place in grid.line]
            steps = grid.steps[grid.line].tolist()
            yield replace(plain, measure=DIVERSITY, metric=f"Pass@{k}", steps=steps, values=np.column_stack(solved))

    @property
    def is_ability(self) -> bool:
        return self.task in ABILITY_TASKS

    @cached_property
    def sides(self) -> list["Series"]:
        """Of an ability that has several, such as declining and helping."""
        units = pd.Index(self.units if self.is_ability and self.measure == ACCURACY and not self.side else [])
        names = units.map(side_of)
        own = [replace(self.only(units[names == name]), side=name, grid=None) for name in names.unique()]
        return own if len(own) > 1 else []

    @property
    def direction(self) -> int:
        """1 where higher is better, and -1 where lower is."""
        return 1 if self.measure in HIGHER_IS_BETTER else -1

    @property
    def is_share(self) -> bool:
        return self.measure in SHARES

    @property
    def is_paired(self) -> bool:
        return self.whole_task_sizes is None

    @property
    def count(self) -> float:
        return len(self.values) if self.whole_task_sizes is None else float(self.whole_task_sizes.min())

    @cached_property
    def means(self) -> dict[int, float]:
        return dict(zip(self.steps, (self.values.sum(0) / self.sizes.sum()).tolist(), strict=True))

    @cached_property
    def place(self) -> dict[int, int]:
        return {step: place for place, step in enumerate(self.steps)}

    def differences(self, start: int, end: int) -> np.ndarray:
        return self.values[:, self.place[end]] - self.values[:, self.place[start]]

    def samples(self, start: int, end: int) -> int:
        """The fewest that a unit has at either step."""
        return int(self.grid.drawn[:, [self.place[start], self.place[end]]].min()) if self.grid else 1

    def at(self, start: int, end: int) -> "Series":
        """What there is to compare two of its steps on."""
        if self.whole_task_sizes is not None:
            places = [self.place[start], self.place[end]]
            sizes = self.whole_task_sizes[places]
            return replace(self, steps=[start, end], values=self.values[:, places], whole_task_sizes=sizes)
        return self.between(start, end) if self.between and start != end else self

    def without_cut_offs(self, start: int, end: int) -> "Series":
        """Each problem's difference between the two steps, less the part that cut-off responses could account for."""
        if self.unfinished is None:
            return self
        first, last, change = self.place[start], self.place[end], self.differences(start, end)
        values = self.values.copy()
        values[:, last] -= np.clip(change, -self.unfinished[:, last], self.unfinished[:, first])
        return replace(self, values=values, unfinished=None)

    def gains(self) -> tuple[np.ndarray, np.ndarray]:
        """How much better than at the first step each unit is, by step, and the sizes to divide the sums by.

        A likelihood's gain is a share of the first step's, as its margin is.
        """
        sizes = self.values[:, 0] if self.measure == LIKELIHOOD else self.sizes
        return self.direction * (self.values - self.values[:, :1]) + 0.0, sizes

    def only(self, units: pd.Index) -> "Series":
        """These units, in this order."""
        rows = pd.Index(self.units).get_indexer(units)
        return replace(
            self,
            values=self.values[rows],
            sizes=self.sizes[rows],
            units=units.to_numpy(),
            between=None,
            unfinished=None if self.unfinished is None else self.unfinished[rows],
            ranks=self.ranks and self.ranks.only(units),
        )
