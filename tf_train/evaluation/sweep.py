"""Score every checkpoint of a run on every task, computing only what the store lacks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tf_train.config.schema import Config
from tf_train.engines.interface import EngineSpec
from tf_train.errors import RunError, UserError
from tf_train.evaluation import history
from tf_train.evaluation.exam import Exam
from tf_train.evaluation.plan import Plan
from tf_train.evaluation.recheck import recheck_rounds
from tf_train.evaluation.recorder import Recorder
from tf_train.evaluation.subject import Subject
from tf_train.evaluation.watch import Watch, Watching
from tf_train.evaluation.workers.crew import Crew
from tf_train.evaluation.workers.dispatch import Dispatcher
from tf_train.evaluation.workers.scratch import Scratch
from tf_train.evaluation.workers.shards import Lack
from tf_train.evaluation.workers.staffing import Staffing
from tf_train.prompting.renderer import Renderer
from tf_train.results.store import OutcomeStore
from tf_train.run_folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.tasks.problem import Task
from tf_train.tasks.protocol import is_scored
from tf_train.terminal import number_of, progress, say, warn
from tf_train.trajectory.base_model import check_same_base
from tf_train.trajectory.checkpoint import Checkpoint
from tf_train.trajectory.locations import left_out, locate, source_run
from tf_train.trajectory.model_size import ModelSize
from tf_train.trajectory.trajectory import Trajectory, coarse_to_fine, pick


class Sweep:
    """Building one checks its settings, so `run` does that before it trains."""

    def __init__(
        self, config: Config, run: RunFolder, tasks: Sequence[Task], subject: Subject, staffing: Staffing
    ) -> None:
        self._config, self._run, self._subject, settings = config, run, subject, config.eval
        self.renderer, self._store = Renderer(subject.prompting), OutcomeStore(run)
        self._exams = [Exam(t, settings, config.seed, self.renderer, staffing.engine, staffing.dtype) for t in tasks]
        history.check_task_sources(self._exams, run)
        self._base_folder = subject.base.folder if subject.base else run.tokenizer
        self._weights: dict[int, str] = {}  # of each step that has been read
        self.failed: dict[int, Exception] = {}

    def compare_prompts(self, phases: Sequence[dict[str, Any]]) -> None:
        trained = {self.renderer.uses_chat(p["chat_template"], False) for p in phases if p["method"] != "blend"}
        scored = {exam.protocol.chat_template is not None for exam in self._exams if not is_scored(exam.task)}
        if trained and scored - trained:
            how = "with" if True in scored else "without"
            warn(
                f"answers are generated {how} the chat template, which is not how the model is trained. "
                "Set train.chat_template and eval.chat_template alike, unless you mean that."
            )

    def run(self, crew: Crew, watching: Watching | None = None) -> None:
        """A checkpoint that cannot be scored ends up in `failed`."""
        config, run, subject, settings = self._config, self._run, self._subject, self._config.eval
        locations = pick(locate(config.checkpoints, run, bool(watching)), settings.steps, settings.every)
        for folder in left_out(config.checkpoints):
            warn(f"{folder} is left out, because nothing says its step. To add it: 'checkpoints={{10:a,20:b}}'.")
        trajectory = Trajectory(subject.base, subject.prompting, settings.allow_pickle)
        with run.working("eval"):
            if subject.base:
                check_same_base(subject.base, run)
            trajectory.read(locations if not watching or run.record().get("checkpoints") else {})
            history.check_one_lineage(config, trajectory.checkpoints, run)
            self._store.upgrade()
            history.record_start(config, self._exams, subject, run)
            if watching:  # from now on, each is read only once it is whole
                trajectory = Trajectory(subject.base, self._base_folder, settings.allow_pickle)
            self._name_bad(trajectory)
            # Where there are both kinds, full weights come last: vLLM must restart between the two.
            order = sorted(coarse_to_fine(trajectory.checkpoints.values()), key=lambda c: c.step > 0 and not c.adapter)
            lacks = self._plan(order)
            if watching:
                self._compute(lacks, crew, Watch(config, run, trajectory, watching))
                self._name_bad(trajectory)
            elif lacks:
                self._compute(lacks, crew, None)
            elif not self.failed:
                say("Evaluation is already done: nothing is missing.")
            if settings.recheck and trajectory.checkpoints and not self.failed:
                again = OutcomeStore(RunFolder(run.recheck))
                for lacks in recheck_rounds(list(trajectory.checkpoints.values()), self._exams, again):
                    self._compute(lacks, crew, None, again)

    def raise_if_incomplete(self) -> None:
        if self.failed:
            errors, more = [error for _, error in sorted(self.failed.items())], len(self.failed) - 1
            kind = UserError if all(isinstance(error, UserError) for error in errors) else RunError
            raise kind(f"{'1 checkpoint is' if not more else f'{more + 1} checkpoints are'} not scored. {errors[0]}")
        for exam in self._exams:
            exam.marker.raise_if_failed()

    def _name_bad(self, trajectory: Trajectory) -> None:
        for step, message in sorted(trajectory.bad.items()):
            self._fail(step, UserError(message))

    def _fail(self, step: int, error: Exception) -> None:
        warn(f"step {step} is not scored: {error}")
        self.failed[step] = error
        history.record_steps(self._run, self._weights, self.failed)

    def _plan(self, checkpoints: Sequence[Checkpoint]) -> list[Lack]:
        run = self._run
        self._weights |= {checkpoint.step: checkpoint.weights for checkpoint in checkpoints}
        history.record_steps(run, self._weights, self.failed)
        abandoned = dict.fromkeys(history.abandoned_steps(self._config, self._weights, run), "")
        plan = Plan(checkpoints, abandoned | self._weights, self._exams, self._store)
        if stale := plan.set_aside_stale():
            say(f"{stale:,} outcomes do not match these settings, weights or answers. Moved to {run.superseded}.")
        source, named = source_run(self._config.checkpoints, run), run.record().get("reuses_outcomes_of")
        related = RunFolder(named) if named else source if source and source.path != run.path else None
        if restored := plan.restore(OutcomeStore(related) if related else None):
            say(f"{restored:,} stored responses are used again, graded anew.")
        return plan.missing()

    def _compute(self, lacks: list[Lack], crew: Crew, watch: Watch | None, store: OutcomeStore | None = None) -> None:
        run, settings, staffing, log = self._run, self._config.eval, crew.staffing, self._run.log("eval.log")
        crew.assemble()
        spec = EngineSpec(staffing.engine, self._base_folder, staffing.dtype, staffing.gpus)
        if spec.name == "vllm":
            spec = replace(spec, longest=max(exam.longest() for exam in self._exams), options=settings.vllm)
        if staffing.gpus:
            size, longest = ModelSize.of_folder(self._base_folder), max(exam.longest() for exam in self._exams)
            if (estimate := staffing.estimate(size, longest, "eval.gpus_per_worker")) and not estimate.fits:
                warn(estimate.warning())
        total, steps = sum(len(slots) for *_, slots in lacks), len({checkpoint.step for checkpoint, *_ in lacks})
        what = "checkpoints as they appear" if watch else f"{total:,} outcomes at {number_of(steps, 'checkpoint')}"
        say(f"Scoring {what} with {spec.name} in {spec.dtype}. Log: {log}")
        with (
            Scratch(run.scratch, settings.scratch_gb * 1e9, staffing.workers + 2, spec.dtype) as scratch,
            Recorder(store or self._store) as recorder,
            progress("eval", total) as update,
        ):
            dispatcher = Dispatcher(crew, spec, scratch, recorder.add, log, settings.stall_minutes, self._fail)
            dispatcher.add(lacks)
            while dispatcher.busy or (watch and not watch.over):
                stop_request.honour()
                if watch and (news := watch.news()):
                    self._take_in(news, dispatcher, recorder)
                done, unfinished = dispatcher.done, len(dispatcher.queue.unfinished)
                dispatcher.turn()
                recorder.tick()
                if dispatcher.done > done:
                    left = number_of(len(dispatcher.queue.unfinished), "checkpoint")
                    update(dispatcher.done, f"{left} to go", dispatcher.total)
                if watch and len(dispatcher.queue.unfinished) < unfinished:
                    recorder.when_stored(watch.announce)

    def _take_in(self, checkpoints: Sequence[Checkpoint], dispatcher: Dispatcher, recorder: Recorder) -> None:
        """Oldest first: those are the ones that a trainer deletes."""
        for checkpoint in checkpoints:
            dispatcher.drop(checkpoint.step)
            self.failed.pop(checkpoint.step, None)
        recorder.catch_up()
        dispatcher.add(self._plan(checkpoints))
