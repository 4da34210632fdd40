"""A run folder's stores as series: only what can bear a verdict, with what casts doubt on the rest."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sized
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd

from tf_train.analysis.accuracy import (
    COLUMNS,
    accuracy_table,
    logged_accuracy,
    logged_parts,
    metric_names,
    problem_counts,
    reported_accuracy,
    unnamed_groups,
    with_pooled_scores,
)
from tf_train.analysis.columns import stored_past_help
from tf_train.analysis.drift import Responses, responses_by_step, takeover_series
from tf_train.analysis.grid import Grid, grids, joined
from tf_train.analysis.likelihood import ScoredTexts, scored_texts
from tf_train.analysis.run_series import RunSeries, Timeline
from tf_train.analysis.series import ACCURACY, FIRST_TOKEN_KL, KL, Series
from tf_train.checkpoints.checkpoint import blend_fault, step_folder
from tf_train.config.arguments import command
from tf_train.errors import UserError
from tf_train.results.compact import load_compact
from tf_train.results.schema import DRIFT_LIKELIHOODS, DRIFT_RESPONSES, LIKELIHOODS
from tf_train.results.staging import between_imports
from tf_train.results.store import OutcomeStore, load_scores
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.migration import was_scored_with_another_template
from tf_train.run_folder.state import RunState
from tf_train.tasks.abilities.members import abilities_the_base_lacks
from tf_train.tasks.known_faults import known_fault, model_type_of_run
from tf_train.tasks.protocol import stored_protocol


class StoredRun:
    def __init__(
        self, run: RunFolder, margin: float, select: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
    ) -> None:
        """`select` takes the rows that count, of any store."""
        self.run, self.margin = run, margin
        self.state, outcomes, self.scores, self.lost_files = between_imports(run, lambda: _read_results(run))
        outcomes = select(outcomes) if len(outcomes) else outcomes
        unasked = {name: task.not_checked for name, task in self.state.evaluation.evaluated.items() if task.not_checked}
        self.lacking = unasked | abilities_the_base_lacks(outcomes)  # by ability, a clause on why it counts neither way
        outcomes = outcomes[~outcomes["task"].isin(self.lacking)] if self.lacking else outcomes
        self.logged_parts = logged_parts(outcomes, self.scores)
        if self.logged_parts:
            names = {part.task: name for name, part in self.logged_parts.items()}
            outcomes["task"] = outcomes["task"].cat.rename_categories(names)
        self.groups = unnamed_groups({*outcomes["task"].unique(), *self.scores["task"]}) | _named_groups(self.state)
        self.ungraded = outcomes.loc[outcomes["correct"].isna(), "task"].value_counts()
        self.grids = list(self._grids(outcomes)) if len(outcomes) else []
        self._uneven = {
            grid.task: outcomes[outcomes["task"].isin(self.groups[grid.task] if grid.pooled else [grid.task])]
            for grid in self.grids
            if grid.left_out > margin * len(grid.problems)
        }
        unpooled = {name: members for name, members in self.groups.items() if not self.grid(name)}
        self.scores = with_pooled_scores(self.scores, unpooled)
        self._metric_names = metric_names(outcomes, self.scores)
        texts, samples, written = (
            select(OutcomeStore(run, layout).load()) for layout in (LIKELIHOODS, DRIFT_LIKELIHOODS, DRIFT_RESPONSES)
        )
        self.texts = [replace(e, is_partial=self._is_partial(e.task, e.ids)) for e in scored_texts(texts, run)]
        self.base_samples = [each for each in scored_texts(samples, run) if each.steps[0] == 0]
        self.responses = list(responses_by_step(written))
        stores = outcomes, self.scores, texts, samples, written
        self.stored_steps = {int(step) for rows in stores for step in rows["step"].unique()}
        if not (self.grids or self.texts or self.base_samples or self.responses or self.lacking) and self.scores.empty:
            raise UserError(f"{run.path} has no outcomes yet. Run {command('eval', out=run.path)} first.")

    def _grids(self, outcomes: pd.DataFrame) -> Iterator[Grid]:
        judge, wholes = self.state.judge, {name: part.task for name, part in self.logged_parts.items()}
        judged = bool(judge.model and (not judge.optional or outcomes["judge"].notna().any()))
        for grid in grids(outcomes, self.state.evaluation.sweep.steps, self.groups, judged):
            group = wholes.get(grid.task, grid.group)
            yield replace(grid, group=group, is_partial=self._is_partial(grid.task, grid.problems))

    def _is_partial(self, name: str, compared: Sized) -> bool:
        evaluated = self.state.evaluation.evaluated
        tasks = [evaluated[task] for task in self.groups.get(name, [name]) if task in evaluated]
        return any(task.scored for task in tasks) and len(compared) < sum(task.problems for task in tasks)

    def grid(self, task: str) -> Grid | None:
        return next((grid for grid in self.grids if grid.task == task), None)

    def metric(self, task: str) -> str:
        """The tool's own name for it, where "accuracy" would hide which of several it is."""
        grid = self.grid(task)
        members = self.groups[task] if grid and grid.pooled else [task]
        names = {self._metric_names.get(member) for member in members}
        if len(names) == 1 and (name := names.pop()):
            return name
        return "mean score" if grid and grid.has_partial_credit else ACCURACY

    @cached_property
    def blend_weights(self) -> dict[int, float]:
        """For each step that this run blended, the share of the earlier model in it."""
        phases = (phase for phase in self.state.training.trained if phase.method == "blend")
        return {step: weight for phase in phases for step, weight in enumerate(phase.weights or (), phase.start + 1)}

    @cached_property
    def averages(self) -> dict[int, list[int]]:
        """For each step that is an average, the steps that it is the mean of."""
        return {phase.end: phase.averaged for phase in self.state.training.trained if phase.averaged}

    def _with_weights(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(weight=table["step"].map(self.blend_weights)) if self.blend_weights else table

    @cached_property
    def timeline(self) -> Timeline:
        """A score of a whole task that names no phase is in that of the next step which has one."""
        known = dict(self.grids[0].timeline) if self.grids else {}
        for each in (*self.texts, *self.base_samples):
            known |= dict(zip(each.steps.tolist(), zip(each.phases, each.kinds, strict=True), strict=True))
        known |= {each.step: tuple(each.own.loc[0, ["phase", "kind"]]) for each in self.responses}
        if self.scores.empty:
            return known
        phases = self.scores.groupby("step")["phase"].first().astype(object)
        trained = pd.Series({step: phase for step, (phase, kind) in known.items() if kind == "trained"}, dtype=object)
        phases = trained.combine_first(phases.drop(0, errors="ignore")).sort_index().bfill().ffill().fillna("train")
        steps = self.scores["step"].tolist()
        return {step: (phases[step], "trained") if step else ("base", "base") for step in steps} | known

    @cached_property
    def accuracy(self) -> pd.DataFrame:
        """On all problems, as the task is published. The series leave out those that overlap the training data."""
        own = joined((accuracy_table(grid) for grid in self.grids if grid.task not in self.logged_parts), COLUMNS)
        table = joined([own, reported_accuracy(self.scores, own, self.timeline)], COLUMNS)
        table = table.sort_values(["task", "step"], ignore_index=True)
        parts = joined(logged_accuracy(grid) for grid in self.grids if grid.task in self.logged_parts)
        return self._with_weights(table.merge(parts, how="left", on=["task", "step"]) if len(parts) else table)

    def measure(self) -> list[Series]:
        """Every series that the stores give."""
        graded = list(map(self._accuracy_series, self.grids))
        found = [*graded, *self._whole_scores(), *map(self._likelihood_series, self.texts)]
        found += [series for each in graded for series in each.beside_accuracy()]
        found += [series for each in self.base_samples for series in each.kl()]
        found += [self._takeover_series(list(own)) for _, own in groupby(self.responses, lambda each: each.task)]
        return found

    @cached_property
    def series(self) -> RunSeries:
        found = self.measure()
        shown = {each.task for each in found if each.measure == ACCURACY}
        group_of = {task: name for name in shown & self.groups.keys() for task in self.groups[name]}
        # A task with outcomes speaks for itself, where its group is only a score.
        group_of |= {grid.task: grid.group for grid in self.grids}  # type: ignore[misc]
        sweep, scored = self.state.evaluation.sweep, {each.task for each in found if any(each.steps)}
        return RunSeries(
            (self._with_doubts(replace(each, group=group_of.get(each.task))) for each in found),
            self.margin,
            self.timeline,
            knows_overlap=self.state.training.knows_overlap,
            lacking=self.lacking,
            measures_agreement=self.run.measures_agreement,
            put_off=[name for name in sweep.put_off if name not in {*self.lacking, *scored}],
            awaited=[step for step in sweep.steps if step and sweep.put_off and step not in sweep.failed],
        )

    def _whole_scores(self) -> Iterator[Series]:
        if self.scores.empty:
            return
        counts = self.scores.assign(count=problem_counts(self.scores))[["task", "step", "count"]]
        curves = self.accuracy[~self.accuracy["task"].isin([grid.task for grid in self.grids])].merge(counts)
        for task, rows in curves.groupby("task"):
            values, sizes = rows["accuracy"].to_numpy(float)[None], rows["count"].to_numpy(float)
            name, steps = str(task), rows["step"].tolist()
            yield Series(name, ACCURACY, self.metric(name), steps, values, np.ones(1), whole_task_sizes=sizes)

    def _accuracy_series(self, grid: Grid) -> Series:
        """A step that lacks a few problems takes them from all the others. One that lacks many could hide a loss."""
        task, metric = grid.task, self.metric(grid.task)
        series = self._without_overlap(task, grid.problems, lambda ids: Series.of_accuracy(grid.without(ids), metric))
        if (rows := self._uneven.get(task)) is None:
            return series

        def between(start: int, end: int) -> Series:
            own = next(each for each in self._grids(rows[rows["step"].isin([start, end])]) if each.task == task)
            trained_on = () if series.faults else self._overlapping[task]  # with a fault, all of them overlap
            own = replace(own, is_partial=grid.is_partial).without(list(trained_on))
            return Series.of_accuracy(own, metric) if len(own.steps) == 2 else series

        return replace(series, between=between)

    def _likelihood_series(self, texts: ScoredTexts) -> Series:
        return self._without_overlap(texts.task, texts.ids, lambda ids: texts.without(ids).likelihood())

    def _takeover_series(self, responses: list[Responses]) -> Series:
        rate = takeover_series(responses)
        rate = replace(rate, is_partial=self._is_partial(rate.task, rate.units))
        return self._without_overlap(rate.task, rate.units, lambda ids: rate.only(pd.Index(rate.units).drop(ids)))

    @cached_property
    def _overlapping(self) -> dict[str, set[str]]:
        """By task, the ids of the problems that match a training row. A group's are as its pooled grid has them."""
        found: dict[str, set[str]] = defaultdict(set)
        for each in self.state.training.overlap:
            if each.task and len(each.problem_ids) == each.problems:
                found[each.task].update(each.problem_ids)
        pooled = {name: {f"{task}/{each}" for task in own for each in found[task]} for name, own in self.groups.items()}
        return found | pooled

    def _without_overlap(self, task: str, ids: Collection[str], without: Callable[[Collection[str]], Series]) -> Series:
        """If nothing would be left, all problems stay, and the series is not tested."""
        overlapping = pd.Index(ids).intersection(list(self._overlapping[task]))
        if len(overlapping) < len(ids):
            return replace(without(overlapping), overlapping=len(overlapping))
        series = without([])
        return replace(series, faults=dict.fromkeys(series.steps, "all of its problems overlap the training data"))

    def _with_doubts(self, series: Series) -> Series:
        tasks = self.groups.get(series.task, [series.task])
        fault = next(filter(None, map(self._known_faults.get, tasks)), "")
        is_unlisted = any(e.task in tasks and len(e.problem_ids) < e.problems for e in self.state.training.overlap)
        if is_unlisted and series.measure not in (KL, FIRST_TOKEN_KL):  # how far a model has moved is so on any prompt
            fault = "some of its problems overlap the training data, and `tf-train eval` has yet to find them all"
        faults = dict(series.faults or (dict.fromkeys(series.steps, fault) if fault else self._step_faults))
        for member in filter(None, map(self.grid, tasks if series.grid and series.grid.pooled else ())):
            faults |= {step: f"one of its tasks lacks step {step}" for step in series.steps if step not in member.steps}
        return replace(series, faults=faults)

    @cached_property
    def _known_faults(self) -> dict[str, str]:
        """By task, for results that a library is now known to have computed wrongly."""
        found, kind = {}, model_type_of_run(self.run)
        for name, task in self.state.evaluation.evaluated.items():
            records = (stored_protocol(self.run, each) for each in (task.protocol, *task.stores.values()))
            if fault := next(filter(None, (known_fault(record, kind) for record in records)), None):
                found[name] = f"{fault}. `tf-train eval` scores it again"
        return found

    @cached_property
    def _step_faults(self) -> dict[int, str]:
        found = {}
        for step, (_, kind) in self.timeline.items():
            if kind == "blend" and blend_fault(step_folder(self.run, step)):
                found[step] = f"step {step} is not the blend that it says. `tf-train run` writes it again"
            if any(map(was_scored_with_another_template, self.state.evaluation.sweep.doubts.get(step, ()))):
                found[step] = f"step {step} was not scored with its own chat template. `tf-train eval` does that"
        return found


def _named_groups(state: RunState) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, task in state.evaluation.evaluated.items():
        if task.group:
            groups[task.group].append(name)
    return {**groups, **(state.imported.groups if state.imported else {})}


def _read_results(run: RunFolder) -> tuple[RunState, pd.DataFrame, pd.DataFrame, dict[str, list[str]]]:
    """The state, the outcomes, the scores of whole tasks, and by source any imported files that are gone."""
    state, store = run.state, OutcomeStore(run)
    files = state.imported.files if state.imported else {}
    lost = {source: names for source, own in files.items() if (names := store.missing(own))}
    outcomes = load_compact(store)
    outcomes["past_help"] = stored_past_help(outcomes, store)
    return state, outcomes, load_scores(run), lost
