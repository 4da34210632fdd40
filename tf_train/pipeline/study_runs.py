"""A study as runs. Each variant, seed, other model and control is a lineage of its own, in a folder under `out`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from tf_train.config.keys import flatten, variant_keys
from tf_train.config.schema import Config
from tf_train.config.stages import TrainingConfig
from tf_train.config.variants import varied
from tf_train.errors import UserError
from tf_train.pipeline.settings.settle import run_folder, stored_config
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import HeldOut
from tf_train.training.data.study_data import StudyData
from tf_train.training.origin import Origin
from tf_train.training.plan import TrainingPlan, plan_phases
from tf_train.training.verl_config import check_user_keys


@dataclass(frozen=True)
class StudyRun:
    config: Config
    folder: RunFolder
    same_base_as: RunFolder | None = None  # whose outcomes for the base model serve here too
    is_repeat: bool = False  # the main run, or one of its variants and seeds


def study_runs(config: Config) -> list[StudyRun]:
    """The main run comes first, and then its variants and seeds."""
    main = run_folder(config)
    others = config.other_models
    if config.branch_from and (others or config.control):
        raise UserError("branch_from= continues one lineage. Add 'other_models=[]' and 'control=[]'.")
    names = [Path(model).name for model in others]
    if len({*names, "control"}) <= len(names):
        raise UserError(f"other_models: their last names must differ, since each names a folder: {', '.join(names)}.")
    runs = _variants_and_seeds(config, main)
    for model, name in [(config.model, ""), *zip(others, names, strict=True)]:
        folder = RunFolder(main.runs / name) if name else main
        own = replace(config, model=model, out=str(folder.path), other_models=[] if name else others)
        own = replace(own, variants={}, seeds=config.seeds[:1])
        runs += [StudyRun(replace(own, control=[]), folder)] if name else []
        if config.control:
            control = RunFolder(main.runs / _control_name(name))
            phases = {phase: config.phases[phase] for phase in config.control}
            alone = replace(own, out=str(control.path), phases=phases, control=[], other_models=[])
            runs.append(StudyRun(alone, control, same_base_as=folder))
    for name, count in Counter(run.folder.path.name.lower() for run in runs[1:]).items():
        if count > 1:
            raise UserError(f"two runs of the study would be in {main.runs / name}. Give the variant another name.")
    return runs


def _repeats(config: Config) -> list[tuple[str, str | None, int | None]]:
    """The folder's name, the variant and the seed of each. The first is the main run, whose name is empty.

    Seed by seed, so that a study that is cut short has already compared all of its variants.
    """
    variants = [None, *(name for name, keys in config.variants.items() if keys is not None)]
    seeds: list[int | None] = [*config.seeds] or [None]
    return [
        ("-".join(filter(None, [variant, f"seed_{seed}" if place else None])), variant, seed)
        for place, seed in enumerate(seeds)
        for variant in variants
    ]


def _variants_and_seeds(study: Config, main: RunFolder) -> list[StudyRun]:
    """Every run keeps the study's `seed`, which the samples of its evaluation are drawn with."""
    runs = [StudyRun(replace(study, out=str(main.path)), main, is_repeat=True)]
    shared = {*flatten(study.train.verl.grpo), *(key for e in study.phases.values() for key in flatten(e.verl.grpo))}
    for name, variant, seed in _repeats(study)[1:]:
        folder, seeds = RunFolder(main.runs / name), [] if seed is None else [seed]
        own = replace(study, out=str(folder.path), seeds=seeds, variants={}, control=[], other_models=[])
        try:
            own = varied(own, variant_keys(study.variants[variant])) if variant else own
            check_user_keys(TrainingConfig.of(own), shared)
        except UserError as error:
            raise UserError(f"variants.{variant}: {error}") from None
        same_base_as = next((run.folder for run in runs if run.config.model == own.model), None)
        runs.append(StudyRun(own, folder, same_base_as, is_repeat=True))
    return runs


def held_out_by(part: StudyRun, data: StudyData) -> HeldOut | None:
    """Before training, when the run's folder does not have those rows yet. None if they cannot be read."""
    config = TrainingConfig.of(part.config)
    plans = plan_phases(config, Origin.find(config, part.folder))
    if all(data.can_read(plan.data) for plan in plans if isinstance(plan, TrainingPlan)):
        return lambda: data.hold_out(plans).rows()
    return None


def runs_not_started(run: RunFolder) -> list[str]:
    """The other runs that the run's study has, and that have no folder yet."""
    stored = stored_config(run)
    others = [Path(model).name for model in stored.other_models]
    controls = [_control_name(name) for name in ["", *others]] if stored.control else []
    names = [name for name, _, _ in _repeats(stored)[1:]] + others + controls
    return [name for name in sorted(names) if not (run.runs / name).exists()]


def control_of(run: RunFolder, main: RunFolder) -> RunFolder:
    return RunFolder(main.runs / _control_name("" if run.path == main.path else run.path.name))


def _control_name(model: str) -> str:
    return f"{model}-control" if model else "control"
