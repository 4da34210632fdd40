"""Train one run of a study: check everything first, then do the phases that are not done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel, check_architecture, check_same_base, record_base, resolve_base
from tf_train.checkpoints.checkpoint import MANIFEST, is_misstated, saved_steps, step_folder
from tf_train.checkpoints.locations import Location
from tf_train.checkpoints.model_size import ModelSize
from tf_train.config.checks import require
from tf_train.config.stages import TrainingConfig
from tf_train.data.json_file import read_json, read_json_if_present
from tf_train.errors import UserError
from tf_train.grading.user_function import absolute_function
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import Overlap, TrainingState
from tf_train.runtime import stop_request
from tf_train.runtime.extras import require_training
from tf_train.runtime.lease import Lease
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory, preflight, training_needs
from tf_train.tasks.problem import Task
from tf_train.terminal import listed, say, step_list, warn
from tf_train.training import checkpoint_commit
from tf_train.training.algorithms import overridden
from tf_train.training.data.overlap import overlap_warning
from tf_train.training.data.overlap_record import overlaps_before_training
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.replay import DrawnRows
from tf_train.training.data.schedule import Schedule
from tf_train.training.data.study_data import StudyData
from tf_train.training.disk_space import DiskSpace, has_large_state
from tf_train.training.identity import continued_records
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.memory import estimate_training
from tf_train.training.origin import Origin
from tf_train.training.phase import Supervisor, one_thread_at_a_time, resume_step, train_phase
from tf_train.training.placement import check_can_start, place
from tf_train.training.plan import BlendPlan, PhasePlan, TrainingPlan
from tf_train.training.rollout_gap import key_that_hides_gap
from tf_train.training.side_by_side import Demand


def check_trainable(base: BaseModel) -> None:
    check_architecture(base)
    if read_json(base.folder / "config.json").get("quantization_config"):
        raise UserError(
            f"model={base.name} is quantized, and training needs floating-point weights. Save a dequantized copy, "
            "and set model= to that. For gpt-oss, load it with quantization_config=Mxfp4Config(dequantize=True)."
        )


class RunTrainer:
    """Building one reads the data and compares it with what the run holds, which needs no model.

    Then `place` and `tokenise`, and holding the run's "train" lock: `check_unchanged`, which may still refuse, and
    `train`.
    """

    def __init__(
        self,
        config: TrainingConfig,
        run: RunFolder,
        data: StudyData,
        same_base_as: RunFolder | None = None,
        is_stopped: bool = False,
        repaired: Location | None = None,
    ) -> None:
        """The outcomes that the run `same_base_as` has for the base model serve here too.

        A run that `is_stopped`, by a guard that still applies, has nothing left to train. A repair takes over
        only the `repaired` checkpoint, and none before it.
        """
        self.run, self._same_base_as, self._is_stopped = run, same_base_as, is_stopped
        self.supervisor: Supervisor | None = None
        self.gpu_ids: list[str] = []
        self.sweep_dtype: Callable[[], str] = lambda: "float32"  # which only blends depend on
        self.graders: dict[str, str] = {}  # the functions that grade tasks, by task
        self._is_repair = bool(repaired or run.state.training.repaired_step)
        origin = Origin.find(config, self.run, repaired)
        self.origin = replace(origin, steps=[origin.step], is_repaired=True) if origin and self._is_repair else origin
        # A branch has its origin's base model and adapter.
        model = require(config.model or (origin.base.name if origin else None), "model", "Qwen/Qwen2.5-7B")
        self.lora_rank = origin.lora_rank if origin else config.train.lora_rank
        self.config = replace(config, model=model)
        self.plans, self.data = data.plan(self.config, self.origin, run)
        self._study_data = data
        self.records = [self.data.get(plan.name, plan).record() for plan in self.plans]
        if all(data.can_read(plan.data) for plan in self.plans):
            continued_records(self.records, self.origin, self.run)
        if self._left_to_train():
            require_training()
        self.placements: dict[str, Placement] = {}
        self._schedules: dict[str, Schedule] = {}
        self._overlaps: list[Overlap] = run.state.training.overlap

    def find_base(self) -> BaseModel:
        base = resolve_base(str(self.config.model), self.run, self.origin.base if self.origin else None)
        if self.origin and self.origin.base.fingerprint not in (None, base.fingerprint):
            raise UserError(f"branch_from descends from {self.origin.base.name}, not from model={base.name}.")
        check_trainable(base)
        if self.origin:
            self.origin.check_fits(base, self.run)
        return base

    def is_done(self) -> bool:
        return not self._unfinished()

    def planned_steps(self) -> list[int]:
        inherited = self.origin.steps if self.origin else ()
        return [*inherited, *saved_steps(self.run), *(step for plan in self.plans for step in plan.saved_steps)]

    @property
    def first_step(self) -> int:
        """The step whose weights the run starts from."""
        return self.plans[0].start

    @property
    def highest_rank(self) -> int:
        """Of the adapters that it saves."""
        return self.lora_rank * max(each.adapters if isinstance(each, BlendPlan) else 1 for each in self.plans)

    def trained_steps(self) -> list[int]:
        """Its own checkpoints, without blends."""
        return [step for plan in self.plans if isinstance(plan, TrainingPlan) for step in plan.saved_steps]

    def drawing_phases(self) -> list[PhaseData]:
        """Those that need responses of the original model."""
        return [self.data[plan.name] for plan in self._left_to_train() if plan.replay or plan.anchor]

    def demand(self, size: ModelSize | None) -> Demand:
        plans, state = self._left_to_train(), checkpoint_commit.read_state(self.run)
        resumes_with = state.processes if state and plans and state.step > plans[0].start else None
        longest = {plan.name: self.data[plan.name].expected_longest for plan in plans if plan.name in self.data}
        return Demand(plans, self.config.train, size, resumes_with, longest)

    def files_read_by_workers(self) -> list[Path]:
        return [data.reward.path for data in self.data.values() if data.reward]

    def place(self, machine: Machine) -> None:
        for plan in self._left_to_train():
            preflight(machine, training_needs(machine, self.config.train, plan.method, plan.verl))
            self.placements[plan.name] = place(plan, machine, self.config.train)
            check_can_start(plan, self.placements[plan.name], machine)
            if changed := [f"{key}={plan.verl[key]}" for key in overridden(plan.algorithm, plan.verl)]:
                warn(f"phase {plan.name} is not {plan.algorithm} as published: train.verl.grpo sets {listed(changed)}.")

    def tokenise(self, base: BaseModel, renderer: Renderer, machine: Machine, drawn: Mapping[str, DrawnRows]) -> None:
        """`drawn` has the rows of each of the `drawing_phases`."""
        for plan in self._left_to_train():
            self._schedules[plan.name] = Schedule.of(self.data[plan.name], renderer, drawn.get(plan.name))
            self._warn_of_memory(plan, base, machine)
            if plan.kl_reference not in (None, plan.parent):
                warn(f"phase {plan.name}: with LoRA, GRPO's KL reference is the base model, not step {plan.parent}.")
            if key := key_that_hides_gap(plan):
                warn(f"phase {plan.name}: with {key}={plan.verl[key]}, rollouts are not checked against the trainer.")
        notices = (schedule.end_of_turn_notice() for schedule in self._schedules.values())
        for notice in dict.fromkeys(filter(None, notices)):
            warn(notice)

    def _warn_of_memory(self, plan: TrainingPlan, base: BaseModel, machine: Machine) -> None:
        """Only a warning: an estimate may be too high."""
        schedule, placement = self._schedules[plan.name], self.placements[plan.name]
        if placement.device == "cuda" and (gpu_bytes := gpu_memory(machine)):
            job = TrainerJob(str(self.run.path), plan, placement, {}, str(base.folder), plan.start, schedule.longest)
            for estimate in estimate_training(job, ModelSize.of_folder(base.folder), gpu_bytes):
                if not estimate.fits:
                    warn(f"phase {plan.name}: {estimate.warning()}")

    def find_overlaps(self, tasks: Sequence[Task]) -> list[str]:
        """Returns a warning for each that is new, or is about to be trained on."""
        stored, unfinished = self.run.state.training.overlap, {plan.name for plan in self._unfinished()}
        earlier = [
            phase for phase in (self.origin.phases if self.origin else ()) if self._study_data.can_read(phase.data)
        ]
        own = {name: data.examples.values() for name, data in self.data.items()}
        self._overlaps = overlaps_before_training(self.run, self.records, own, earlier, tasks, self.config.data_dir)
        # A repair is meant to train on the rows of earlier phases.
        found = (each for each in self._overlaps if each.rows and (each.task or not self._is_repair))
        return [overlap_warning(each) for each in found if each.phase in unfinished or each not in stored]

    def disk_space(self, size: ModelSize, machine: Machine) -> DiskSpace:
        """The disk that the unfinished phases need."""
        if self._is_stopped:
            return DiskSpace(0, 0)
        device = self.config.train.device or ("cuda" if machine.gpus else "cpu")
        disk_space = DiskSpace.of(self.plans, size, device, self.lora_rank, checkpoint_commit.last_step(self.run))
        copied = self.origin.bytes_to_copy(self.run, size) if self.origin else 0
        return replace(disk_space, checkpoints=disk_space.checkpoints + copied)

    def bytes_of_state(self) -> int:
        """What an unfinished run's state takes now, and gives back when it is replaced."""
        files = self.run.trainer.glob("*/global_step_*/**/*") if self._left_to_train() else ()
        return sum(path.stat().st_size for path in files)

    def check_unchanged(self, base: BaseModel) -> None:
        """Another command may have written here since we looked."""
        check_same_base(base, self.run)
        continued_records(self.records, self.origin, self.run)

    def train(self, base: BaseModel, lock: int) -> None:
        run = self.run
        self._record_start(base)
        if self.origin:
            self.origin.adopt(run, base)
        checkpoint_commit.recover(run)
        if not self._unfinished() and not self._is_stopped:
            say(f"Training is already done, to step {self.plans[-1].saved_steps[-1]}.")
        self._replace_misstated_blends(base)
        for plan in self._unfinished():
            stop_request.honour()
            self._check_starting_weights(plan)
            if isinstance(plan, BlendPlan):
                steps = f"steps {plan.start + 1} to {plan.end}" if plan.steps > 1 else f"step {plan.end}"
                say(f"Blending {plan.name}: {plan.describe()}, as {steps}.")
                self._blend(plan, self._unwritten(plan), base)
                if plan.search == "open":
                    return
            else:
                while checkpoint_commit.last_step(run) < plan.end:
                    if self.supervisor and not self.supervisor.may_start():
                        return
                    train_phase(self._job(plan, base), self._schedules[plan.name], lock, self.supervisor)

    def open_search(self) -> BlendPlan | None:
        """`train` stops at such a phase, since it needs scores."""
        plan = next(iter(self._unfinished()), None)
        return plan if isinstance(plan, BlendPlan) and plan.search == "open" else None

    def continue_search(self, weight: float | None, base: BaseModel) -> None:
        """Write the open search's next blend, or with None end it."""
        before = self.open_search()
        assert before
        plan = replace(before, weights=[*before.weights, weight]) if weight else replace(before, search="ended")
        place, training = self.plans.index(before), self.run.state.training
        self.plans[place], self.records[place] = plan, plan.record()
        trained = [plan.record() if each.name == plan.name else each for each in training.trained]
        self.run.save_training(replace(training, trained=trained))
        if weight:
            say(f"Trying a blend of {weight:g}, as step {plan.start + len(plan.weights)}.")
            self._blend(plan, self._unwritten(plan), base)

    def _unwritten(self, plan: BlendPlan) -> list[int]:
        chosen = plan.saved_steps[: len(plan.weights)] if plan.search else plan.saved_steps
        return [step for step in chosen if step > checkpoint_commit.last_step(self.run)]

    def _unfinished(self) -> list[PhasePlan]:
        reached = checkpoint_commit.last_step(self.run)
        unfinished = [plan for plan in self.plans if plan.saved_steps[-1] > reached or plan.search == "open"]
        return [] if self._is_stopped else unfinished

    def _left_to_train(self) -> list[TrainingPlan]:
        return [plan for plan in self._unfinished() if isinstance(plan, TrainingPlan)]

    def _record_start(self, base: BaseModel) -> None:
        run, origin = self.run, self.origin
        if self.is_done():  # a data file may have moved, but the record says what was trained on
            self._study_data.holdout.write(run, only_new=True)
            return run.save_training(replace(run.state.training, overlap=self._overlaps))
        record_base(base, run)
        self._study_data.holdout.write(run)
        related = self._same_base_as or (RunFolder(origin.run) if origin and not origin.is_outside else None)
        training = TrainingState(
            origin=origin.record() if origin else None,
            reuses_outcomes_of=str(related.path) if related else None,
            trained=continued_records(self.records, origin, run),
            overlap=self._overlaps,
        )
        return run.save_training(training)

    def _check_starting_weights(self, plan: PhasePlan) -> None:
        for step in (plan.parent, plan.toward, *plan.averaged):
            if step and not (step_folder(self.run, step) / MANIFEST).exists():
                raise UserError(f"phase {plan.name} needs {step_folder(self.run, step)}, which is gone.")

    def _replace_misstated_blends(self, base: BaseModel) -> None:
        """Of all that the run records, since this command may name only the first of its phases."""
        for plan in (BlendPlan.of(each) for each in self.run.state.training.trained if each.method == "blend"):
            manifests = {n: read_json_if_present(step_folder(self.run, n) / MANIFEST) for n in plan.saved_steps}
            if not (steps := [n for n, manifest in manifests.items() if is_misstated(manifest, self.sweep_dtype())]):
                continue
            fault = f"in {self.sweep_dtype()}, the blends at steps {step_list(steps)} do not have their stated weights"
            try:
                self._check_starting_weights(plan)
            except UserError as error:
                warn(f"{fault}, and cannot be written again: {error} They are not scored or exported.")
            else:
                say(f"Blending {plan.name} again: {fault}. The next sweep scores the new ones.")
                self._blend(plan, steps, base)

    def _blend(self, plan: BlendPlan, steps: Sequence[int], base: BaseModel) -> None:
        with one_thread_at_a_time:
            from tf_train.training.blend import write_blend

            for step in steps:
                stop_request.honour()
                write_blend(plan, step, base, self.run, self.sweep_dtype())

    def _job(self, plan: TrainingPlan, base: BaseModel) -> TrainerJob:
        schedule, placement, train = self._schedules[plan.name], self.placements[plan.name], self.config.train
        looks = self.supervisor.looks_at if self.supervisor else ()
        reward = plan.reward and absolute_function(plan.reward)
        return TrainerJob(
            out=str(self.run.path),
            plan=plan,
            placement=placement,
            base=asdict(base.record()),
            base_folder=str(base.folder),
            resume_step=resume_step(plan, placement, self.run),
            longest_row=schedule.longest,
            chat=schedule.chat,
            stop_tokens=list(schedule.renderer.stop_tokens(schedule.chat)),
            state_minutes=train.state_minutes,
            has_large_state=has_large_state(ModelSize.of_folder(base.folder), plan.lora_rank),
            loggers=train.loggers,
            working_folder=str(Path.cwd()),
            lease_token=Lease(self.run.path, "train").token(),
            gpu_ids=self.gpu_ids,
            waits_at=[step for step in plan.saved_steps[:-1] if step in looks],
            reward_grades=[task for task, grader in self.graders.items() if grader == reward],
        )
