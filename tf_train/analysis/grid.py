"""One task's outcomes as a grid of problems by steps, and which of its checkpoints count."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from tf_train.analysis.columns import analysis_columns
from tf_train.errors import UserError

_FEWEST_PROBLEMS = 0.2  # a step with less than this share of them would take the rest from every other step


@dataclass(frozen=True, eq=False)
class Grid:
    task: str
    problems: np.ndarray  # their ids
    steps: np.ndarray
    drawn: np.ndarray  # samples, by problem and step
    right: np.ndarray
    rows: pd.DataFrame  # the outcomes, ordered by `cell`, which is problem * len(steps) + step
    timeline: dict[int, tuple[str, str]]  # the phase and kind of each step that any task of the run has
    left_out: int = 0  # problems that some step lacks. A missing outcome is never counted as wrong
    steps_left_out: list[int] = field(default_factory=list)  # they have too few of the problems
    awaiting_judge: int = 0  # while there are any, the rules alone count, so that all steps are graded alike
    group: str | None = None  # that it is a member of
    pooled: bool = False  # it is a group
    is_partial: bool = False  # a random part of the task, whose size depended on the results

    @cached_property
    def solved(self) -> np.ndarray:
        return self.right / self.drawn

    @cached_property
    def has_partial_credit(self) -> bool:
        return bool(self.rows["score"].between(0, 1, inclusive="neither").any())

    @cached_property
    def scores(self) -> np.ndarray:
        """As `solved`, but with partial credit."""
        return self.share(self.rows["score"].fillna(self.rows["correct"])) if self.has_partial_credit else self.solved

    @cached_property
    def phases(self) -> list[str]:
        return [self.timeline[step][0] for step in self.steps]

    @cached_property
    def kinds(self) -> list[str]:
        return [self.timeline[step][1] for step in self.steps]

    @cached_property
    def has_answers(self) -> np.ndarray:
        """For each step, whether its answers were recorded."""
        return self.share(self.rows["answer"].notna() | self.rows["failure"].notna()).sum(0) > 0

    @cached_property
    def line(self) -> list[int]:
        """The places of the base model and the trained checkpoints. A blend is beside the line."""
        return [place for place, kind in enumerate(self.kinds) if kind != "blend"]

    @property
    def trained(self) -> list[int]:
        """The places of the trained checkpoints."""
        return [place for place in self.line if self.steps[place] > 0]

    @property
    def has_base(self) -> bool:
        return bool(self.steps[0] == 0)

    @property
    def protocol(self) -> str:
        return "+".join(sorted(map(str, self.rows["protocol"].dropna().unique())))

    @property
    def graders(self) -> list[str]:
        """With any judge. Without the fingerprint of a problem's row, which may follow a name."""
        names = [self.rows["grader"], *([] if self.awaiting_judge else [self.rows["judge"]])]
        return sorted({name.rsplit(":", 1)[0] for column in names for name in column.dropna().unique()})

    def without(self, problems: Collection[str]) -> "Grid":
        if (kept := ~pd.Index(self.problems).isin(problems)).all():
            return self
        problem, step = np.divmod(self.rows["cell"].to_numpy(), len(self.steps))
        rows = self.rows.assign(cell=(np.cumsum(kept) - 1)[problem] * len(self.steps) + step)[kept[problem]]
        arrays = {name: getattr(self, name)[kept] for name in ("problems", "drawn", "right")}
        return replace(self, rows=rows.reset_index(drop=True), **arrays)

    def share(self, values: np.ndarray | pd.Series) -> np.ndarray:
        """The mean of one value an outcome, by problem and step."""
        sums = np.bincount(self.rows["cell"], np.asarray(values, float), self.drawn.size)
        return sums.reshape(self.drawn.shape) / self.drawn


def grids(
    outcomes: pd.DataFrame,
    in_progress: Collection[int] = (),
    groups: Mapping[str, Sequence[str]] | None = None,
    judged: bool = False,
) -> Iterator[Grid]:
    """A step `in_progress` is left out while it has under half of the outcomes of another, or it would hide theirs."""
    table = analysis_columns(outcomes)
    places, timeline = table.groupby("task", observed=True).indices, _timeline(table)
    groups = {name: own for name, own in (groups or {}).items() if name not in places and set(own) <= places.keys()}
    group_of = {task: name for name, members in groups.items() for task in members}
    for task in sorted(places):
        rows = table if len(places) == 1 else table.iloc[places[task]]
        if rows["protocol"].nunique() > 1:
            raise UserError(f"the outcomes of {task} come from several protocols. Run `tf-train eval` on it again.")
        yield replace(_grid(str(task), rows, timeline, in_progress, judged), group=group_of.get(str(task)))
    for name, members in groups.items():
        rows = table.iloc[np.concatenate([places[task] for task in members])]
        ids = (rows["task"].astype(str) + "/" + rows["problem_id"].astype(str)).astype("category")
        yield replace(_grid(name, rows.assign(problem_id=ids), timeline, in_progress, judged), pooled=True)


def joined(tables: Iterable[pd.DataFrame], columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The tables of several grids as one. With no rows, it has only `columns`."""
    return pd.concat([table for table in tables if len(table)] or [pd.DataFrame(columns=columns)], ignore_index=True)


def _timeline(table: pd.DataFrame) -> dict[int, tuple[str, str]]:
    labels = table.groupby("step")[["phase", "kind"]].first().astype(object)
    return {
        step: (
            phase if pd.notna(phase) else "train" if step else "base",
            kind if pd.notna(kind) else "trained" if step else "base",
        )
        for step, phase, kind in labels.itertuples()
    }


def _grid(
    task: str, rows: pd.DataFrame, timeline: dict[int, tuple[str, str]], in_progress: Collection[int], judged: bool
) -> Grid:
    awaiting = int(rows["unjudged"].sum()) if judged else 0
    if awaiting:
        rows = rows.assign(correct=rows["rule_correct"].fillna(rows["correct"]))
    step, steps = pd.factorize(rows["step"].to_numpy(), sort=True)
    problem, problems = _numbered(rows["problem_id"])
    drawn = np.bincount(problem * len(steps) + step, minlength=len(problems) * len(steps)).reshape(-1, len(steps))
    totals = drawn.sum(0)
    kept = ~(np.isin(steps, list(in_progress)) & (2 * totals < totals.max()))
    unfinished, covered = ~kept, (drawn > 0).sum(0)
    kept &= _FEWEST_PROBLEMS * covered.max() <= covered
    while not (shared := np.asarray((drawn[:, kept] > 0).all(1))).any():
        kept[np.flatnonzero(kept)[(drawn[:, kept] > 0).sum(0).argmin()]] = False
    cell = (np.cumsum(shared) - 1)[problem] * kept.sum() + (np.cumsum(kept) - 1)[step]
    used = np.flatnonzero(shared[problem] & kept[step])
    sample = rows["sample"].to_numpy()[used]
    used = used[np.argsort(cell[used] * (int(sample.max()) + 1) + sample, kind="stable")]
    rows = rows.drop(columns=["task", "problem_id", "step", "sample", "unjudged"]).iloc[used].assign(cell=cell[used])
    drawn, steps, disjoint = drawn[shared][:, kept], steps[kept], steps[~kept & ~unfinished].tolist()
    return Grid(
        task=task,
        problems=problems[shared],
        steps=steps,
        timeline=timeline,
        drawn=drawn,
        right=np.bincount(rows["cell"], rows["correct"], drawn.size).reshape(drawn.shape).astype(np.int64),
        rows=rows.reset_index(drop=True),
        left_out=int((~shared).sum()),
        steps_left_out=disjoint,
        awaiting_judge=awaiting,
    )


def _numbered(ids: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Shorter ids first, which puts row numbers in their own order. No result depends on the order of the rows."""
    numbers, codes = pd.factorize(ids.cat.codes.to_numpy())
    names = pd.Series(ids.cat.categories[codes].astype(str))
    order = pd.DataFrame({"width": names.str.len(), "name": names}).sort_values(["width", "name"]).index.to_numpy()
    return np.argsort(order)[numbers], names.to_numpy(object)[order]


# `ever_correct` grows with the number of checkpoints, so a long trajectory is thinned to the study's eight.
_MOST_CHECKPOINTS, _THINNED_TO = 16, 8


def evenly_spaced(steps: Sequence[int], count: int) -> list[int]:
    """At most `count` of them, ending with the last."""
    return sorted({steps[math.ceil(len(steps) * n / count) - 1] for n in range(1, count + 1)}) if steps else []


def thinned(trained: Sequence[int], count: int | None = None) -> list[int]:
    if count is None and len(trained) <= _MOST_CHECKPOINTS:
        return list(trained)
    return evenly_spaced(trained, min(count or _THINNED_TO, len(trained)))


def counted(grid: Grid, count: int | None) -> list[int]:
    """The places in the grid of the T checkpoints, oldest first. Neither the base model nor a blend is one."""
    return thinned(grid.trained, count)


def round_robin(k: int, t: int) -> list[int]:
    """The samples that each of t checkpoints gives, newest first. Online sampling splits its budget so too."""
    return [k // t + (turn < k % t) for turn in range(t)]
