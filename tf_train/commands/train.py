"""Train the study and save its checkpoints."""

from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.run_folder import RunFolder
from tf_train.tasks.renderer import Renderer
from tf_train.terminal import say
from tf_train.training.study import Study
from tf_train.trajectory.base_model import resolve_base
from tf_train.trajectory.checkpoint import saved_steps


def main(config: Config, given: set[str]) -> None:
    run = RunFolder(require(config.out, "out", "runs/first"))
    model = require(config.model, "model", "Qwen/Qwen2.5-7B")
    study = Study(config, run)
    base = resolve_base(model, run)
    study.train(base, Renderer(base.folder))
    say(f"{len(saved_steps(run))} checkpoints are in {run.checkpoints}. `tf-train eval` scores them.")
