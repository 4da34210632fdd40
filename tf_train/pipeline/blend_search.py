"""A phase that searches its blends: write one, score it, and let the result choose the next."""

from dataclasses import replace

from tf_train.analysis.blend_search import next_weight
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline.prepared_study import PreparedRun
from tf_train.pipeline.scoring import Scoring, run_sweep


def search_blends(prepared: PreparedRun, scoring: Scoring, pool: WorkerPool) -> bool:
    """If that is what the run has come to. Returns whether it was."""
    trainer, config, run = prepared.trainer, prepared.config, prepared.folder
    if not (plan := trainer.open_search()):
        return False
    needed = replace(config.eval, steps=[plan.parent, *plan.saved_steps], every=None, recheck=False)
    sweep = scoring.sweep(replace(config, eval=needed), run, ModelUnderTest.of_base(prepared.base))
    with run.working("train"):
        while plan := trainer.open_search():
            run_sweep(sweep, config, pool)
            sweep.raise_if_incomplete()
            if config.judge.model:
                with run.working("eval"):
                    pool.close()  # the judge needs its GPUs
                    scoring.scorers.apply(run)
            analysis = RunAnalysis(run, replace(config.report, trained_on={}))
            tried = dict(zip(plan.saved_steps, plan.weights, strict=False))
            weight = next_weight(analysis.series, analysis.target, plan.parent, tried)
            trainer.continue_search(weight if len(tried) < plan.steps else None, prepared.base)
    return True
