"""`dry_run=true`: print what a command would do. It needs no GPU, and downloads and writes nothing."""

from collections.abc import Sequence
from dataclasses import replace

from omegaconf import OmegaConf

from tf_train.config.per_task import settings_for
from tf_train.config.runs import StudyRun, study_runs
from tf_train.config.schema import Config
from tf_train.run_folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.tasks.catalog import NAMES, distinct_sources, load_source, name_of
from tf_train.tasks.competitions import COMPETITIONS
from tf_train.tasks.harness.definitions import is_yaml
from tf_train.tasks.harness.loading import GENERATED
from tf_train.tasks.sources import DATA_SETS, names_a_file
from tf_train.terminal import in_units, printable, step_list
from tf_train.training import verl_config
from tf_train.training.data.examples import check_source
from tf_train.training.footprint import Footprint, peak_bytes
from tf_train.training.job import Job
from tf_train.training.origin import Origin, model_and_rank
from tf_train.training.placement import place
from tf_train.training.plan import PhasePlan, plan_phases
from tf_train.trajectory.base_model import folder_without_download
from tf_train.trajectory.checkpoint import saved_steps
from tf_train.trajectory.locations import locate
from tf_train.trajectory.model_size import ModelSize
from tf_train.trajectory.trajectory import pick


def main(config: Config, given: set[str], train: bool, evaluate: bool) -> None:
    lines: list[str] = []
    jobs: list[Job] = []
    if train:
        parts, machine = study_runs(replace(config, out=config.out or "OUT"), given), _machine(config)
        described = [_describe_run(part, machine, lines, jobs) for part in parts]
        checkpoints, footprints = sum(count for count, _ in described), [each for _, each in described]
    else:
        run = RunFolder(config.out or "OUT")
        checkpoints = _describe_checkpoints(config, run, lines)
        for each in run.runs_inside():
            checkpoints += len(saved_steps(each)) + (0 if each.record().get("reuses_outcomes_of") else 1)
    if evaluate:
        lines += _describe_tasks(config, checkpoints)
    if train and (known := [each for each in footprints if each]):
        unknown = ", without the models of unknown size" * (len(known) < len(footprints))
        lines.append(f"Disk needed at the peak: {in_units(peak_bytes(known))}{unknown}. Outcomes come on top.")
    # The plan comes last, where it stays on the screen.
    for job in jobs:
        print(f"# VERL's config for phase {job.plan.name} of {printable(job.out)}")
        print(OmegaConf.to_yaml(verl_config.build_config(job), resolve=True))
    print("\n".join(map(printable, lines)))


def _describe_checkpoints(config: Config, run: RunFolder, lines: list[str]) -> int:
    found = pick(locate(config.checkpoints, run, config.eval.watch), config.eval.steps, config.eval.every)
    lines += [f"Step {step}: {location}" for step, location in found.items()]
    return len({0, *found})


def _machine(config: Config) -> Machine:
    """`train.device=cuda` plans for a GPU node from anywhere."""
    here = Machine.here()
    return replace(here, gpus=config.train.processes or here.gpus or 8) if config.train.device == "cuda" else here


def _describe_run(part: StudyRun, machine: Machine, lines: list[str], jobs: list[Job]) -> tuple[int, Footprint | None]:
    """Adds to `lines` and `jobs`, and returns the number of models to score and the disk that they need."""
    config, run = part.config, part.folder
    origin = Origin.find(config.branch_from, run)
    model, rank = model_and_rank(config, origin)
    folder, plans, device = folder_without_download(model), plan_phases(config, origin), "cpu"
    lines.append(f"Run {run.path}: {model}" + (f", from step {origin.step} of {origin.run}" if origin else ""))
    for plan in plans:
        lines.append(f"  Phase {plan.name}, steps {plan.start + 1} to {plan.end}: {plan.describe()}")
        lines.append(f"    {len(plan.saved_steps)} checkpoints: {step_list(plan.saved_steps)}")
        if isinstance(plan, PhasePlan):
            for source in plan.data:
                check_source(source)
            placement = place(plan, machine, config.train)
            device, longest = placement.device, verl_config.token_limit(plan)
            job = Job(str(run.path), plan, placement, {}, str(folder or model), plan.start, longest)
            jobs.append(replace(job, loggers=config.train.loggers))
            rollouts = plan.steps * plan.batch_size * verl_config.rollouts_a_prompt(plan, device)
            lines.append(f"    on {placement.describe()}" + f", with {rollouts:,} rollouts" * (plan.method == "grpo"))
    size = ModelSize.of_folder(folder) if folder else ModelSize.from_name(model)
    footprint = Footprint.of(plans, size, device, rank) if size else None
    if size and footprint:
        lines.append(
            f"  Disk: {in_units(footprint.checkpoints)} of checkpoints and {in_units(footprint.state)} of trainer state"
            + ("" if size.exact else ", going by the size in the model's name")
        )
    else:
        lines.append("  Disk: unknown until the model is downloaded")
    base, inherited = 0 if part.same_base_as else 1, len(origin.steps) if origin else 0
    return base + inherited + sum(len(plan.saved_steps) for plan in plans), footprint


def _describe_tasks(config: Config, checkpoints: int) -> Sequence[str]:
    lines, generations = [f"Tasks, at each of {checkpoints} checkpoints, base models included:"], 0
    for source in distinct_sources(config.tasks):
        settings = settings_for(config.eval, name_of(source))
        if source in NAMES and not config.data_dir:
            sizes = [(source, DATA_SETS[source].test_rows, source in (*GENERATED, *COMPETITIONS))]
        elif (is_yaml(source) or not names_a_file(source)) and source not in NAMES:
            lines.append(f"  {name_of(source)}: from lm-eval, and not counted, since its data may need a download")
            continue
        else:
            tasks = load_source(source, config.data_dir, config.eval)
            sizes = [(task.name, len(task.problems), not task.multiple_choice) for task in tasks]
        for name, problems, generated in sizes:
            problems = min(problems, settings.limit or problems)
            generations += generated * problems * settings.samples * checkpoints
            how = f"{settings.samples} generated for each" if generated else "multiple choice"
            lines.append(f"  {name}: {problems:,} problems, {how}")
    lines += [
        f"{key}: {each.model}" for key, each in (("Judge", config.judge), ("Reward", config.reward)) if each.model
    ]
    return [*lines, f"Generations in all: {generations:,}"]
