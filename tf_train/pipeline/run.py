"""`run`: `train`, `eval` and `report` in one."""

from contextlib import nullcontext
from dataclasses import replace

from tf_train.config.compose import Request
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, evaluate, report, train
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.concurrent_eval import concurrent_eval
from tf_train.pipeline.settings.settle import stored_config
from tf_train.run_folder.folder import RunFolder


def main(request: Request, show: ShowReport) -> None:
    if request.config.checkpoints and not request.config.phases:  # a study that trains nothing
        return evaluate.main(request, show)
    if not request.config.tasks and request.config.out and stored_config(RunFolder(request.config.out)).tasks:
        # The run's last evaluation goes on, with its own seed.
        train.main(request, show)
        return evaluate.main(request._replace(config=replace(request.config, phases={}, control=[])), show)
    config = train.settle(request, evaluate=True)
    if config.dry_run:
        return dry_run.show_study(config, evaluate=True)
    sweeps: dict[RunFolder, Sweep] = {}
    for ready in train.prepare(request, config, evaluate=True):
        scoring, has_training = ready.scoring, not ready.trainer.is_done()
        assert scoring
        if sweeps and has_training:  # the study's other runs may take days
            report.refresh(list(sweeps)[-1])
        alongside = None
        if scoring.concurrent and has_training:
            alongside = concurrent_eval(ready.config, scoring.tasks, scoring.sweep.model, scoring.concurrent)
        ready.train(alongside or nullcontext())
        with WorkerPool(scoring.resources) as pool:
            evaluate.run_sweep(scoring.sweep, ready.config, pool)
        sweeps[ready.trainer.run], scorers = scoring.sweep, scoring.scorers
    return evaluate.finish_scoring(sweeps, scorers, config, request, show)
