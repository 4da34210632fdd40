"""Score every checkpoint on every task, then write the report."""

from dataclasses import replace

from tf_train.cluster import survey
from tf_train.commands import dry_run, report
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.config.stored import continue_from
from tf_train.evaluation.sweep import Sweep
from tf_train.run_folder import RunFolder
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.renderer import Renderer
from tf_train.terminal import say
from tf_train.trajectory.base_model import resolve_base


def main(config: Config, given: set[str]) -> None:
    run = RunFolder(require(config.out, "out", "runs/first"))
    if config.model is None:
        RunFolder.existing(run.path)
    config = continue_from(run.record(), config, given)
    if config.dry_run:
        return dry_run.main(config, given, train=False, evaluate=True)
    tasks = load_tasks(config.tasks, config.data_dir, config.eval.limit)
    models = {run: require(config.model, "model", "Qwen/Qwen2.5-7B")}
    models |= {inner: inner.record()["model"] for inner in run.runs_inside()}
    bases = {each: resolve_base(model, each) for each, model in models.items()}
    machine = survey(config.ray_address, run.path, [base.folder for base in bases.values()])
    sweeps = {
        each: Sweep(replace(config, model=base.name), tasks, base, Renderer(base.folder), machine)
        for each, base in bases.items()
    }
    for each, sweep in sweeps.items():
        sweep.check_against(each, each.record().get("trained", []))
    for each, sweep in sweeps.items():
        if len(sweeps) > 1:
            say(f"Run {each.path}: {bases[each].name}")
        sweep.run(each)
    return report.main(config, given)
