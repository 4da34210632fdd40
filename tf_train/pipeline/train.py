"""`train`: train the study's runs and save their checkpoints."""

from tf_train.config.compose import Request
from tf_train.config.keys_read import TRAINING_ALONE, TRAINING_WITH_TASKS, refuse_unread_keys
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.prepared_study import settle_study_command
from tf_train.pipeline.run import run_study
from tf_train.terminal import say


def main(request: Request, show: ShowReport) -> None:
    settings = settle_study_command(request, scores=False)
    if settings.scores:
        say("A guard or a search for blends needs scores, so this command goes on as `tf-train run`.")
    elif settings.study.tasks:
        refuse_unread_keys("train", request.given, TRAINING_WITH_TASKS, "without a guard")
    else:
        refuse_unread_keys("train", request.given, TRAINING_ALONE, "without a guard or tasks=")
    run_study(settings, show)
