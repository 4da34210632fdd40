"""`dry_run=true`: print what a prepared command would do. What does not fit this machine is only warned of."""

import os
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from omegaconf import OmegaConf

from tf_train.checkpoints.base_model import folder_without_download, size_without_download
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.locations import Location, remarks_on
from tf_train.checkpoints.model_size import ModelSize
from tf_train.checkpoints.tokenizer_files import chat_template, has_tokenizer
from tf_train.checkpoints.trajectory import select_steps
from tf_train.config.arguments import shell_word
from tf_train.config.per_task import is_scored_until_decided, settings_for
from tf_train.config.schema import ABILITY_TASKS, Config
from tf_train.data.sources import DATA_SETS
from tf_train.engines.memory import MemoryEstimate
from tf_train.errors import UserError
from tf_train.pipeline.prepared_study import PreparedRun, PreparedStudy
from tf_train.pipeline.scoring import Scoring
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import gpu_memory
from tf_train.tasks.catalog import KNOWN_TASKS, distinct_sources, name_of
from tf_train.tasks.competitions import COMPETITIONS, SAMPLING
from tf_train.tasks.harness.loading import GENERATED
from tf_train.tasks.problem import Measure
from tf_train.tasks.protocol import THOUGHT_TOKENS
from tf_train.terminal import in_units, number_of, printable, step_list, warn
from tf_train.training import verl_config
from tf_train.training.disk_space import check_free_space
from tf_train.training.job import TrainerJob
from tf_train.training.memory import estimate_training
from tf_train.training.optimiser import describe_algorithm, describe_optimiser
from tf_train.training.placement import place
from tf_train.training.plan import TrainingPlan
from tf_train.training.preview import first_example, rows_and_epochs

_USUAL_TOKENS = 2048  # of a prompt and its answer, where the task's own cap is not known without its data


def show_sweep(config: Config, run: RunFolder, locations: Mapping[int, Location], scoring: Scoring) -> None:
    found = select_steps(locations, config.eval.steps, config.eval.every)
    for remark in remarks_on(config.checkpoints):
        warn(remark)
    listed = [f"Step {step}: {location}" for step, location in found.items()]
    _print(listed if len(listed) <= 8 else [*listed[:3], f"... and {len(listed) - 5} more", *listed[-2:]])
    checkpoints = len({0, *found})
    for each in run.runs_inside():
        checkpoints += len(saved_steps(each)) + (0 if each.state.training.reuses_outcomes_of else 1)
    model = config.model or next(map(str, found.values()), "")
    _print(_scoring(config, scoring, checkpoints, [size_without_download(model)], _room_to_think(model)))


def show_study(study: PreparedStudy) -> None:
    config, scoring, jobs = study.settings.config, study.scoring, list[TrainerJob]()
    if scoring and scoring.concurrent:
        _print([f"While training runs, checkpoints are scored on {scoring.concurrent.describe()}."])
    for run, share in study.shares():
        jobs += (own := _jobs(run, share))
        _print(_run(study, run, {job.plan.name: job for job in own}))
    if (sharing := study.batches[0].sharing).at_once > 1:
        _print([sharing.describe()])
    if config.guard.tasks:
        _print([f"The guard scores each checkpoint, and stops at a loss on {', '.join(config.guard.tasks)}."])
    if scoring:
        checkpoints = sum(len({*run.trainer.planned_steps()}) + (not run.part.same_base_as) for run in study.runs)
        room = max(map(_room_to_think, {run.base.name for run in study.runs}))
        _print(_scoring(config, scoring, checkpoints, [run.size for run in study.runs], room))
    _print([_disk(study)])
    if jobs and not config.plan.verl_config:
        print("Add plan.verl_config=true to see VERL's whole config.")
    for job in jobs if config.plan.verl_config else ():
        print(f"\n# VERL's config for phase {job.plan.name} of {printable(job.out)}")
        print(OmegaConf.to_yaml(verl_config.build_config(job), resolve=True))


def _print(lines: Iterable[str]) -> None:
    width = shutil.get_terminal_size((120, 24)).columns
    for line in map(printable, lines):
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        filled = textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
        print(line if line.endswith("`") else filled)  # a command could not be pasted from two lines


def _jobs(run: PreparedRun, machine: Machine) -> list[TrainerJob]:
    """Also of phases that are done, and with rows as long as they may be."""
    trainer, train, folder, jobs = run.trainer, run.config.train, run.base.folder, []
    for plan in (each for each in trainer.plans if isinstance(each, TrainingPlan)):
        placement = trainer.placements.get(plan.name) or place(plan, machine, train)
        longest = usual = verl_config.expected_longest(plan)
        if plan.name in trainer.data and (longest := trainer.data[plan.name].expected_longest) > usual:
            longest = min(longest, Renderer(folder).context_length) if has_tokenizer(folder) else longest
        job = TrainerJob(str(run.folder.path), plan, placement, {}, str(run.base.folder), plan.start, longest)
        jobs.append(replace(job, loggers=train.loggers))
    return jobs


def _run(study: PreparedStudy, run: PreparedRun, jobs: Mapping[str, TrainerJob]) -> Iterator[str]:
    """A study's other runs mostly repeat the first one's phases, so each gets one line."""
    trainer, origin, folder = run.trainer, run.trainer.origin, run.base.folder
    devices = {name: _devices(job, run.size, study.machine) for name, job in jobs.items()}
    title = f"Run {os.path.relpath(run.folder.path)}: {run.base.name}{_describe_size(run.size)}"
    title += f", from step {origin.step} of {origin.run}" if origin else ""
    if run is not study.runs[0]:
        phases = (
            f"{plan.describe()} to step {plan.end}" if run.part.is_repeat else plan.name for plan in trainer.plans
        )
        yield f"{title}: {', then '.join(phases)}"
        return
    yield title
    renderer = Renderer(folder) if has_tokenizer(folder) else None
    for plan in trainer.plans:
        yield f"  Phase {plan.name}, steps {plan.start + 1} to {plan.end}: {plan.describe()}"
        saved = f"{number_of(len(plan.saved_steps), 'checkpoint')}: {step_list(plan.saved_steps)}"
        if not isinstance(plan, TrainingPlan):
            yield f"    {saved}"
            continue
        data = trainer.data.get(plan.name)
        rows = {name: len(own) for name, own in data.examples.items()} if data else study.data.expected_rows(plan)
        yield f"    {rows_and_epochs(plan, rows)}. {saved}"
        if plan.method == "grpo":
            yield f"    {describe_algorithm(jobs[plan.name])}"
        yield f"    {describe_optimiser(jobs[plan.name])}"
        yield f"    {devices[plan.name]}"
        if renderer and data and plan.data:
            yield f"    {first_example(data, renderer)}"
    if not renderer:
        download = f"hf download {shell_word(run.base.name)} --exclude '*.safetensors' --exclude '*.bin'"
        yield "  To see an example as the model will, have its data on disk, and its tokenizer:"
        yield f"    `{download}`"
    elif not trainer.data:
        yield "  To see an example as the model will, put the data in data_dir=."


def _devices(job: TrainerJob, size: ModelSize | None, machine: Machine) -> str:
    plan, placement = job.plan, job.placement
    line = f"Trains on {placement.describe()}"
    if plan.method == "grpo":
        rollouts = plan.steps * plan.batch_size * verl_config.rollouts_a_prompt(plan, placement.device)
        line += f", with {rollouts:,} rollouts"
    if placement.device == "cuda" and size and (gpu_bytes := gpu_memory(machine)):
        estimates = estimate_training(job, size, gpu_bytes)
        line += f". Memory a GPU: {', '.join(_memory(each, f'phase {plan.name}: ') for each in estimates)}"
    return line


def _memory(estimate: MemoryEstimate, where: str = "") -> str:
    if not estimate.fits:
        warn(where + estimate.warning())
    return estimate.describe()


def _describe_size(size: ModelSize | None) -> str:
    if size is None:
        return ""
    count = f"{size.weights / 1e9:.3g}B" if size.weights >= 1e9 else f"{size.weights / 1e6:.3g}M"
    return f" ({count} weights{'' if size.exact else ', going by its name'})"


def _disk(study: PreparedStudy) -> str:
    if not study.disk_spaces:
        return "Disk and memory: unknown until the model is downloaded."
    try:
        check_free_space(study.peak_bytes, study.settings.run)
    except UserError as error:
        warn(str(error))
    checkpoints = sum(each.checkpoints for each in study.disk_spaces)
    unknown = ", without the models of unknown size" if len(study.disk_spaces) < len(study.runs) else ""
    return (
        f"Disk: {in_units(checkpoints)} of checkpoints, and {in_units(study.peak_bytes)} at the peak with the "
        f"trainer's state{unknown}. Outcomes and downloads come on top."
    )


class _TaskSize(NamedTuple):
    line: str
    generations: int
    tokens: int


def _room_to_think(model: str) -> int:
    """The most tokens of a response, if its template is on disk and offers a thought. Otherwise 0."""
    with suppress(UserError):
        if (folder := folder_without_download(model)) and chat_template(folder):
            renderer = Renderer(folder)
            return min(THOUGHT_TOKENS, renderer.context_length) if renderer.may_think else 0
    return 0


def _scoring(
    config: Config, scoring: Scoring, checkpoints: int, sizes: Sequence[ModelSize | None], room: int
) -> Iterator[str]:
    tasks, uncounted = [], []
    for source in distinct_sources(config.tasks, config.eval):
        if loaded := [each for each in scoring.tasks if each.source == source]:
            tasks += [
                _task_size(config, t.name, len(t.problems), not t.multiple_choice, t.measures, room) for t in loaded
            ]
        elif source in KNOWN_TASKS:
            generated = source in (*GENERATED, *COMPETITIONS)
            tasks.append(_task_size(config, source, DATA_SETS[source].test_rows, generated, Measure.ACCURACY, room))
        else:
            uncounted.append(name_of(source))
    generations = checkpoints * sum(task.generations for task in tasks)
    yield f"Generations in all: {generations:,}. Tasks, at each of {checkpoints} checkpoints with the base:"
    yield from (task.line for task in tasks)
    if uncounted:
        yield f"  {', '.join(uncounted)}: not counted, since that may need a download"
    longest = max((task.tokens for task in tasks), default=_USUAL_TOKENS)
    largest = max(filter(None, sizes), key=lambda size: size.weights, default=None)
    try:
        estimate = scoring.resources.checked().estimate(largest, longest, "eval.gpus_per_worker")
        yield f"Scores on {scoring.resources.describe()}{f'. Memory a GPU: {_memory(estimate)}' if estimate else ''}"
        scoring.scorers.check()
        yield from scoring.scorers.describe()
    except UserError as error:
        warn(f"{error} To plan for another machine, add plan.gpus=8.")


def _task_size(config: Config, name: str, problems: int, generated: bool, measures: Measure, room: int) -> _TaskSize:
    settings, samples, ways = settings_for(config.eval, name), 0, []
    if name in ABILITY_TASKS:
        settings, room = replace(settings, samples=1, max_tokens=None), 0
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
    has_verdicts = measures & (Measure.ACCURACY | Measure.LIKELIHOOD | Measure.DOCUMENTS)
    if has_verdicts and is_scored_until_decided(config.eval, name):
        ways.append("only until its verdicts are decided")
    cap = settings.max_tokens or (SAMPLING.max_tokens if name in COMPETITIONS else None)
    if room and generated and Measure.ACCURACY in measures and not cap:
        cap = room
        ways.append(f"up to {room:,} tokens for a response that thinks")
    tokens = _USUAL_TOKENS + cap if cap and generated else _USUAL_TOKENS
    problems = min(problems, settings.limit or problems)
    return _TaskSize(f"  {name}: {problems:,} problems, {', and '.join(ways)}", problems * samples, tokens)
