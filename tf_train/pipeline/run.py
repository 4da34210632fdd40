"""`train`, `eval` and `report` in one."""

from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.config.schema import Config
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, report, train
from tf_train.pipeline import eval as evaluate
from tf_train.pipeline.concurrent_eval import concurrent_eval
from tf_train.run_folder.folder import RunFolder


def main(config: Config, given: set[str]) -> None:
    if config.checkpoints and not config.phases:  # a study that trains nothing
        return evaluate.main(config, given)
    if config.dry_run:
        return dry_run.main(config, given, train=True, evaluate=True)
    runs, checks = list[RunFolder](), []
    for ready in train.prepare(config, given, evaluate=True):
        study, scoring = ready.study, ready.scoring
        assert scoring
        if runs and not study.is_done():  # the study's other runs may take days
            report.refresh(runs[-1])
        if scoring.concurrent and not study.is_done():
            with concurrent_eval(
                study.config, scoring.tasks, ModelUnderTest.of_base(ready.base), scoring.concurrent, report.refresh
            ):
                study.train(ready.base)
        else:
            study.train(ready.base)
        with WorkerPool(scoring.resources) as pool:
            scoring.sweep.run(pool)
        runs.append(study.run)
        checks.append(scoring.sweep.raise_if_incomplete)
        scorers = scoring.scorers
    return report.after_scoring(runs, scorers, checks, config, given)
