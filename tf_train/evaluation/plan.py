"""What a sweep still has to compute, over all of a run's stores."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import cast

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.lineage import longest_log
from tf_train.checkpoints.locations import Entries, source_run
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.evaluation import history
from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.one_training import abandoned_steps
from tf_train.evaluation.own_formats import format_error, record_formats
from tf_train.evaluation.store_plan import StorePlan
from tf_train.evaluation.workers.shards import MissingWork
from tf_train.prompting.renderer import Renderer
from tf_train.results.schema import BASE_SAMPLES, OUTCOMES, STORES, StoreLayout
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.measurements import PreparedTask
from tf_train.tasks.measurements.ability import Ability
from tf_train.tasks.measurements.drift import BaseSampleLikelihood
from tf_train.terminal import say, warn

Choice = Callable[[int, PreparedTask], bool]  # whether a step is to be scored on a task now


def everything(_step: int, _task: PreparedTask) -> bool:
    return True


def task_of(work: MissingWork) -> PreparedTask:
    return cast(PreparedTask, work[1])


class SweepPlan:
    """Planning sets stale rows aside, brings back those that serve again, and records the steps in the run's state."""

    def __init__(
        self, entries: Entries, run: RunFolder, tasks: Sequence[PreparedTask], trajectory: Trajectory, chat: Renderer
    ) -> None:
        self._entries, self.run, self.tasks, self.trajectory, self._chat = entries, run, tasks, trajectory, chat
        self.weights: dict[int, str] = {}  # of each step that has been planned
        self.failed: dict[int, Exception] = {}
        self.base_cache: BaseCache | None = None

    def runs(self) -> list[RunFolder]:
        """The sweep's own, and then any that has some of the same checkpoints."""
        named = self.run.state.training.reuses_outcomes_of
        related = RunFolder(named) if named else source_run(self._entries, self.run)
        return [self.run, related] if related and related.path != self.run.path else [self.run]

    def fail(self, step: int, error: Exception) -> None:
        warn(f"step {step} is not scored: {error}")
        self.failed[step] = error
        history.record_steps(self.run, self.weights, self.failed)

    def missing(self, checkpoints: Sequence[Checkpoint], only: Choice = everything) -> list[MissingWork]:
        """In the order of `checkpoints`, without the base's samples and what has to wait for them."""
        run, waiting = self.run, _adopt_base_samples(self.tasks, self.run)
        for checkpoint in checkpoints:
            if error := format_error(checkpoint, self.tasks, self._chat):
                self.fail(checkpoint.step, error)
        checkpoints = [each for each in checkpoints if each.step not in self.failed]
        record_formats(run, checkpoints, self.tasks, self._chat)
        self.weights |= {checkpoint.step: checkpoint.weights for checkpoint in checkpoints}
        history.record_checkpoints(run, checkpoints)
        history.record_steps(run, self.weights, self.failed)
        abandoned = abandoned_steps(self._entries, self.weights, run)
        history.record_training(run, abandoned, longest_log(self.trajectory.locations))
        weights = dict.fromkeys(abandoned, "") | self.weights
        missing = [
            work
            for layout in STORES
            for work in self._missing_in(layout, checkpoints, weights, self.tasks, only, waiting)
            if layout is not BASE_SAMPLES
        ]
        place = {checkpoint.step: number for number, checkpoint in enumerate(checkpoints)}
        return sorted(missing, key=lambda work: place[work[0].step])

    def missing_base_samples(self, base: Checkpoint, only: Choice) -> list[MissingWork]:
        drawing = [each for each in self.tasks if each.store is BASE_SAMPLES]
        return self._missing_in(BASE_SAMPLES, [base], {0: base.weights}, drawing, only) if drawing else []

    def missing_first_problems(self, base: Checkpoint, abilities: Sequence[Ability]) -> list[MissingWork]:
        """Those that show whether the base has each ability."""
        first, missing = {(each.name, name) for each in abilities for name in each.first_problems}, list[MissingWork]()
        for _, asked, slots in self._missing_in(OUTCOMES, [base], {0: base.weights}, abilities) if abilities else ():
            if slots := [slot for slot in slots if (asked.name, slot[0].id) in first]:
                missing.append((base, asked, slots))
        return missing

    def _missing_in(
        self,
        layout: StoreLayout,
        checkpoints: Sequence[Checkpoint],
        weights: Mapping[int, str],
        tasks: Sequence[PreparedTask],
        only: Choice = everything,
        waiting: Collection[PreparedTask] = (),
    ) -> list[MissingWork]:
        store, *related = (OutcomeStore(run, layout) for run in self.runs())
        plan = StorePlan(checkpoints, weights, tasks, store, waiting)
        if stale := plan.set_aside_stale():
            say(
                f"{stale:,} outcomes do not match these settings, weights or answers. "
                f"Moved to {store.superseded_folder}."
            )
        if restored := plan.restore(*related):
            say(f"{restored:,} stored responses are used again{', graded anew' if layout.labels else ''}.")
        if (cache := self.base_cache) and (cached := plan.take_from(cache, [e.name for e in tasks if only(0, e)])):
            say(f"{cached:,} of the base model's rows in {layout.folder}/ come from the cache in {cache.folder}.")
        return [work for work in plan.missing() if only(work[0].step, task_of(work))]

    def incomplete_tasks(self) -> set[str]:
        """Those for which the sweep would need an engine. Unlike planning, this changes nothing."""
        runs, waiting = self.runs(), list(self.tasks)
        for run in runs:
            waiting = _adopt_base_samples(waiting, run)
        askable = [c for c in self.trajectory.checkpoints.values() if not format_error(c, self.tasks, self._chat)]
        weights, incomplete = {each.step: each.weights for each in askable}, {each.name for each in waiting}
        for layout in STORES:
            plan = StorePlan(askable, weights, self.tasks, OutcomeStore(self.run, layout), waiting)
            for run in runs:
                plan.count_on(OutcomeStore(run, layout), with_superseded=run is self.run)
            incomplete.update(task.name for _, task, _ in plan.missing())
        return incomplete


def _adopt_base_samples(tasks: Sequence[PreparedTask], run: RunFolder) -> list[PreparedTask]:
    """Hand the stored samples to the tasks that score them. Returns those that still lack some."""
    waiting = [each for each in tasks if isinstance(each, BaseSampleLikelihood)]
    files = OutcomeStore(run, BASE_SAMPLES).current(["task"], lambda _: True) if waiting else ()
    samples = [row for rows in files for row in rows]
    return [each for each in waiting if not each.adopt(samples)]


def recheck_rounds(
    checkpoints: Collection[Checkpoint], tasks: Sequence[PreparedTask], store: OutcomeStore
) -> list[list[MissingWork]]:
    """Two shuffled halves, one after the other, since an engine would join the shards of one round as before."""
    last = max((each for each in checkpoints if each.kind != "blend"), key=lambda each: each.step)
    greedy = [each for each in tasks if each.protocol.seed is None and each.store is OUTCOMES]
    plan = StorePlan([last], {last.step: last.weights}, greedy, store)
    plan.set_aside_stale()
    plan.restore()
    missing = [(task, random.Random(0).sample(list(slots), len(slots))) for _, task, slots in plan.missing()]
    rounds = ([(last, task, slots[half::2]) for task, slots in missing if slots[half::2]] for half in (0, 1))
    return [list[MissingWork](each) for each in rounds if each]
