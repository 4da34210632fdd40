"""Score every checkpoint of a run on every task, computing only what the store lacks."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from tf_train.checkpoints.base_model import check_same_base, record_base
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.locations import Location, remarks_on
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import adds_tokens
from tf_train.checkpoints.trajectory import Trajectory, coarse_to_fine, select_steps
from tf_train.config.per_task import is_scored_until_decided, settings_for
from tf_train.config.stages import SweepConfig
from tf_train.engines.interface import EngineSpec
from tf_train.engines.resources import WorkerResources
from tf_train.errors import RunError, UserError, error_type
from tf_train.evaluation import history
from tf_train.evaluation.base_cache import BaseCache
from tf_train.evaluation.engine_versions import EngineVersions
from tf_train.evaluation.one_training import OneTraining
from tf_train.evaluation.plan import Choice, SweepPlan, everything, recheck_rounds, task_of
from tf_train.evaluation.problem_subsets import problem_subsets
from tf_train.evaluation.runner import SweepRunner, Work
from tf_train.evaluation.watch import Watch, Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.evaluation.workers.shards import MissingWork
from tf_train.prompting.renderer import Renderer
from tf_train.results.schema import BASE_SAMPLES, DRIFT_LIKELIHOODS, DRIFT_RESPONSES, IDENTITY, OUTCOMES
from tf_train.results.store import OutcomeStore, stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.tasks.abilities.members import abilities_the_base_lacks
from tf_train.tasks.known_faults import model_kind
from tf_train.tasks.measurements import PreparedTask, prepare_measurements
from tf_train.tasks.measurements.ability import Ability
from tf_train.tasks.outcome_grader import describe_graders
from tf_train.tasks.problem import Task
from tf_train.tasks.protocol import is_plain_by_default
from tf_train.terminal import say, warn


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
        self._config, self.folder, self.tasks, self.model, self._resources = config, run, tasks, model, resources
        self.renderer, settings = Renderer(model.prompting), config.eval
        self._chat_renderer = model.chat_renderer() if model.chat else self.renderer
        self._tasks = [
            prepared
            for task in tasks
            for prepared in prepare_measurements(
                task, settings, config.seed, self._renderer_for(task), resources.engine, resources.dtype
            )
        ]
        self._graders = [each.grader for each in self._tasks if each.store is OUTCOMES]
        stopping_early = [
            each
            for each in self._tasks
            if is_scored_until_decided(settings, each.name, each.task.group)
            if each.name not in scored_whole and not each.not_checked
        ]
        self.subsets = problem_subsets(stopping_early, config.seed)
        self._borrows_template = bool(model.chat) and any(each.protocol.chat_template for each in self._tasks)
        history.check_task_sources(self._tasks, run)
        trajectory = Trajectory(model, settings.allow_pickle, resources.dtype)
        self._plan = SweepPlan(config.checkpoints, run, self._tasks, trajectory, self._chat_renderer)
        self._runner = SweepRunner(self._plan, settings, resources, self.renderer)
        self._untried = [each for each in self._tasks if isinstance(each, Ability)]  # on the base
        self._remarks: list[str] = []
        self._earlier: Mapping[int, Location] = {}  # those that only earlier commands named
        self.was_done = False  # `run` found nothing to compute

    @property
    def failed(self) -> dict[int, Exception]:
        return self._plan.failed

    @property
    def is_partial(self) -> bool:
        return any(subset.size < subset.whole for subset in self.subsets.values())

    @property
    def steps_at_hand(self) -> set[int]:
        return self._checkpoints.keys() - self.failed.keys()

    @property
    def checked_tasks(self) -> list[PreparedTask]:
        return [each for each in self._tasks if not each.not_checked]

    @property
    def _checkpoints(self) -> dict[int, Checkpoint]:
        return self._plan.trajectory.checkpoints

    def incomplete_tasks(self) -> set[str]:
        return self._plan.incomplete_tasks()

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
        config, run, settings, base = self._config, self.folder, self._config.eval, self.model.base
        if base:
            check_same_base(base, run)
        training = OneTraining(config.checkpoints, run, self.model, settings.allow_pickle, watching)
        self._earlier = training.earlier()
        locations = select_steps(dict(sorted((self._earlier | training.named).items())), settings.steps, settings.every)
        self._remarks = list(remarks_on(config.checkpoints))
        if base and 0 in locations:
            self._remarks.append(f"{locations[0]} is left out, because model= is step 0.")
        self._remarks += self._template_remarks()
        for remark in self._remarks:
            warn(remark)
        self._plan.trajectory.read(locations if not watching or run.state.checkpoints else {})
        self.versions = self._read_versions()
        for subset in self.subsets.values():
            subset.resume(run, self._checkpoints.values())
        for prepared in self._tasks:
            if prepared.only_base and not base and 0 not in locations:
                raise UserError(f"{prepared.name} measures drift from the base model. Name that with model=.")
        if self._resources.obstacle and (watching or self.incomplete_tasks()):
            self._resources.checked()
        steps = {*locations, *self._checkpoints}
        if leaving := self.versions.spoiled_steps_remark(steps):
            warn(leaving)
            self._remarks.append(leaving)
        if outdated := self.versions.outdated:
            self.versions.move_on(outdated if watching else self.incomplete_tasks(), steps)

    def begin(self, watching: bool) -> None:
        run, model, settings = self.folder, self.model, self._config.eval
        self._open_run()
        self._record_tasks()
        if model.base:
            template = self._chat_renderer.tokenizer.chat_template
            self._plan.base_cache = BaseCache.open(model.base.fingerprint, template, self._resources, settings)
        if watching:  # from now on, each is read only once it is whole
            self._plan.trajectory = Trajectory(model.as_kept_in(run), settings.allow_pickle, self._resources.dtype)
        self._name_bad()
        self.was_done = not watching

    def run(self, pool: WorkerPool, watching: Watching | None = None) -> None:
        """A checkpoint that cannot be scored ends up in `failed`."""
        watch = Watch(self._config, self.folder, self._plan.trajectory, watching) if watching else None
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

    def keeping_checkpoints(self) -> AbstractContextManager[None]:
        """Meanwhile, those that were downloaded or converted stay, as far as `eval.scratch_gb` allows."""
        return self._runner.keeping_checkpoints()

    def follow_trainer(self, last_kept: int, earlier: Mapping[int, Location]) -> None:
        """In place of `read_checkpoints`, `begin` and `run`, in a trainer's process. `score_saved` follows.

        Results after the step `last_kept` are of a training that was given up. `earlier` lie in another folder.
        There is no cache of the base's results, since the trainer's tensors need not be those of the base's files.
        """
        run, plan = self.folder, self._plan
        stored, failed = dict(stored_weights(run)), run.state.evaluation.sweep.failed
        plan.weights = {step: weights for step, weights in stored.items() if step <= last_kept}
        plan.failed = {step: RunError(cause) for step, cause in failed.items() if 0 < step <= last_kept}
        self._earlier, self._remarks, self._runner.writes_at_the_end = earlier, self._template_remarks(), True
        for remark in self._remarks:
            say(remark)
        self.versions = self._read_versions()
        abandoned = stored.keys() - plan.weights.keys()
        self.versions.move_on(self.versions.outdated, {0, *abandoned})
        self._open_run()
        history.record_rewind(run, last_kept, abandoned)

    def score_saved(self, pool: WorkerPool, location: Location | None) -> None:
        """What the base lacks, and this checkpoint. Those before it are not read again: they may be gone."""
        self._record_tasks()
        steps, trajectory = [0], self._plan.trajectory
        if location and (step := location.step):
            self.failed.pop(step, None)
            trajectory.read({step: location})
            if step in trajectory.bad:
                self._plan.fail(step, UserError(trajectory.bad[step]))
            else:
                steps.append(step)
        self._score(pool, [trajectory.checkpoints[step] for step in steps])

    def raise_if_incomplete(self) -> None:
        if self.failed:
            errors = [error for _, error in sorted(self.failed.items())]
            counted = "1 checkpoint is" if len(errors) == 1 else f"{len(errors)} checkpoints are"
            raise error_type(errors)(f"{counted} not scored. {errors[0]}")
        for grader in self._graders:
            grader.raise_if_failed()

    def _renderer_for(self, task: Task) -> Renderer:
        """A task without a template needs no more than the base's tokenizer."""
        setting, chat = settings_for(self._config.eval, task.name, task.group).chat_template, self._chat_renderer
        return chat if chat.uses_chat(setting, is_plain_by_default(task)) else self.renderer

    def _template_remarks(self) -> list[str]:
        if not (self.model.base and self._borrows_template):
            return []
        remark = f"{self.model.base.name} has no chat template, so step 0 is scored with that of its checkpoints."
        if (own := self.model.chat_tokenizer) and adds_tokens(own, self.model.prompting):
            remark += " The base reads the tokens that they add as plain text."
        return [remark]

    def _read_versions(self) -> EngineVersions:
        return EngineVersions(self._tasks, self._resources, self._plan.runs(), model_kind(self.model.prompting))

    def _open_run(self) -> None:
        OutcomeStore(self.folder).prepare_to_write()
        if self.model.base:
            record_base(self.model.base, self.folder)
        earlier = {step: str(each) for step, each in self._earlier.items()}
        history.update(self.folder, earlier_checkpoints=earlier, remarks=self._remarks)
        for line in describe_graders(self._graders):
            say(line)
        self.versions.announce_spoiled()

    def _record_tasks(self) -> None:
        history.record_tasks(self._tasks, self._config.eval, self.model, self.folder)

    def _record_growth(self, anew: Collection[str] = ()) -> None:
        if self.versions.outdated:
            self.versions.move_on({*anew, *self.incomplete_tasks()}, self.steps_at_hand)
        self._record_tasks()

    def _name_bad(self) -> None:
        for step, message in sorted(self._plan.trajectory.bad.items()):
            self._plan.fail(step, UserError(message))

    def _in_scoring_order(self) -> list[Checkpoint]:
        """Where there are both kinds, full weights come last: vLLM must restart between the two."""
        at_hand = [self._checkpoints[step] for step in sorted(self.steps_at_hand)]
        return sorted(coarse_to_fine(at_hand), key=lambda each: each.step > 0 and not each.adapter)

    def _score(
        self, pool: WorkerPool, checkpoints: Sequence[Checkpoint], watch: Watch | None = None, only: Choice = everything
    ) -> None:
        if (work := self._work(checkpoints, only)).now or watch:
            self.was_done = False
            self._runner.compute(pool, self._engine_spec(), work, watch)

    def _work(self, checkpoints: Sequence[Checkpoint], only: Choice) -> Work:
        """Some of the base's work comes first: the samples that every checkpoint scores, and a try of each ability."""
        plan, abilities = self._plan, [each for each in self._untried if only(0, each)]
        if not (base := self._checkpoints.get(0)):
            return Work(plan.missing(checkpoints, only))

        def plan_rest() -> list[MissingWork]:
            if abilities:
                self._leave_out_lacking(abilities)
            return plan.missing(checkpoints, only)

        samples = plan.missing_base_samples(base, only)
        if not (first := samples + plan.missing_first_problems(base, abilities)):
            return Work(plan_rest())
        expected = plan.missing(checkpoints, only)
        # Its own responses are to the same prompts as its samples, so the two share a batch.
        first += [work for work in expected if work[0] is base and task_of(work).store is DRIFT_RESPONSES]
        expected += samples + [(each, *work[1:]) for work in samples for each in checkpoints]  # which score them
        return Work(first, plan_rest, expected)

    def _leave_out_lacking(self, abilities: Sequence[Ability]) -> None:
        """No checkpoint is asked for an ability that the base hardly has."""
        names = [each.name for each in abilities]
        lacking = abilities_the_base_lacks(OutcomeStore(self.folder).load([*IDENTITY, "correct"], names, [0]))
        for each in abilities:
            self._untried.remove(each)
            if each.name in lacking:
                each.not_checked, each.only_base = lacking[each.name], True
                if not self.subsets.pop(each.name, None):
                    each.problems = each.first_problems
        self._record_tasks()

    def _recheck(self, pool: WorkerPool) -> None:
        if self._config.eval.recheck and self._checkpoints and not self.failed:
            again = RunFolder(self.folder.recheck)
            outdated = self.versions.outdated  # another version's flips would pass for noise
            tasks = [each for each in self._tasks if each.name not in outdated]
            for missing in recheck_rounds(self._checkpoints.values(), tasks, OutcomeStore(again)):
                self._runner.compute(pool, self._engine_spec(), Work(missing), into=again)

    def _engine_spec(self) -> EngineSpec:
        model, resources = self.model, self._resources
        folder = model.base.folder if model.base else self.folder.tokenizer
        tokenizer = model.as_kept_in(self.folder).chat_tokenizer if self._borrows_template else None
        return EngineSpec(resources.engine, folder, resources.dtype, resources.gpus, tokenizer=tokenizer)


def level_engine_versions(sweeps: Collection[Sweep], pool: WorkerPool) -> None:
    """A study's runs are compared, so a task that one of them has moved to the installed engine moves in all."""
    outdated = [sweep.versions.outdated for sweep in sweeps]
    for sweep, own in zip(sweeps, outdated, strict=True):
        if anew := own.difference(set.intersection(*outdated)):
            with sweep.folder.working("eval"):
                sweep.score_more(pool, anew)
