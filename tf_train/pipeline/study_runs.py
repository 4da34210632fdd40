"""A study as runs. Each other model and each control is a lineage of its own, in a folder under `out`."""

from dataclasses import dataclass, replace
from pathlib import Path

from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.config.stages import TrainingConfig
from tf_train.errors import UserError
from tf_train.pipeline.settings.settle import stored_config
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import HeldOut
from tf_train.training.data.study_data import StudyData
from tf_train.training.origin import Origin
from tf_train.training.plan import plan_phases


@dataclass(frozen=True)
class StudyRun:
    config: Config
    folder: RunFolder
    same_base_as: RunFolder | None = None  # whose outcomes for the base model serve here too


def study_runs(config: Config) -> list[StudyRun]:
    """The main run comes first."""
    main = RunFolder(require(config.out, "out", "runs/first"))
    others = config.other_models
    if config.branch_from and (others or config.control):
        raise UserError("branch_from= continues one lineage. Add 'other_models=[]' and 'control=[]'.")
    names = [Path(model).name for model in others]
    if len({*names, "control"}) <= len(names):
        raise UserError(f"other_models: their last names must differ, since each names a folder: {', '.join(names)}.")
    runs = []
    for model, name in [(config.model, ""), *zip(others, names, strict=True)]:
        folder = RunFolder(main.runs / name) if name else main
        own = replace(config, model=model, out=str(folder.path), other_models=[] if name else others)
        runs.append(StudyRun(replace(own, control=[]) if name else own, folder))
        if config.control:
            control = RunFolder(main.runs / _control_name(name))
            phases = {phase: config.phases[phase] for phase in config.control}
            alone = replace(own, out=str(control.path), phases=phases, control=[], other_models=[])
            runs.append(StudyRun(alone, control, same_base_as=folder))
    return runs


def held_out_by(config: Config, run: RunFolder, data: StudyData) -> HeldOut:
    """Before training, when the run's folder does not have those rows yet."""
    return lambda: data.hold_out(plan_phases(TrainingConfig.of(config), Origin.find(config.branch_from, run))).rows()


def runs_not_started(run: RunFolder) -> list[str]:
    """The controls and other models that the run's study has, and that have no folder yet."""
    stored = stored_config(run)
    others = [Path(model).name for model in stored.other_models]
    controls = [_control_name(name) for name in ["", *others]] if stored.control else []
    return [name for name in sorted(others + controls) if not (run.runs / name).exists()]


def control_of(run: RunFolder, main: RunFolder) -> RunFolder:
    return RunFolder(main.runs / _control_name("" if run.path == main.path else run.path.name))


def _control_name(model: str) -> str:
    return f"{model}-control" if model else "control"
