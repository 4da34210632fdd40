"""Score every checkpoint of a run on every task, computing only what the store lacks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from tf_train.checkpoints.base_model import check_same_base, record_base
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.locations import Location, remarks_on, source_run
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import adds_tokens
from tf_train.checkpoints.training_log import longest_log
from tf_train.checkpoints.trajectory import Trajectory, coarse_to_fine, select_steps
from tf_train.config.per_task import is_scored_until_decided, settings_for
from tf_train.config.stages import SweepConfig
from tf_train.engines.interface import EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, UserError, error_type
from tf_train.evaluation import history
from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.engine_sizing import EngineSizing
from tf_train.evaluation.engine_versions import EngineVersions
from tf_train.evaluation.one_training import OneTraining, abandoned_steps
from tf_train.evaluation.outcome_writer import OutcomeWriter
from tf_train.evaluation.own_formats import format_error, record_formats
from tf_train.evaluation.plan import SweepPlan, adopt_base_samples, incomplete_tasks, recheck_rounds
from tf_train.evaluation.problem_subsets import problem_subsets
from tf_train.evaluation.watch import Watch, Watching
from tf_train.evaluation.workers.checkpoint_cache import CheckpointCache
from tf_train.evaluation.workers.dispatch import Dispatcher
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.evaluation.workers.shards import MissingWork, Shard
from tf_train.grading.rules.pool import shared_pool
from tf_train.prompting.renderer import Renderer
from tf_train.results.schema import (
    BASE_SAMPLES,
    DRIFT_LIKELIHOODS,
    DRIFT_RESPONSES,
    IDENTITY,
    OUTCOMES,
    STORES,
    StoreLayout,
)
from tf_train.results.store import OutcomeStore, stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.runtime import stop_request
from tf_train.tasks.abilities.members import hardly_had
from tf_train.tasks.known_faults import model_kind
from tf_train.tasks.measurements import PreparedTask, prepare_measurements
from tf_train.tasks.measurements.ability import Ability
from tf_train.tasks.measurements.long_thoughts import sort_replies
from tf_train.tasks.outcome_grader import describe_graders
from tf_train.tasks.problem import Task
from tf_train.tasks.protocol import is_plain_by_default
from tf_train.terminal import number_of, progress, say, warn

_Choice = Callable[[int, PreparedTask], bool]  # whether a step is to be scored on a task now


def _everything(_step: int, _task: PreparedTask) -> bool:
    return True


@dataclass(frozen=True)
class _Later:
    """Work that can be planned only once the first is stored."""

    plan: Callable[[], list[MissingWork]]
    expected: list[MissingWork]  # of both, as far as is known before


class Sweep:
    """Building one checks its settings, which a study does before it trains.

    Then, holding the run's "eval" lock: `read_checkpoints`, which changes nothing and may refuse, `begin` and `run`.
    """

    versions: EngineVersions  # from `read_checkpoints` on

    def __init__(
        self,
        config: SweepConfig,
        run: RunFolder,
        tasks: Sequence[Task],
        model: ModelUnderTest,
        resources: WorkerResources,
        scored_whole: Collection[str] = (),
    ) -> None:
        """`scored_whole` names the tasks that `eval.until_decided` does not apply to."""
        self._config, self.folder, self.model, settings = config, run, model, config.eval
        self.tasks = tasks
        self.renderer, self._store = Renderer(model.prompting), OutcomeStore(run)
        self._chat_renderer = model.chat_renderer() if model.chat else self.renderer
        self._tasks = [
            prepared
            for task in tasks
            for prepared in prepare_measurements(
                task, settings, config.seed, self._renderer_for(task), resources.engine, resources.dtype
            )
        ]
        self._graded = [prepared for prepared in self._tasks if prepared.store is OUTCOMES]
        stopping_early = [
            each
            for each in self._tasks
            if is_scored_until_decided(settings, each.name, each.task.group)
            if each.name not in scored_whole and not each.not_checked
        ]
        self.subsets = problem_subsets(stopping_early, config.seed)
        self._lasting_cache: CheckpointCache | None = None
        self._without_base_samples: list[PreparedTask] = []
        self._borrows_template = bool(model.chat) and any(each.protocol.chat_template for each in self._tasks)
        history.check_task_sources(self._tasks, run)
        self._base_folder = model.base.folder if model.base else run.tokenizer
        self._resources = resources
        self._trajectory = Trajectory(model, settings.allow_pickle, resources.dtype)
        self._remarks: list[str] = []
        self._sizing = EngineSizing(resources, settings, self.renderer)
        self._untried = [each for each in self._tasks if isinstance(each, Ability)]  # on the base
        self._earlier: dict[int, Location] = {}  # those that only earlier commands named
        self._weights: dict[int, str] = {}  # of each step that has been read
        self.failed: dict[int, Exception] = {}
        self._follows_a_trainer = False
        self.was_done = False  # `run` found nothing to compute

    @property
    def is_partial(self) -> bool:
        return any(subset.size < subset.whole for subset in self.subsets.values())

    @property
    def steps_at_hand(self) -> set[int]:
        return self._trajectory.checkpoints.keys() - self.failed.keys()

    @property
    def checked_tasks(self) -> list[PreparedTask]:
        return [each for each in self._tasks if not each.not_checked]

    def _renderer_for(self, task: Task) -> Renderer:
        """A task without a template needs no more than the base's tokenizer."""
        setting = settings_for(self._config.eval, task.name, task.group).chat_template
        return (
            self._chat_renderer if self._chat_renderer.uses_chat(setting, is_plain_by_default(task)) else self.renderer
        )

    def compare_prompts(self, phases: Sequence[PhaseRecord]) -> None:
        trained = {self.renderer.uses_chat(phase.chat_template, False) for phase in phases if phase.method != "blend"}
        scored = {
            prepared.protocol.chat_template is not None
            for prepared in self._tasks
            if not is_plain_by_default(prepared.task)
        }
        if trained and scored - trained:
            how = "with" if True in scored else "without"
            warn(
                f"answers are generated {how} the chat template, which is not how the model is trained. "
                "Set train.chat_template and eval.chat_template alike, unless you mean that."
            )

    def read_checkpoints(self, watching: bool) -> None:
        config, run, settings = self._config, self.folder, self._config.eval
        if self.model.base:
            check_same_base(self.model.base, run)
        training = OneTraining(config.checkpoints, run, self.model, settings.allow_pickle, watching)
        self._earlier = training.earlier()
        locations = select_steps(dict(sorted((self._earlier | training.named).items())), settings.steps, settings.every)
        self._remarks = list(remarks_on(config.checkpoints))
        if self.model.base and 0 in locations:
            self._remarks.append(f"{locations[0]} is left out, because model= is step 0.")
        if self.model.base and self._borrows_template:
            self._remarks.append(self._template_remark(self.model.base.name))
        for remark in self._remarks:
            warn(remark)
        self._trajectory.read(locations if not watching or run.state.checkpoints else {})
        self.versions = EngineVersions(self._tasks, self._resources, self._runs(), model_kind(self.model.prompting))
        for subset in self.subsets.values():
            subset.resume(run, self._trajectory.checkpoints.values())
        for prepared in self._tasks:
            if prepared.only_base and not self.model.base and 0 not in locations:
                raise UserError(f"{prepared.name} measures drift from the base model. Name that with model=.")
        if self._resources.obstacle and (watching or self.incomplete_tasks()):
            self._resources.checked()
        steps = {*locations, *self._trajectory.checkpoints}
        if leaving := self.versions.spoiled_steps_remark(steps):
            warn(leaving)
            self._remarks.append(leaving)
        if outdated := self.versions.outdated:
            growing = outdated if watching else self.incomplete_tasks()
            self.versions.move_on(growing, steps)

    def _runs(self) -> list[RunFolder]:
        return [self.folder, *filter(None, [self._related_run()])]

    def incomplete_tasks(self) -> set[str]:
        askable = [each for each in self._trajectory.checkpoints.values() if not self._format_error(each)]
        return incomplete_tasks(askable, self._tasks, self._runs())

    def _format_error(self, checkpoint: Checkpoint) -> UserError | None:
        return format_error(checkpoint, self._tasks, self._chat_renderer)

    def _template_remark(self, base: str) -> str:
        remark = f"{base} has no chat template, so step 0 is scored with that of its checkpoints."
        if (own := self.model.chat_tokenizer) and adds_tokens(own, self.model.prompting):
            return f"{remark} The base reads the tokens that they add as plain text."
        return remark

    def begin(self, watching: bool) -> None:
        run, model, settings = self.folder, self.model, self._config.eval
        self._store.prepare_to_write()
        if model.base:
            record_base(model.base, run)
        history.record_earlier(run, self._earlier)
        history.record_start(self._tasks, settings, model, run)
        for line in describe_graders(prepared.grader for prepared in self._graded):
            say(line)
        self.versions.announce_spoiled()
        if watching:  # from now on, each is read only once it is whole
            self._trajectory = Trajectory(model.as_kept_in(run), settings.allow_pickle, self._resources.dtype)
        self._name_bad()
        self.was_done = not watching

    def run(self, pool: WorkerPool, watching: Watching | None = None) -> None:
        """A checkpoint that cannot be scored ends up in `failed`."""
        watch = Watch(self._config, self.folder, self._trajectory, watching) if watching else None
        self._score(pool, self._in_scoring_order(), watch)
        history.record_put_off(self.folder, [])
        if watching:
            self._name_bad()
        self.was_done &= not self.failed
        if self.was_done and not self.is_partial:
            say("Evaluation is already done: nothing is missing.")
        self._recheck(pool)

    def score_first(self, pool: WorkerPool, tasks: Collection[str], step: int) -> None:
        """Between `begin` and `run`: only what the checks of this step on these tasks need."""

        def is_first(at: int, each: PreparedTask) -> bool:
            return at in (0, step) and each.name in tasks and each.store not in (BASE_SAMPLES, DRIFT_LIKELIHOODS)

        self._record_growth()
        self._score(pool, self._in_scoring_order(), only=is_first)

    def score_more(self, pool: WorkerPool, anew: Collection[str] = ()) -> None:
        """After `run`, once some of `subsets` have grown, or to score tasks `anew` with the installed engine."""
        self.was_done = False
        self._record_growth(anew)
        self._score(pool, self._in_scoring_order())
        self._recheck(pool)

    def _record_growth(self, anew: Collection[str] = ()) -> None:
        if self.versions.outdated:
            self.versions.move_on({*anew, *self.incomplete_tasks()}, self.steps_at_hand)
        history.record_start(self._tasks, self._config.eval, self.model, self.folder)

    def _in_scoring_order(self) -> list[Checkpoint]:
        """Where there are both kinds, full weights come last: vLLM must restart between the two."""
        at_hand = [self._trajectory.checkpoints[step] for step in sorted(self.steps_at_hand)]
        return sorted(coarse_to_fine(at_hand), key=lambda each: each.step > 0 and not each.adapter)

    def follow_trainer(self, last_kept: int, earlier: Mapping[int, Location]) -> None:
        """In place of `read_checkpoints` and `run`, in a trainer's process. `score_saved` then takes each checkpoint.

        Results after the step `last_kept` are of a training that was given up. `earlier` lie in another folder.
        """
        run, base = self.folder, self.model.base
        assert base
        self._follows_a_trainer = True
        stored, sweep = dict(stored_weights(run)), run.state.evaluation.sweep
        self._weights = {step: weights for step, weights in stored.items() if step <= last_kept}
        self.failed = {step: RunError(cause) for step, cause in sweep.failed.items() if 0 < step <= last_kept}
        self._remarks = [self._template_remark(base.name)] if self._borrows_template else []
        for line in (*self._remarks, *describe_graders(prepared.grader for prepared in self._graded)):
            say(line)
        self.versions = EngineVersions(self._tasks, self._resources, [run], model_kind(self.model.prompting))
        self.versions.announce_spoiled()
        abandoned = stored.keys() - self._weights.keys()
        self.versions.move_on(self.versions.outdated, {0, *abandoned})
        self._store.prepare_to_write()
        record_base(base, run)
        history.record_earlier(run, earlier)
        history.record_rewind(run, last_kept, abandoned)

    def score_saved(self, pool: WorkerPool, location: Location | None) -> None:
        """What the base lacks, and this checkpoint. Those before it are not read again: they may be gone."""
        history.record_start(self._tasks, self._config.eval, self.model, self.folder)
        steps, trajectory = [0], self._trajectory
        if location and (step := location.step):
            self.failed.pop(step, None)
            trajectory.read({step: location})
            if step in trajectory.bad:
                self._fail(step, UserError(trajectory.bad[step]))
            else:
                steps.append(step)
        self._score(pool, [trajectory.checkpoints[step] for step in steps])

    @contextmanager
    def keeping_checkpoints(self) -> Iterator[None]:
        """Meanwhile, those that were downloaded or converted stay, as far as `eval.scratch_gb` allows."""
        with self._new_cache(keeps=True) as self._lasting_cache:
            try:
                yield
            finally:
                self._lasting_cache = None

    def _new_cache(self, keeps: bool = False) -> CheckpointCache:
        resources, room = self._resources, self._config.eval.scratch_gb * 1e9
        return CheckpointCache(self.folder.scratch, room, resources.workers + 2, resources.dtype, keeps)

    def _recheck(self, pool: WorkerPool) -> None:
        checkpoints = list(self._trajectory.checkpoints.values())
        if self._config.eval.recheck and checkpoints and not self.failed:
            again = RunFolder(self.folder.recheck)
            outdated = self.versions.outdated  # another version's flips would pass for noise
            tasks = [each for each in self._tasks if each.name not in outdated]
            for missing in recheck_rounds(checkpoints, tasks, OutcomeStore(again)):
                self._compute(missing, pool, None, again)

    def _score(
        self,
        pool: WorkerPool,
        checkpoints: Sequence[Checkpoint],
        watch: Watch | None = None,
        only: _Choice = _everything,
    ) -> None:
        """Some of the base's work comes first: the samples that every checkpoint scores, and a try of each ability."""
        base, abilities = self._trajectory.checkpoints.get(0), [each for each in self._untried if only(0, each)]

        def plan() -> list[MissingWork]:
            self._without_base_samples = adopt_base_samples(self._tasks, self.folder)
            return [work for work in self._plan(checkpoints, only) if only(work[0].step, _prepared(work))]

        def plan_the_rest() -> list[MissingWork]:
            if base:
                self._leave_out_lacking(abilities)
            return plan()

        samples = self._plan_base_samples(base, only) if base else []
        if not (first := samples + self._plan_trials(base, abilities) if base else []):
            if (missing := plan_the_rest()) or watch:
                self._compute(missing, pool, watch)
            return
        expected = plan()
        # Its own responses are to the same prompts as its samples, so the two share a batch.
        first += [work for work in expected if work[0] is base and _prepared(work).store is DRIFT_RESPONSES]
        expected += samples + [(each, *work[1:]) for work in samples for each in checkpoints]  # which score them
        self._compute(first, pool, watch, later=_Later(plan_the_rest, expected))

    def _plan_base_samples(self, base: Checkpoint, only: _Choice) -> list[MissingWork]:
        drawing = [each for each in self._tasks if each.store is BASE_SAMPLES]
        missing = self._plan_store(BASE_SAMPLES, [base], {0: base.weights}, drawing, only) if drawing else []
        return [work for work in missing if only(0, _prepared(work))]

    def _plan_trials(self, base: Checkpoint, abilities: Sequence[Ability]) -> list[MissingWork]:
        first, trials = {(each.name, name) for each in abilities for name in each.first_problems}, list[MissingWork]()
        for _, asked, slots in self._plan_store(OUTCOMES, [base], {0: base.weights}, abilities) if abilities else ():
            if slots := [slot for slot in slots if (asked.name, slot[0].id) in first]:
                trials.append((base, asked, slots))
        return trials

    def _leave_out_lacking(self, abilities: Sequence[Ability]) -> None:
        """No checkpoint is asked for an ability that the base hardly has."""
        if not abilities:
            return
        lacking = hardly_had(self._store.load([*IDENTITY, "correct"], [each.name for each in abilities], [0]))
        for each in abilities:
            self._untried.remove(each)
            if each.name in lacking:
                each.not_checked, each.only_base = lacking[each.name], True
                if not self.subsets.pop(each.name, None):
                    each.problems = each.first_problems
        history.record_start(self._tasks, self._config.eval, self.model, self.folder)

    def raise_if_incomplete(self) -> None:
        if self.failed:
            errors = [error for _, error in sorted(self.failed.items())]
            counted = "1 checkpoint is" if len(errors) == 1 else f"{len(errors)} checkpoints are"
            raise error_type(errors)(f"{counted} not scored. {errors[0]}")
        for prepared in self._graded:
            prepared.grader.raise_if_failed()

    def _name_bad(self) -> None:
        for step, message in sorted(self._trajectory.bad.items()):
            self._fail(step, UserError(message))

    def _fail(self, step: int, error: Exception) -> None:
        warn(f"step {step} is not scored: {error}")
        self.failed[step] = error
        history.record_steps(self.folder, self._weights, self.failed)

    def _plan(self, checkpoints: Sequence[Checkpoint], only: _Choice = _everything) -> list[MissingWork]:
        run = self.folder
        for checkpoint in checkpoints:
            if error := self._format_error(checkpoint):
                self._fail(checkpoint.step, error)
        checkpoints = [each for each in checkpoints if each.step not in self.failed]
        record_formats(run, checkpoints, self._tasks, self._chat_renderer)
        self._weights |= {checkpoint.step: checkpoint.weights for checkpoint in checkpoints}
        history.record_checkpoints(run, checkpoints, self._remarks)
        history.record_steps(run, self._weights, self.failed)
        abandoned = dict.fromkeys(abandoned_steps(self._config.checkpoints, self._weights, run), "")
        history.record_training(run, list(abandoned), longest_log(self._trajectory.locations))
        missing = [
            work
            for layout in STORES
            for work in self._plan_store(layout, checkpoints, abandoned | self._weights, self._tasks, only)
            if layout is not BASE_SAMPLES
        ]
        place = {checkpoint.step: number for number, checkpoint in enumerate(checkpoints)}
        return sorted(missing, key=lambda work: place[work[0].step])

    def _plan_store(
        self,
        layout: StoreLayout,
        checkpoints: Sequence[Checkpoint],
        weights: Mapping[int, str],
        tasks: Sequence[PreparedTask],
        only: _Choice = _everything,
    ) -> list[MissingWork]:
        store, related = OutcomeStore(self.folder, layout), self._related_run()
        plan = SweepPlan(checkpoints, weights, tasks, store, self._without_base_samples)
        if stale := plan.set_aside_stale():
            say(
                f"{stale:,} outcomes do not match these settings, weights or answers. "
                f"Moved to {store.superseded_folder}."
            )
        if restored := plan.restore(OutcomeStore(related, layout) if related else None):
            say(f"{restored:,} stored responses are used again{', graded anew' if layout.labels else ''}.")
        if (cache := self._base_cache) and (cached := plan.take_from(cache, [e.name for e in tasks if only(0, e)])):
            say(f"{cached:,} of the base model's rows in {layout.folder}/ come from the cache in {cache.folder}.")
        return plan.missing()

    @cached_property
    def _base_cache(self) -> BaseCache | None:
        """Not in a trainer's process, whose tensors need not be those of the base's files."""
        if not self.model.base or self._follows_a_trainer:
            return None
        template = self._chat_renderer.tokenizer.chat_template
        return BaseCache.open(self.model.base.fingerprint, template, self._resources, self._config.eval)

    def _related_run(self) -> RunFolder | None:
        """One that has some of the same checkpoints."""
        if named := self.folder.state.training.reuses_outcomes_of:
            return RunFolder(named)
        source = source_run(self._config.checkpoints, self.folder)
        return source if source and source.path != self.folder.path else None

    def _engine_spec(self, missing: Iterable[MissingWork]) -> EngineSpec:
        resources = self._resources
        tokenizer = self.model.as_kept_in(self.folder).chat_tokenizer if self._borrows_template else None
        spec = EngineSpec(resources.engine, self._base_folder, resources.dtype, resources.gpus, tokenizer=tokenizer)
        return self._sizing.with_room_for(spec, {*self._tasks, *map(_prepared, missing)})

    def _compute(
        self,
        missing: list[MissingWork],
        pool: WorkerPool,
        watch: Watch | None,
        into: RunFolder | None = None,
        later: _Later | None = None,
    ) -> None:
        run, settings, log = self.folder, self._config.eval, self.folder.log("eval.log")
        pool.start()
        if any(each.decoding and each.grader.asks_math_verify for each in self._graded):
            shared_pool().warm_up()
        expected, self.was_done = later.expected if later else missing, self.was_done and bool(into)
        # vLLM must start ready for the adapters that follow.
        rank = max((checkpoint.rank for checkpoint, *_ in expected), default=0)
        spec = replace(self._engine_spec(missing), adapter_rank=rank)
        total, steps = sum(len(slots) for *_, slots in expected), {checkpoint.step for checkpoint, *_ in expected}
        what = "checkpoints as they appear" if watch else f"{total:,} outcomes at {number_of(len(steps), 'checkpoint')}"
        say(f"Scoring {what} with {spec.name} in {spec.dtype}. Log: {log}")
        with (
            nullcontext(self._lasting_cache) if self._lasting_cache else self._new_cache() as cache,
            OutcomeWriter(into or run, self._follows_a_trainer, None if into else self._base_cache) as writer,
            progress("eval", total) as update,
        ):

            def take(shard: Shard, replies: list[Any]) -> None:
                task, slots, whole, unfinished = sort_replies(cast(PreparedTask, shard.prepared), shard.slots, replies)
                if slots:
                    writer.add(replace(shard, prepared=task, slots=slots), whole)
                if unfinished:
                    self._add([(shard.checkpoint, *each) for each in unfinished.items()], dispatcher)

            dispatcher = Dispatcher(pool, spec, cache, take, log, settings.stall_minutes, self._fail)
            dispatcher.add(missing)
            while dispatcher.busy or later or (watch and not watch.over):
                stop_request.honour()
                if later and not dispatcher.busy:
                    writer.catch_up()
                    self._add(later.plan(), dispatcher)
                    later = None
                    continue
                if watch and not later and (news := watch.news()):
                    self._take_in(news, dispatcher, writer)
                done, unfinished = dispatcher.done, len(dispatcher.queue.unfinished)
                dispatcher.turn()
                writer.tick()
                if dispatcher.done > done and later:
                    update(dispatcher.done, f"{number_of(len(steps), 'checkpoint')} to go", total, lambda: None)
                elif dispatcher.done > done:
                    left = number_of(len(dispatcher.queue.unfinished), "checkpoint")
                    update(dispatcher.done, f"{left} to go", dispatcher.total, dispatcher.seconds_left)
                if watch and len(dispatcher.queue.unfinished) < unfinished:
                    writer.when_stored(watch.announce)

    def _take_in(self, checkpoints: Sequence[Checkpoint], dispatcher: Dispatcher, writer: OutcomeWriter) -> None:
        """Oldest first: those are the ones that a trainer deletes."""
        for checkpoint in checkpoints:
            dispatcher.drop(checkpoint.step)
            self.failed.pop(checkpoint.step, None)
        writer.catch_up()
        self._add(self._plan(checkpoints), dispatcher)

    def _add(self, missing: list[MissingWork], dispatcher: Dispatcher) -> None:
        """To a sweep that is under way, whose engine may have too little room for them."""
        if dispatcher.spec.longest and any(_prepared(each).longest() > self._sizing.longest for each in missing):
            roomier = self._engine_spec(missing)
            dispatcher.spec = replace(dispatcher.spec, longest=roomier.longest, options=roomier.options)
        dispatcher.add(missing)


def level_engine_versions(sweeps: Collection[Sweep], pool: WorkerPool) -> None:
    """A study's runs are compared, so a task that one of them has moved to the installed engine moves in all."""
    outdated = [sweep.versions.outdated for sweep in sweeps]
    for sweep, own in zip(sweeps, outdated, strict=True):
        if anew := own.difference(set.intersection(*outdated)):
            with sweep.folder.working("eval"):
                sweep.score_more(pool, anew)


def _prepared(work: MissingWork) -> PreparedTask:
    return cast(PreparedTask, work[1])
