"""`check`: score what is missing, and judge one checkpoint against the base. The exit status is the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tf_train.analysis.change import FAIL
from tf_train.analysis.early_stopping import has_failed, undecided_at
from tf_train.analysis.series import ACCURACY
from tf_train.analysis.stored_run import StoredRun
from tf_train.checkpoints.checkpoint import MANIFEST
from tf_train.checkpoints.locations import Location, locate, locate_named, source_run
from tf_train.config.compose import Request
from tf_train.config.keys import JUDGING_ALONE, is_read
from tf_train.config.per_task import settings_for
from tf_train.config.schema import ABILITIES, ABILITY_TASKS, Config, Eval
from tf_train.data.json_file import read_json_if_present
from tf_train.errors import RunError, UserError
from tf_train.evaluation import history
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.evaluate import Evaluation, settle_eval_command
from tf_train.pipeline.report import last_trained_step, load_comparison, publish
from tf_train.pipeline.scoring import finish_scoring
from tf_train.pipeline.settings.settle import Settings
from tf_train.pipeline.status import stored_counts
from tf_train.results.store import stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import absolute_task, distinct_sources, name_of
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.tasks.problem import Task
from tf_train.terminal import listed, number_of, say, step_list

_EXIT_STATUS = {"pass": 0, "fail": 3, "inconclusive": 4}


def main(request: Request, show: ShowReport) -> int:
    settings = settle_eval_command(request, [DRIFT, ABILITIES])
    config, asks_for_scores = settings.config, not all(is_read(key, JUDGING_ALONE) for key in request.given)
    if settings.run.state.imported and not asks_for_scores:
        return _judge_stored(settings, config.check.step, show)
    step = config.check.step if config.eval.watch else checked_step(settings)
    if step and not asks_for_scores and _weights_are_gone(settings, step):
        if not _has_failed(settings, step):
            _require_scored(settings, step)
        if failure := settings.run.last_failure("eval"):
            raise RunError(
                f"the weights of step {step} or of its base are gone, and the last scoring failed: {failure}"
            )
        say(f"The weights of step {step} or of its base are gone, so its stored results are judged.")
        return _judge_stored(settings, step, show)

    for_now, ends_early = with_step(config.eval, step), None
    if step and not (config.check.everything or config.eval.watch):
        for_now = _with_drift_until_decided(for_now, settings.run)
        ends_early = partial(_score_until_failure, step=step, config=config)
    evaluation = Evaluation(settings, for_now)
    if config.dry_run:
        evaluation.show_plan()
        print(f"Would check {f'step {step}' if step else 'the last step'} against the base model.")
        return 0
    if not evaluation.has_base:
        raise UserError("check compares a checkpoint with its base, which these do not name. Set model=.")
    sweeps = evaluation.score(ends_early)
    step = checked_step(settings)  # watching may have found more
    if not (some_failed := any(sweep.failed for sweep in sweeps.values())) and not evaluation.ended_early:
        _require_scored(settings, step)
    try:
        return _EXIT_STATUS[finish_scoring(sweeps, evaluation.scoring.scorers, settings, show, step)["status"]]
    except UserError as error:
        raise (RunError(str(error)) if some_failed else error) from None


def _has_failed(settings: Settings, step: int) -> bool:
    """On what is stored, which an earlier `check` may have left incomplete for that reason."""
    return StoredRun(settings.run, settings.config.report.margin).series.checks(step).status == FAIL


def _judge_stored(settings: Settings, step: int | None, show: ShowReport) -> int:
    run, report, compared = settings.run, settings.config.report, settings.compared
    if not settings.config.dry_run:
        return _EXIT_STATUS[publish(run, report, compared, show, step)["status"]]
    print(f"Would check step {load_comparison(run, report, compared, step).verdict['step']} from its stored results.")
    return 0


def checked_step(settings: Settings) -> int:
    """A last checkpoint that is gone, or was never scored, is not passed over for an earlier one."""
    config, run = settings.config, settings.run
    locations = locate(config.checkpoints, run, may_be_empty=run.is_scored)
    known = {*locations, *run.state.evaluation.sweep.failed, *(step for step, _ in stored_weights(run))}
    blends = {step for step, each in locations.items() if _is_blend(each)}
    if trained_in := source_run(config.checkpoints, run):
        reached = last_trained_step(trained_in)
        for phase in trained_in.state.training.all_phases:
            if phase.method == "blend":
                blends.update(range(phase.start + 1, phase.end + 1))
            elif phase.start < reached and phase in trained_in.state.training.trained:
                known.add(min(phase.end, reached))
    if step := config.check.step:
        if step not in known:
            raise UserError(f"check.step: there is no step {step}. The steps are {step_list(sorted({0, *known}))}.")
        return step
    if not (last := max(known - blends, default=0)):
        raise UserError(f"{run.path} has no checkpoint to check. Name one with checkpoints=.")
    names_others = settings.request.names("checkpoints") and not trained_in
    if names_others and (named := max(locate_named(config.checkpoints, run))) < last:
        raise UserError(
            f"checkpoints= ends at step {named}, but {run.path} also holds step {last}. Say which to check: "
            f"check.step={named} or check.step={last}."
        )
    return last


def with_step(settings: Eval, step: int | None) -> Eval:
    """Scores it, whatever `eval.steps` and `eval.every` say."""
    return replace(settings, steps=[*settings.steps, step]) if step and (settings.steps or settings.every) else settings


def _is_blend(location: Location) -> bool:
    return isinstance(location.place, Path) and read_json_if_present(location.place / MANIFEST).get("kind") == "blend"


def _weights_are_gone(settings: Settings, step: int) -> bool:
    """Weights that are at hand are always read, since they may have changed since they were scored."""
    run, config = settings.run, settings.config
    if not (run.is_scored and (location := locate(config.checkpoints, run, may_be_empty=True).get(step))):
        return run.is_scored
    places = (location.place, Path(config.model or ""))  # a hub id is not absolute
    return any(isinstance(place, Path) and place.is_absolute() and not place.exists() for place in places)


def _require_scored(settings: Settings, step: int) -> None:
    config, stored = settings.config, list(stored_counts(settings.run))
    unasked = {name for name, task in settings.run.state.evaluation.evaluated.items() if task.not_checked}
    for source in (each for each in distinct_sources(config.tasks, config.eval) if each not in unasked):
        own = [each for each in stored if each.task.source == absolute_task(source)]
        if left := [n for each in own for n in each.incomplete([0, step])] if own else [step]:
            raise RunError(
                f"step {max(left)} is not fully scored on {name_of(source)}, and the weights to score it are not at "
                "hand. Name where they are now with checkpoints= and model=, or check another step with check.step=."
            )


def _with_drift_until_decided(settings: Eval, run: RunFolder) -> Eval:
    """Runs that are compared need the same prompts, and one that has asked for all of them keeps its results."""
    has_all_prompts = (earlier := run.state.evaluation.evaluated.get(DRIFT)) and not earlier.scored
    if run.runs_inside() or has_all_prompts or settings_for(settings, DRIFT).until_decided is not None:
        return settings
    own = settings.per_task.get(DRIFT, {}) | {"until_decided": True}
    return replace(settings, per_task=settings.per_task | {DRIFT: own})


def _score_until_failure(sweep: Sweep, pool: WorkerPool, step: int, config: Config) -> bool:
    """Scores the step on one task after another. Returns whether it has failed, so that the rest can be left."""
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
