"""`train`, `eval` and `report` in one."""

from tf_train.commands import report
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.evaluation.sweep import Sweep
from tf_train.run_folder import RunFolder
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.renderer import Renderer
from tf_train.training.study import Study
from tf_train.trajectory.base_model import resolve_base


def main(config: Config, given: set[str]) -> None:
    # Whatever can be refused is refused before training starts, the quickest checks first.
    run = RunFolder(require(config.out, "out", "runs/first"))
    model = require(config.model, "model", "Qwen/Qwen2.5-7B")
    study = Study(config, run)
    tasks = load_tasks(config.tasks, config.data_dir, config.eval.limit)
    base = resolve_base(model, run)
    renderer = Renderer(base.folder)
    sweep = Sweep(config, tasks, base, renderer)

    study.train(base, renderer)
    sweep.run(run)
    report.main(config, given)
