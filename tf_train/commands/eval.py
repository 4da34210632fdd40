"""Score every checkpoint on every task, then write the report."""

from tf_train.commands import report
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.config.stored import continue_from
from tf_train.evaluation.sweep import Sweep
from tf_train.run_folder import RunFolder
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.renderer import Renderer
from tf_train.trajectory.base_model import resolve_base


def main(config: Config, given: set[str]) -> None:
    run = RunFolder(require(config.out, "out", "runs/first"))
    if config.model is None:
        RunFolder.existing(run.path)
    config = continue_from(run.record(), config, given)
    tasks = load_tasks(config.tasks, config.data_dir, config.eval.limit)
    base = resolve_base(require(config.model, "model", "Qwen/Qwen2.5-7B"), run)
    Sweep(config, tasks, base, Renderer(base.folder)).run(run)
    report.main(config, given)
