"""`check` scores its step on one task after another, and stops at the first failure that is established."""

from collections.abc import Sequence
from dataclasses import replace

from tf_train.analysis.early_stopping import has_failed, undecided_at
from tf_train.analysis.series import ACCURACY
from tf_train.analysis.stored_run import StoredRun
from tf_train.config.per_task import settings_for
from tf_train.config.schema import ABILITIES, ABILITY_TASKS, Config, Eval
from tf_train.evaluation import history
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.tasks.problem import Task
from tf_train.terminal import listed, number_of, say


def with_drift_until_decided(settings: Eval) -> Eval:
    if settings_for(settings, DRIFT).until_decided is not None:
        return settings
    own = settings.per_task.get(DRIFT, {}) | {"until_decided": True}
    return replace(settings, per_task=settings.per_task | {DRIFT: own})


def score_until_failure(sweep: Sweep, pool: WorkerPool, step: int, config: Config) -> bool:
    """Whether the step has failed, so that the rest of the sweep can be left."""
    stages, others = _stages(sweep.tasks), len(sweep.steps_at_hand - {0, step})
    if not {0, step} <= sweep.steps_at_hand or not (others or len(stages) > 1 or sweep.is_partial):
        return False
    if not sweep.incomplete_tasks():
        return False
    history.record_put_off(sweep.folder, [task.name for task in sweep.tasks])
    following = f" If it does not fail, {number_of(others, 'other checkpoint')} will be scored too." * bool(others)
    say(f"Checking step {step} on {listed(list(stages))}, up to the first failure.{following}")
    for number, (name, tasks) in enumerate(stages.items(), 1):
        # As strict as if the tasks to come were in the family of checks already.
        looks = 1 + sum(map(len, list(stages.values())[number:]))
        if _fails(sweep, pool, step, tasks, looks, config):
            say(f"Step {step} has failed, so scoring stops after {name}. check.everything=true would score the rest.")
            return True
    return False


def _stages(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """In the user's order, but for drift, where a few short responses can show a failure."""
    stages: dict[str, list[str]] = {}
    for task in sorted(tasks, key=lambda task: task.name != DRIFT):
        stages.setdefault(ABILITIES if task.name in ABILITY_TASKS else task.group or task.name, []).append(task.name)
    return stages


def _fails(sweep: Sweep, pool: WorkerPool, step: int, tasks: Sequence[str], looks: int, config: Config) -> bool:
    while True:
        sweep.score_first(pool, tasks, step)
        if not {0, step} <= sweep.steps_at_hand or not any(each.name in tasks for each in sweep.checked_tasks):
            return False
        run = StoredRun(sweep.folder, config.report.margin).series
        # The judge reads answers only after the sweep, and may accept those that the rules reject.
        final = (each for each in run.checked if not config.judge.model or each.measure != ACCURACY or each.is_ability)
        if any(has_failed(run.check(each, step, looks)) for each in final):
            return True
        still_open = undecided_at(run, step)
        growing = [
            subset
            for name, subset in sweep.subsets.items()
            if subset.size < subset.whole and subset.tasks & {*tasks} and {name, *subset.tasks} & still_open
        ]
        if not growing:
            return False
        for subset in growing:
            subset.resize(subset.next_size)
