"""`dry_run=true`: print what a command would do, and whether it fits. It needs no GPU, download or writing."""

import os
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from omegaconf import OmegaConf

from tf_train.checkpoints.base_model import folder_without_download, size_without_download
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.locations import locate, remarks_on, source_run
from tf_train.checkpoints.model_size import ModelSize
from tf_train.checkpoints.tokenizer_files import has_tokenizer
from tf_train.checkpoints.trajectory import check_steps, select_steps
from tf_train.config.per_task import settings_for, unlimited
from tf_train.config.schema import HOLDOUT, Config
from tf_train.config.stages import GradingConfig, TrainingConfig
from tf_train.data.sources import DATA_SETS
from tf_train.engines.memory import MemoryEstimate
from tf_train.engines.resources import EngineDefaults, WorkerResources, resources_for_study
from tf_train.errors import UserError
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.pipeline.settings.settle import decided_engine_and_dtype, stored_config
from tf_train.pipeline.study_runs import StudyRun, held_out_by, study_runs
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.tasks.catalog import (
    KNOWN_TASKS,
    HeldOut,
    distinct_sources,
    held_out_of,
    is_single_task,
    load_tasks,
    name_of,
)
from tf_train.tasks.competitions import COMPETITIONS, SAMPLING
from tf_train.tasks.harness.loading import GENERATED
from tf_train.tasks.problem import Measure, Task
from tf_train.terminal import in_units, number_of, printable, step_list, warn
from tf_train.training import verl_config
from tf_train.training.data.examples import check_source, is_on_disk
from tf_train.training.data.study_data import StudyData
from tf_train.training.disk_space import DiskSpace, check_free_space, peak_bytes
from tf_train.training.job import TrainerJob
from tf_train.training.memory import estimate_training
from tf_train.training.optimiser import describe_optimiser
from tf_train.training.origin import Origin, model_and_rank
from tf_train.training.placement import check_can_start, place
from tf_train.training.plan import TrainingPlan, plan_phases
from tf_train.training.preview import RunPreview
from tf_train.training.side_by_side import Demand, share_machine

_NODE_GPUS, _GPU_GB = 8, 80
_USUAL_TOKENS = 2048  # of a prompt and its answer, where the task's own cap is not known without its data


@dataclass(frozen=True)
class _TaskSize:
    name: str
    problems: int
    samples: int  # 0 where nothing is generated
    tokens: int
    how: str


def show_study(config: Config, evaluate: bool) -> None:
    plan = _DryRun(config)
    plan.add_training(evaluate)
    if evaluate:
        plan.add_scoring()
    plan.add_disk()
    plan.show()


def show_sweep(config: Config, names_steps: bool) -> None:
    plan = _DryRun(config)
    plan.add_checkpoints(checks_steps=names_steps and not config.eval.watch)
    plan.add_scoring()
    plan.show()


class _DryRun:
    def __init__(self, config: Config) -> None:
        self._config, self._machine, self._run = config, _planned_machine(config), RunFolder(config.out or "OUT")
        self._defaults = EngineDefaults(*decided_engine_and_dtype(self._run))
        self._lines: list[str] = []
        self._warnings: list[str] = []
        self._jobs: list[TrainerJob] = []
        self._sizes: list[ModelSize | None] = []  # of each run's model
        self._disk_spaces: list[DiskSpace | None] = []
        self._checkpoints, self._at_once = 0, 1
        self._steps: list[int] = []  # of all runs
        self._held_out: HeldOut | None = None  # where those rows are at hand

    @cached_property
    def _tasks_on_disk(self) -> list[Task]:
        config = self._config
        sources = distinct_sources(config.tasks, config.eval)
        on_disk = [
            source for source in sources if self._is_counted(source) and (config.data_dir or source not in KNOWN_TASKS)
        ]
        # The other tasks, and the members of their groups, may have settings of their own.
        unchecked = config.eval.per_task if len(on_disk) < len(sources) else ()
        if not on_disk:
            return []
        return load_tasks(on_disk, config.data_dir, unlimited(config.eval), unchecked, self._held_out or dict)

    def _is_counted(self, source: str) -> bool:
        """The others may need a download."""
        if source == HOLDOUT:
            return self._held_out is not None
        return is_single_task(source)

    def _tasks_for_overlap(self) -> list[Task]:
        return self._tasks_on_disk if self._config.tasks else []

    def show(self) -> None:
        width = shutil.get_terminal_size((120, 24)).columns
        for line in map(printable, self._lines):
            indent = " " * (len(line) - len(line.lstrip()) + 2)
            print(textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False))
        for warning in dict.fromkeys(self._warnings):
            warn(warning)
        if self._jobs and not self._config.plan.verl_config:
            print("Add plan.verl_config=true to see VERL's whole config.")
        for job in self._jobs if self._config.plan.verl_config else ():
            print(f"\n# VERL's config for phase {job.plan.name} of {printable(job.out)}")
            print(OmegaConf.to_yaml(verl_config.build_config(job), resolve=True))

    def add_checkpoints(self, checks_steps: bool) -> None:
        config, run = self._config, self._run
        self._held_out = held_out_of(source_run(config.checkpoints, run) or run)
        located = locate(config.checkpoints, run, config.eval.watch)
        if checks_steps:
            check_steps(config.eval.steps, [*located, *run.state.evaluation.sweep.steps])
        found = select_steps(located, config.eval.steps, config.eval.every)
        self._warnings += remarks_on(config.checkpoints)
        listed = [f"Step {step}: {location}" for step, location in found.items()]
        self._lines += listed if len(listed) <= 8 else [*listed[:3], f"... and {len(listed) - 5} more", *listed[-2:]]
        self._checkpoints = len({0, *found})
        for each in run.runs_inside():
            self._checkpoints += len(saved_steps(each)) + (0 if each.state.training.reuses_outcomes_of else 1)
        self._sizes.append(size_without_download(config.model or next(map(str, found.values()), "")))

    def add_training(self, evaluate: bool) -> None:
        config, machine = self._config, self._machine
        is_watched = evaluate and config.eval.watch
        if is_watched and (concurrent := resources_for_study(config.eval, machine, self._defaults)[1]):
            machine = concurrent.checked().left_for_training()
            self._lines.append(f"While training runs, checkpoints are scored on {concurrent.describe()}.")
        has_tasks = bool(config.tasks or stored_config(self._run).tasks)
        data = StudyData(config.data_dir, lambda: self._tasks_for_overlap() if has_tasks else None)
        plans = plan_phases(TrainingConfig.of(config), Origin.find(config.branch_from, self._run))
        sources = [source for plan in plans if isinstance(plan, TrainingPlan) for source in plan.data]
        for source in sources:
            check_source(source)
        if all(is_on_disk(source, config.data_dir) for source in sources):
            self._held_out = held_out_by(config, self._run, data)
        parts = study_runs(replace(config, out=config.out or "OUT"))
        previews = [_preview(part, data) for part in parts]
        one_at_a_time = evaluate and (config.eval.watch or config.guard.tasks)
        demands = [_demand(*pair) for pair in zip(parts, previews, strict=True) if pair[0].is_repeat]
        sharing = share_machine(demands[:1] if one_at_a_time else demands, machine, config.train.side_by_side)
        for part, preview, share in zip_longest(parts, previews, sharing.shares):
            self._add_run(part, share or machine, preview, in_full=part is parts[0])
        self._at_once = sharing.at_once
        if sharing.at_once > 1:
            self._lines.append(sharing.describe())
        if config.guard.tasks:
            self._lines.append(
                f"The guard scores each checkpoint, and stops at a loss on {', '.join(config.guard.tasks)}."
            )
        check_steps(config.eval.steps, self._steps)

    def _add_run(self, part: StudyRun, machine: Machine, preview: RunPreview, in_full: bool) -> None:
        """A study's other runs mostly repeat the first one's phases, so each gets one line."""
        config, run, origin = TrainingConfig.of(part.config), part.folder, preview.origin
        model, rank = model_and_rank(config, origin)
        folder, size = folder_without_download(model), size_without_download(model)
        plans, lines, device = preview.plans, [], "cpu"
        self._steps += [*(origin.steps if origin else ()), *saved_steps(run)]
        self._steps += [step for plan in plans for step in plan.saved_steps]
        self._warnings += preview.overlap_warnings(self._tasks_for_overlap()) if in_full else []
        renderer = Renderer(folder) if in_full and folder and has_tokenizer(folder) else None
        for plan in plans:
            lines.append(f"  Phase {plan.name}, steps {plan.start + 1} to {plan.end}: {plan.describe()}")
            saved = f"{number_of(len(plan.saved_steps), 'checkpoint')}: {step_list(plan.saved_steps)}"
            if isinstance(plan, TrainingPlan):
                placement, longest = place(plan, machine, config.train), verl_config.token_limit(plan)
                check_can_start(plan, placement, machine)
                job = TrainerJob(str(run.path), plan, placement, {}, str(folder or model), plan.start, longest)
                self._jobs.append(replace(job, loggers=config.train.loggers))
                example, notice = preview.first_example(plan, renderer) if renderer else (None, None)
                self._warnings += [notice] if notice else []
                lines += [f"    {preview.rows_and_epochs(plan)}. {saved}", f"    {describe_optimiser(job)}"]
                lines.append(f"    {self._describe_devices(job, size)}")
                lines += [f"    {example}"] if example else []
                device = placement.device
            else:
                lines.append(f"    {saved}")
        title = f"Run {os.path.relpath(run.path)}: {model}{_describe_size(size)}"
        title += f", from step {origin.step} of {origin.run}" if origin else ""
        phases = (f"{plan.describe()} to step {plan.end}" if part.is_repeat else plan.name for plan in plans)
        self._lines += [title, *lines] if in_full else [f"{title}: {', then '.join(phases)}"]
        if in_full and not any(line.startswith("    First") for line in lines):
            self._lines.append(f"  To see an example as the model will, {_what_an_example_needs(model, renderer)}")
        self._sizes.append(size)
        self._disk_spaces.append(DiskSpace.of(plans, size, device, rank) if size else None)
        self._checkpoints += 0 if part.same_base_as else 1
        self._checkpoints += (len(origin.steps) if origin else 0) + sum(len(plan.saved_steps) for plan in plans)

    def _describe_devices(self, job: TrainerJob, size: ModelSize | None) -> str:
        plan, placement = job.plan, job.placement
        line = f"Trains on {placement.describe()}"
        if plan.method == "grpo":
            rollouts = plan.steps * plan.batch_size * verl_config.rollouts_a_prompt(plan, placement.device)
            line += f", with {rollouts:,} rollouts"
        if placement.device == "cuda" and size and (gpu_bytes := gpu_memory(self._machine)):
            estimates = estimate_training(job, size, gpu_bytes)
            line += f". Memory a GPU: {', '.join(self._checked(each, f'phase {plan.name}: ') for each in estimates)}"
        return line

    def _checked(self, estimate: MemoryEstimate, where: str = "") -> str:
        if not estimate.fits:
            self._warnings.append(where + estimate.warning())
        return estimate.describe()

    def add_scoring(self) -> None:
        config = self._config
        sources = distinct_sources(config.tasks, config.eval)
        tasks = list(_task_sizes(config, filter(self._is_counted, sources), self._tasks_on_disk))
        uncounted = [name_of(source) for source in sources if not self._is_counted(source)]
        generations = self._checkpoints * sum(task.problems * task.samples for task in tasks)
        self._lines.append(
            f"Generations in all: {generations:,}. Tasks, at each of {self._checkpoints} checkpoints with the base:"
        )
        for task in tasks:
            self._lines.append(f"  {task.name}: {task.problems:,} problems, {task.how}")
        if uncounted:
            self._lines.append(f"  {', '.join(uncounted)}: not counted, since that may need a download")
        try:
            self._add_scoring_devices(max((task.tokens for task in tasks), default=_USUAL_TOKENS))
        except UserError as error:  # the plan may be meant for another machine
            self._warnings.append(f"{error} To plan for another machine, add plan.gpus=8.")

    def _add_scoring_devices(self, longest: int) -> None:
        config, resources = self._config, WorkerResources.of(self._config.eval, self._machine, self._defaults)
        if config.eval.watch and self._jobs:
            resources = resources_for_study(config.eval, self._machine, self._defaults)[0]
        line = f"Scores on {resources.checked().describe()}"
        largest = max(filter(None, self._sizes), key=lambda size: size.weights, default=None)
        if estimate := resources.estimate(largest, longest, "eval.gpus_per_worker"):
            line += f". Memory a GPU: {self._checked(estimate)}"
        self._lines.append(line)
        scorers = Scorers(GradingConfig.of(config), self._machine)
        scorers.check()
        self._lines += scorers.describe()

    def add_disk(self) -> None:
        if not (known := [each for each in self._disk_spaces if each]):
            self._lines.append("Disk and memory: unknown until the model is downloaded.")
            return
        checkpoints, peak = sum(each.checkpoints for each in known), peak_bytes(known, self._at_once)
        unknown = ", without the models of unknown size" if len(known) < len(self._disk_spaces) else ""
        self._lines.append(
            f"Disk: {in_units(checkpoints)} of checkpoints, and {in_units(peak)} at the peak with the trainer's "
            f"state{unknown}. Outcomes and downloads come on top."
        )
        try:
            check_free_space(peak, self._run)
        except UserError as error:
            self._warnings.append(str(error))


def _preview(part: StudyRun, data: StudyData) -> RunPreview:
    return RunPreview(
        TrainingConfig.of(part.config), Origin.find(part.config.branch_from, part.folder), part.folder, data
    )


def _demand(part: StudyRun, preview: RunPreview) -> Demand:
    model, _ = model_and_rank(TrainingConfig.of(part.config), preview.origin)
    plans = [plan for plan in preview.plans if isinstance(plan, TrainingPlan)]
    return Demand(plans, part.config.train, size_without_download(model))


def _planned_machine(config: Config) -> Machine:
    """This one, unless the command plans for a GPU node from elsewhere."""
    here, asked = Machine.here(), config.plan
    if not (asked.gpus or asked.gpu_gb or asked.nodes > 1 or (config.train.device == "cuda" and not here.gpus)):
        return here
    gpus = asked.gpus or here.gpus or max(_NODE_GPUS, config.train.processes or 0)
    each = int(asked.gpu_gb * 2**30) if asked.gpu_gb else gpu_memory(here) or _GPU_GB << 30
    return replace(here, gpus=gpus, nodes=asked.nodes, planned_gpu_bytes=each)


def _describe_size(size: ModelSize | None) -> str:
    if size is None:
        return ""
    count = f"{size.weights / 1e9:.3g}B" if size.weights >= 1e9 else f"{size.weights / 1e6:.3g}M"
    return f" ({count} weights{'' if size.exact else ', going by its name'})"


def _what_an_example_needs(model: str, renderer: Renderer | None) -> str:
    if renderer:
        return "put the data in data_dir=."
    return f"have its data on disk, and its tokenizer: hf download {model} --exclude '*.safetensors' --exclude '*.bin'"


def _task_sizes(config: Config, sources: Iterable[str], on_disk: list[Task]) -> Iterator[_TaskSize]:
    for source in sources:
        if source in KNOWN_TASKS and not config.data_dir:
            generated = source in (*GENERATED, *COMPETITIONS)
            yield _task_size(config, source, DATA_SETS[source].test_rows, generated, Measure.ACCURACY)
        for task in (each for each in on_disk if each.source == source):
            yield _task_size(config, task.name, len(task.problems), not task.multiple_choice, task.measures)


def _task_size(config: Config, name: str, problems: int, generated: bool, measures: Measure) -> _TaskSize:
    settings, samples, ways = settings_for(config.eval, name), 0, []
    if Measure.ACCURACY in measures:
        samples = settings.samples if generated else 0
        ways.append(f"{samples} generated for each" if generated else "multiple choice")
    if measures & (Measure.LIKELIHOOD | Measure.DOCUMENTS):
        ways.append("scored by likelihood")
    if Measure.BEHAVIOUR in measures:
        samples = 1
        ways.append("a short response to each")
    if Measure.KL in measures:
        ways.append("KL from the base")
    if settings.until_decided and measures & (Measure.ACCURACY | Measure.LIKELIHOOD | Measure.DOCUMENTS):
        ways.append("only until its verdicts are decided")
    cap = settings.max_tokens or (SAMPLING.max_tokens if name in COMPETITIONS else None)
    tokens = _USUAL_TOKENS + cap if cap and generated else _USUAL_TOKENS
    return _TaskSize(name, min(problems, settings.limit or problems), samples, tokens, ", and ".join(ways))
