"""Score every checkpoint of a run on every task, computing only what the store lacks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast

from tf_train.checkpoints.base_model import check_same_base, record_base, size_without_download
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.locations import Location, remarks_on, source_run
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import adds_tokens
from tf_train.checkpoints.training_log import longest_log
from tf_train.checkpoints.trajectory import Trajectory, coarse_to_fine, select_steps
from tf_train.config.per_task import is_scored_until_decided, settings_for
from tf_train.config.stages import SweepConfig
from tf_train.engines.interface import EngineSpec
from tf_train.engines.registry import engine_kind
from tf_train.engines.resources import WorkerResources
from tf_train.engines.vllm_options import with_room_to_score
from tf_train.errors import RunError, UserError, error_type
from tf_train.evaluation import history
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
from tf_train.prompting.renderer import Renderer
from tf_train.results.schema import BASE_SAMPLES, IDENTITY, OUTCOMES, STORES, StoreLayout
from tf_train.results.store import OutcomeStore, stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.runtime import stop_request
from tf_train.runtime.preflight import gpu_memory
from tf_train.tasks.abilities.members import hardly_had
from tf_train.tasks.known_faults import model_kind
from tf_train.tasks.measurements import PreparedTask, prepare_measurements
from tf_train.tasks.measurements.ability import Ability
from tf_train.tasks.measurements.long_thoughts import sort_replies
from tf_train.tasks.outcome_grader import describe_graders
from tf_train.tasks.problem import Task
from tf_train.tasks.protocol import is_plain_by_default
from tf_train.terminal import number_of, progress, say, warn

_ROOM_FOR_SPELLING = 256


class Sweep:
    """Building one checks its settings, which a study does before it trains.

    Then, holding the run's "eval" lock: `read_checkpoints`, which changes nothing and may refuse, and `run`.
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
        self._longest = 0  # request so far. It never shrinks, since vLLM restarts when it changes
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
        if self._resources.obstacle and (watching or self._incomplete_tasks()):
            self._resources.checked()
        steps = {*locations, *self._trajectory.checkpoints}
        if leaving := self.versions.spoiled_steps_remark(steps):
            warn(leaving)
            self._remarks.append(leaving)
        if outdated := self.versions.outdated:
            growing = outdated if watching else self._incomplete_tasks()
            self.versions.move_on(growing, steps)

    def _runs(self) -> list[RunFolder]:
        return [self.folder, *filter(None, [self._related_run()])]

    def _incomplete_tasks(self) -> set[str]:
        askable = [each for each in self._trajectory.checkpoints.values() if not self._format_error(each)]
        return incomplete_tasks(askable, self._tasks, self._runs())

    def _format_error(self, checkpoint: Checkpoint) -> UserError | None:
        return format_error(checkpoint, self._tasks, self._chat_renderer)

    def _template_remark(self, base: str) -> str:
        remark = f"{base} has no chat template, so step 0 is scored with that of its checkpoints."
        if (own := self.model.chat_tokenizer) and adds_tokens(own, self.model.prompting):
            return f"{remark} The base reads the tokens that they add as plain text."
        return remark

    def run(self, pool: WorkerPool, watching: Watching | None = None) -> None:
        """A checkpoint that cannot be scored ends up in `failed`."""
        run, model, settings = self.folder, self.model, self._config.eval
        self._store.prepare_to_write()
        if model.base:
            record_base(model.base, run)
        history.record_earlier(run, self._earlier)
        history.record_start(self._tasks, settings, model, run)
        for line in describe_graders(prepared.grader for prepared in self._graded):
            say(line)
        self.versions.announce_spoiled()
        trajectory = self._trajectory
        if watching:  # from now on, each is read only once it is whole
            trajectory = self._trajectory = Trajectory(
                model.as_kept_in(run), settings.allow_pickle, self._resources.dtype
            )
        self._name_bad(trajectory)
        order = _in_scoring_order(trajectory.checkpoints.values())
        adapter_rank = max((each.rank for each in order), default=0)
        has_drawn = self._draw_base_samples(pool, adapter_rank) | self._try_abilities_on_base(pool, adapter_rank)
        missing = self._plan(order)
        if watching:
            self._compute(missing, pool, Watch(self._config, run, trajectory, watching))
            self._name_bad(trajectory)
        elif missing:
            self._compute(missing, pool, None)
        self.was_done = not (watching or missing or self.failed or has_drawn)
        if self.was_done and not self.is_partial:
            say("Evaluation is already done: nothing is missing.")
        self._recheck(pool)

    def score_more(self, pool: WorkerPool, anew: Collection[str] = ()) -> None:
        """After `run`, once some of `subsets` have grown, or to score tasks `anew` with the installed engine."""
        self.was_done = False
        if self.versions.outdated:
            self.versions.move_on({*anew, *self._incomplete_tasks()}, self.steps_at_hand)
        history.record_start(self._tasks, self._config.eval, self.model, self.folder)
        order = _in_scoring_order(self._trajectory.checkpoints[step] for step in sorted(self.steps_at_hand))
        self._draw_base_samples(pool, max((each.rank for each in order), default=0))
        if missing := self._plan(order):
            self._compute(missing, pool, None)
        self._recheck(pool)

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

    def score_saved(self, pool: WorkerPool, location: Location | None, is_first: bool) -> None:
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
        rank = trajectory.checkpoints[steps[-1]].rank
        self._draw_base_samples(pool, rank)
        if is_first:
            self._try_abilities_on_base(pool, rank)
        if missing := self._plan([trajectory.checkpoints[step] for step in steps]):
            self._compute(missing, pool, None)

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

    def _draw_base_samples(self, pool: WorkerPool, adapter_rank: int) -> bool:
        """Every checkpoint scores these, so they come first. Returns whether any had to be drawn."""
        drawing, base = (
            [each for each in self._tasks if each.store is BASE_SAMPLES],
            self._trajectory.checkpoints.get(0),
        )
        missing = []
        if drawing and base:
            missing = self._plan_store(BASE_SAMPLES, [base], {0: base.weights}, drawing)
        if missing:  # vLLM must start ready for the adapters that follow
            self._compute(missing, pool, None, adapter_rank=adapter_rank)
        self._without_base_samples = adopt_base_samples(self._tasks, self.folder)
        return bool(missing)

    def _try_abilities_on_base(self, pool: WorkerPool, adapter_rank: int) -> bool:
        """No checkpoint is asked for one that the base hardly has. Returns whether anything had to be computed."""
        abilities, missing = [each for each in self._tasks if isinstance(each, Ability)], list[MissingWork]()
        if abilities and (base := self._trajectory.checkpoints.get(0)):
            first = {(each.name, name) for each in abilities for name in each.first_problems}
            for _, asked, slots in self._plan_store(OUTCOMES, [base], {0: base.weights}, abilities):
                if slots := [slot for slot in slots if (asked.name, slot[0].id) in first]:
                    missing.append((base, asked, slots))
            if missing:
                self._compute(missing, pool, None, adapter_rank=adapter_rank)
            lacking = hardly_had(self._store.load([*IDENTITY, "correct"], [each.name for each in abilities], [0]))
            for each in (each for each in abilities if each.name in lacking):
                each.not_checked, each.only_base = lacking[each.name], True
                if not self.subsets.pop(each.name, None):
                    each.problems = each.first_problems
            history.record_start(self._tasks, self._config.eval, self.model, self.folder)
        return bool(missing)

    def raise_if_incomplete(self) -> None:
        if self.failed:
            errors = [error for _, error in sorted(self.failed.items())]
            counted = "1 checkpoint is" if len(errors) == 1 else f"{len(errors)} checkpoints are"
            raise error_type(errors)(f"{counted} not scored. {errors[0]}")
        for prepared in self._graded:
            prepared.grader.raise_if_failed()

    def _name_bad(self, trajectory: Trajectory) -> None:
        for step, message in sorted(trajectory.bad.items()):
            self._fail(step, UserError(message))

    def _fail(self, step: int, error: Exception) -> None:
        warn(f"step {step} is not scored: {error}")
        self.failed[step] = error
        history.record_steps(self.folder, self._weights, self.failed)

    def _plan(self, checkpoints: Sequence[Checkpoint]) -> list[MissingWork]:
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
        tasks = [each for each in self._tasks if each not in self._without_base_samples]
        missing = [
            work
            for layout in STORES
            for work in self._plan_store(layout, checkpoints, abandoned | self._weights, tasks)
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
    ) -> list[MissingWork]:
        store, related = OutcomeStore(self.folder, layout), self._related_run()
        plan = SweepPlan(checkpoints, weights, tasks, store)
        if stale := plan.set_aside_stale():
            say(
                f"{stale:,} outcomes do not match these settings, weights or answers. "
                f"Moved to {store.superseded_folder}."
            )
        if restored := plan.restore(OutcomeStore(related, layout) if related else None):
            say(f"{restored:,} stored responses are used again{', graded anew' if layout.labels else ''}.")
        return plan.missing()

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
        reserves_memory = engine_kind(resources.engine).reserves_memory
        if not reserves_memory and not resources.gpus:
            return spec
        asked = {*self._tasks, *(cast(PreparedTask, each) for _, each, _ in missing)}
        longest = self._longest = max(self._longest, *(prepared.longest() for prepared in asked))
        size = size_without_download(str(self._base_folder)) if resources.gpus else None
        if (estimate := resources.estimate(size, longest, "eval.gpus_per_worker")) and not estimate.fits:
            warn(estimate.warning())
        if not reserves_memory:
            return spec
        if tokenizer and adds_tokens(tokenizer, self._base_folder):  # spelled out for the base, prompts are longer
            longest = min(_ROOM_FOR_SPELLING + 2 * longest, self.renderer.context_length + 1)
        options = self._config.eval.vllm
        if resources.gpus and (scored := [task.longest() for task in asked if not task.decoding]):
            vocabulary = (size and size.vocabulary) or len(self.renderer.tokenizer)
            options = with_room_to_score(options, max(scored), vocabulary, gpu_memory(resources.machine))
        return replace(spec, longest=longest, options=options)

    def _compute(
        self,
        missing: list[MissingWork],
        pool: WorkerPool,
        watch: Watch | None,
        into: RunFolder | None = None,
        adapter_rank: int = 0,
    ) -> None:
        run, settings, log = self.folder, self._config.eval, self.folder.log("eval.log")
        pool.start()
        spec = replace(self._engine_spec(missing), adapter_rank=adapter_rank)
        total, steps = sum(len(slots) for *_, slots in missing), len({checkpoint.step for checkpoint, *_ in missing})
        what = "checkpoints as they appear" if watch else f"{total:,} outcomes at {number_of(steps, 'checkpoint')}"
        say(f"Scoring {what} with {spec.name} in {spec.dtype}. Log: {log}")
        with (
            nullcontext(self._lasting_cache) if self._lasting_cache else self._new_cache() as cache,
            OutcomeWriter(into or run, at_the_end=self._follows_a_trainer) as writer,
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
            while dispatcher.busy or (watch and not watch.over):
                stop_request.honour()
                if watch and (news := watch.news()):
                    self._take_in(news, dispatcher, writer)
                done, unfinished = dispatcher.done, len(dispatcher.queue.unfinished)
                dispatcher.turn()
                writer.tick()
                if dispatcher.done > done:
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
        if dispatcher.spec.longest and any(
            cast(PreparedTask, each).longest() > self._longest for _, each, _ in missing
        ):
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


def _in_scoring_order(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Where there are both kinds, full weights come last: vLLM must restart between the two."""
    return sorted(coarse_to_fine(list(checkpoints)), key=lambda each: each.step > 0 and not each.adapter)
