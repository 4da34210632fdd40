"""`eval`: score every checkpoint on every task, then write the report."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tf_train.checkpoints.lineage import readable_layouts
from tf_train.checkpoints.locations import locate, source_run
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import check_steps, select_steps
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.per_task import stops_early
from tf_train.config.schema import Config
from tf_train.config.stages import GradingConfig, SweepConfig
from tf_train.engines.resources import EngineDefaults, WorkerResources
from tf_train.engines.vllm_limits import obstacles_after_training, obstacles_to_scoring
from tf_train.errors import RunError, UserError
from tf_train.evaluation.grades.regrading import Regrading
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.sweep import Sweep, level_engine_versions
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, report
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.replay import check_not_replayed
from tf_train.pipeline.settings.remember import remember_evaluation, remember_scorers
from tf_train.pipeline.settings.settle import decided_engine_and_dtype, settle_evaluation, settle_report, stored_config
from tf_train.pipeline.settings.trust import judge_risks, require_trust, task_risks
from tf_train.pipeline.until_decided import announce_scored_whole, score_until_decided, tasks_scored_whole
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.runtime.machine import Machine
from tf_train.tasks.catalog import held_out_of, load_tasks
from tf_train.terminal import say
from tf_train.training.data.overlap_record import complete_overlaps, training_run


def main(request: Request, show: ShowReport) -> None:
    run = _run_folder(request.config)
    config = settle_evaluation(request, run)
    require_trust([*judge_risks(config.judge), *task_risks(config.tasks, config.eval)], request, run)
    if config.dry_run:
        return dry_run.show_sweep(config, request.names("eval.steps"))
    if (source := source_run(config.checkpoints, run)) and source.path == run.path:
        config = replace(config, checkpoints=None)
    settings = config.eval
    if settings.watch and config.checkpoints and stops_early(settings):
        raise UserError(
            "eval.until_decided returns to each checkpoint for more problems, and a trainer that is watched may have "
            "deleted it by then. Leave out one of eval.watch and eval.until_decided."
        )
    locations = locate(config.checkpoints, run, may_be_empty=settings.watch)
    if request.names("eval.steps") and not settings.watch:
        check_steps(settings.steps, [*locations, *run.state.evaluation.sweep.steps])
    tasks = load_tasks(config.tasks, config.data_dir, settings, held_out=held_out_of(source or run))
    check_not_replayed(tasks, source or run)

    configs = {run: config}
    configs |= {each: replace(config, model=each.state.model, checkpoints=None) for each in run.runs_inside()}
    base_is_named = bool(request.config.model)
    models = {each: ModelUnderTest.find(SweepConfig.of(own), each, base_is_named) for each, own in configs.items()}
    bases = [model.base.folder for model in models.values() if model.base]
    folders = [each.place for each in locations.values() if isinstance(each.place, Path) and each.place.exists()]
    machine = survey(config.ray_address, run.path, [*bases, *folders])
    obstacles = (found for each in configs for found in _vllm_obstacles(configs[each], each, models[each]))
    resources = WorkerResources.of(settings, machine, engine_defaults(run, obstacles, config, machine))
    scorers = make_scorers(request, config, machine, has_work=not run.is_scored)

    announce_scored_whole(whole := tasks_scored_whole(config, tasks))

    with WorkerPool(resources) as pool:
        if not run.is_scored:
            pool.start()  # there is surely work, so the workers can start while the tokenizer loads
        sweeps = {
            each: Sweep(SweepConfig.of(configs[each]), each, tasks, models[each], resources, whole) for each in configs
        }
        for each, sweep in sweeps.items():
            sweep.compare_prompts(each.state.training.trained)
        for each, sweep in sweeps.items():
            if len(sweeps) > 1:
                say(f"Run {each.path}: {configs[each].model}")
            run_sweep(sweep, configs[each], pool, Watching(report.refresh) if settings.watch else None)
        score_until_decided(sweeps.values(), pool, settle_report(request, run)[0])
        level_engine_versions(sweeps.values(), pool)
    return finish_scoring(sweeps, scorers, config, request, show)


def _run_folder(config: Config) -> RunFolder:
    may_go_without = config.dry_run and config.checkpoints
    out = (config.out or "OUT") if may_go_without else require(config.out, "out", "runs/first")
    run = RunFolder(out) if config.model or config.checkpoints else RunFolder.existing(out)
    if run.has_lost_its_state and not (config.tasks and (config.model or config.checkpoints)):
        raise UserError(run.state_file.missing_message())
    return run


def engine_defaults(run: RunFolder, vllm_obstacles: Iterable[str], config: Config, machine: Machine) -> EngineDefaults:
    return EngineDefaults(*decided_engine_and_dtype(run)).avoiding(vllm_obstacles, config.eval, machine)


def _vllm_obstacles(config: Config, run: RunFolder, model: ModelUnderTest) -> Iterator[str]:
    """Also of steps that this command leaves out, since a later one must score them with the same engine."""
    if source := source_run(config.checkpoints, run):  # it may still be training
        yield from obstacles_after_training(model.prompting, stored_config(source).train.lora_rank or 0)
    locations = locate(config.checkpoints, run, may_be_empty=True)
    picked = select_steps(locations, config.eval.steps, config.eval.every)
    at_hand = (each for step, each in locations.items() if step in picked or isinstance(each.place, Path))
    yield from obstacles_to_scoring(model.prompting, readable_layouts(at_hand, config.eval.allow_pickle))


def make_scorers(request: Request, config: Config, machine: Machine, has_work: bool) -> Scorers:
    """A run's own judge need not fit this machine as long as it has nothing to judge."""
    judge_is_off = request.names("judge.model") and not config.judge.model
    scorers = Scorers(GradingConfig.of(config), machine, judge_is_off)
    if has_work or request.names("judge", "reward"):
        scorers.check()
    return scorers


def run_sweep(sweep: Sweep, config: Config, pool: WorkerPool, watching: Watching | None = None) -> None:
    with sweep.folder.working("eval"):
        sweep.read_checkpoints(watching=bool(watching))
        base = sweep.model.base
        remember_evaluation(replace(config, model=base.name) if base else config, sweep.folder)
        _record_overlaps(sweep, config)
        sweep.run(pool, watching)
        if watching:  # phases may have begun since
            _record_overlaps(sweep, config)


def _record_overlaps(sweep: Sweep, config: Config) -> None:
    if trained_in := training_run(config.checkpoints, sweep.folder):
        data_dir = config.data_dir or stored_config(trained_in).data_dir
        complete_overlaps(sweep.folder, sweep.tasks, config.eval, trained_in, data_dir)


def finish_scoring(
    work: Mapping[RunFolder, Sweep | Regrading], scorers: Scorers, config: Config, request: Request, show: ShowReport
) -> None:
    """Apply the judge and the reward model, report what was scored, and then fail for what was not."""
    try:
        try:
            for run in work:
                with run.working("eval"):
                    remember_scorers(config, run)
                    scorers.apply(run)
        except (UserError, RunError):
            with suppress(UserError):
                report.main(request, show)
            raise
        report.main(request, show)
    finally:
        for each in work.values():
            each.raise_if_incomplete()
