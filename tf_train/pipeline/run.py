"""`run`: `train`, `eval` and `report` in one."""

from dataclasses import replace
from itertools import compress

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.config.compose import Request
from tf_train.config.schema import Config
from tf_train.errors import RunError, UserError
from tf_train.evaluation.sweep import Sweep, level_engine_versions
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, evaluate, report
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.ready_study import Wave, prepare, settle
from tf_train.pipeline.settings.settle import settle_report, stored_config, with_last_evaluation
from tf_train.pipeline.settings.trust import require_trust, task_risks
from tf_train.pipeline.study_training import Failures, train_wave
from tf_train.pipeline.until_decided import score_until_decided
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import say


def main(request: Request, show: ShowReport) -> None:
    asked = request.config
    if asked.checkpoints and not asked.phases:  # a study that trains nothing
        return evaluate.main(request, show)
    goes_on = bool(not asked.tasks and asked.out and stored_config(RunFolder(asked.out)).tasks)
    config, failures = settle(request, evaluate=not goes_on), Failures()
    if goes_on and config.guard.tasks:
        run, goes_on = RunFolder(str(asked.out)), False
        config = with_last_evaluation(request, settle(request, evaluate=True), run)
        require_trust(task_risks(config.tasks, config.eval), request, run)
    if config.dry_run:
        dry_run.show_study(config, evaluate=bool(config.tasks) or not goes_on)
    elif goes_on:
        for wave in prepare(request, config, evaluate=False):
            train_wave(wave, failures)
    try:
        if goes_on:  # with the run's last evaluation, and its seed
            evaluate.main(request._replace(config=replace(asked, phases={}, control=[])), show)
        elif not config.dry_run:
            _train_and_score(request, config, show, failures)
    except (UserError, RunError):
        failures.raise_if_any()  # the likelier cause
        raise
    return failures.raise_if_any()


def _train_and_score(request: Request, config: Config, show: ShowReport, failures: Failures) -> None:
    sweeps: dict[RunFolder, Sweep] = {}
    waves = prepare(request, config, evaluate=True)
    for wave in waves:
        assert wave.scoring
        if sweeps and not all(ready.trainer.is_done() for ready in wave.runs):  # the other runs may take days
            report.refresh(list(sweeps)[-1])
        with WorkerPool(wave.scoring.resources) as pool:
            if _workers_can_start_early(wave):
                pool.start()
            train_wave(wave, failures)
            # A run that failed has the checkpoints up to there, and the main run has the base's scores for the others.
            has_checkpoints = [bool(saved_steps(ready.trainer.run)) for ready in wave.runs]
            has_checkpoints[0] |= wave is waves[0]
            for ready in compress(wave.runs, has_checkpoints):
                assert ready.sweep
                if len(wave.runs) > 1:
                    say(f"Run {ready.trainer.run.path}: {ready.base.name}")
                with failures.noting(ready.trainer.run, goes_on=wave.is_one_of_several):
                    evaluate.run_sweep(ready.sweep, ready.config, pool)
                    sweeps[ready.trainer.run] = ready.sweep
                if ready.trainer.run not in sweeps:
                    pool.close()  # its workers may still hold that run's work
            with failures.noting(main_run := waves[0].runs[0].trainer.run, goes_on=wave.is_one_of_several):
                score_until_decided(sweeps.values(), pool, settle_report(request, main_run)[0])
                level_engine_versions(sweeps.values(), pool)
    assert waves[0].scoring
    evaluate.finish_scoring(sweeps, waves[0].scoring.scorers, config, request, show)


def _workers_can_start_early(wave: Wave) -> bool:
    """They then import their libraries while the trainer imports its own. With GPUs, they would hold them too."""
    scoring, trainers = wave.scoring, [ready.trainer for ready in wave.runs]
    assert scoring
    has_ray_to_itself = not (scoring.guarded or scoring.concurrent or scoring.resources.machine.address) and all(
        phase.method != "grpo" for trainer in trainers for phase in trainer.records
    )
    return has_ray_to_itself and not scoring.resources.reserved and not all(each.is_done() for each in trainers)
