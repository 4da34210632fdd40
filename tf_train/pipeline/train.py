"""`train`: train the study's runs and save their checkpoints."""

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.config.compose import Request
from tf_train.pipeline import dry_run, run
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.ready_study import prepare, settle
from tf_train.pipeline.study_training import Failures, train_wave
from tf_train.terminal import say, step_list


def main(request: Request, show: ShowReport) -> None:
    config = settle(request, evaluate=False)
    if config.guard.tasks:
        say("A guard needs scores, so this command goes on as `tf-train run`.")
        return run.main(request, show)
    if config.dry_run:
        return dry_run.show_study(config, evaluate=bool(config.tasks))
    failures = Failures()
    for wave in prepare(request, config, evaluate=False):
        train_wave(wave, failures)
        for folder in (ready.trainer.run for ready in wave.runs if ready.trainer.run not in failures):
            say(f"Saved in {folder.checkpoints}: steps {step_list(saved_steps(folder))}")
    return failures.raise_if_any()
