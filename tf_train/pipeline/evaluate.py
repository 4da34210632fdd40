"""`eval` scores every checkpoint on every task, and `grade` grades the responses again. Both write the report."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.base_model import BaseModel, folder_without_download
from tf_train.checkpoints.lineage import named_base, readable_layouts
from tf_train.checkpoints.locations import locate, source_run
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import chat_template, has_tokenizer
from tf_train.checkpoints.trajectory import check_steps, select_steps
from tf_train.config.arguments import command
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.per_task import refuse_absent_tasks, stops_early
from tf_train.config.schema import Config, Eval
from tf_train.config.stages import GradingConfig, SweepConfig
from tf_train.data.json_file import read_json
from tf_train.engines.quantization import check_quantization
from tf_train.engines.resources import EngineDefaults, WorkerResources
from tf_train.engines.vllm_limits import obstacles_after_training, obstacles_to_scoring
from tf_train.errors import UserError
from tf_train.evaluation.grades.regrading import Regrading, stored_sources
from tf_train.evaluation.one_training import check_can_hold_sweep
from tf_train.evaluation.sweep import Sweep, level_engine_versions
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, report
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.replay import check_not_replayed
from tf_train.pipeline.scoring import (
    EarlyEnd,
    Scoring,
    find_machine,
    find_tasks,
    finish_scoring,
    make_scorers,
    run_sweep,
)
from tf_train.pipeline.settings.remember import remember_graders
from tf_train.pipeline.settings.settle import (
    Settings,
    decided_engine_and_dtype,
    newly_set_tasks,
    run_folder,
    settle_evaluation,
    stored_config,
)
from tf_train.pipeline.settings.trust import judge_risks, require_trust, task_risks
from tf_train.pipeline.until_decided import score_until_decided, tasks_scored_whole
from tf_train.report.writing import prepare_to_draw
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import distinct_sources, held_out_of
from tf_train.terminal import say


def main(request: Request, show: ShowReport) -> None:
    settings = settle_eval_command(request)
    evaluation = Evaluation(settings)
    if settings.config.dry_run:
        evaluation.show_plan()
    else:
        finish_scoring(evaluation.score(), evaluation.scoring.scorers, settings, show)


def settle_eval_command(request: Request, default_tasks: Sequence[str] = ()) -> Settings:
    asked = request.config
    names_weights = asked.model or asked.checkpoints
    run = run_folder(asked) if names_weights else RunFolder.existing(require(asked.out, "out", "runs/first"))
    if run.has_lost_its_state and not (asked.tasks and names_weights):
        raise UserError(run.state_file.missing_message())
    config = settle_evaluation(request, run)
    if (source := source_run(config.checkpoints, run)) and source.path == run.path:
        config = replace(config, checkpoints=None)
    return Settings.of(request, run, replace(config, tasks=config.tasks or [*default_tasks]))


class Evaluation:
    """Building one refuses what it can, and scores nothing. In a dry run it also downloads and writes nothing."""

    def __init__(self, settings: Settings, for_now: Eval | None = None) -> None:
        """The main run is scored as `for_now` says, but remembers only the `eval.*` keys in `settings`."""
        self._settings, request, run, config = settings, settings.request, settings.run, settings.config
        require_trust([*judge_risks(config.judge), *task_risks(config.tasks, config.eval)], request, run)
        check_can_hold_sweep(config.checkpoints, run)
        if config.eval.watch and config.checkpoints and stops_early(config.eval):
            raise UserError(
                "eval.until_decided returns to each checkpoint for more problems, and a trainer that is watched may "
                "have deleted it by then. Leave out one of eval.watch and eval.until_decided."
            )
        self._locations = locate(config.checkpoints, run, may_be_empty=config.eval.watch)
        if request.names("eval.steps") and not config.eval.watch:
            check_steps(config.eval.steps, [*self._locations, *run.state.evaluation.sweep.steps])
        trained_in = source_run(config.checkpoints, run) or run
        tasks = find_tasks(settings, config.eval, held_out_of(trained_in))
        check_not_replayed(tasks, trained_in)

        inside = {each: replace(config, model=each.state.model, checkpoints=None) for each in run.runs_inside()}
        self._configs = {run: config} | inside
        self._swept = self._configs | {run: replace(config, eval=for_now or config.eval)}
        found = {each: _find_model(own, each, bool(request.config.model)) for each, own in self._configs.items()}
        self._models = {each: model for each, model in found.items() if model}
        bases = [model.base.folder for model in self._models.values() if model.base]
        places = (each.place for each in self._locations.values())
        machine = find_machine(settings, [*bases, *(p for p in places if isinstance(p, Path) and p.exists())])
        defaults = EngineDefaults(*decided_engine_and_dtype(run)).avoiding(self._vllm_obstacles(), config.eval, machine)
        resources = WorkerResources.of(config.eval, machine, defaults)
        for name, model_config in self._model_configs():
            check_quantization(model_config, name, resources.engine, resources.gpus)
        scorers = make_scorers(settings, machine, has_work=not run.is_scored)
        self.scoring = Scoring(tasks, tasks_scored_whole(config, tasks), resources, scorers)
        self.ended_early = False

    @property
    def base(self) -> BaseModel | None:
        return self._models[self._settings.run].base

    @property
    def has_base(self) -> bool:
        return bool(self.base) or 0 in self._locations

    def show_plan(self) -> None:
        self._sweeps()
        run = self._settings.run
        dry_run.show_sweep(self._swept[run], run, self._locations, self.scoring)

    def score(self, ends_early: EarlyEnd | None = None) -> dict[RunFolder, Sweep]:
        """`ends_early` is asked about the main run, which comes first."""
        config = self._settings.config
        with WorkerPool(self.scoring.resources, meanwhile=prepare_to_draw) as pool:
            if not self._settings.run.is_scored:
                pool.start()  # there is surely work, so the workers can start while the tokenizer loads
            sweeps = self._sweeps()
            for run, sweep in sweeps.items():
                if len(sweeps) > 1:
                    say(f"Run {run.path}: {self._configs[run].model}")
                watching = Watching(report.refresh) if config.eval.watch else None
                is_main = run is self._settings.run
                if not run_sweep(sweep, self._configs[run], pool, watching, ends_early if is_main else None):
                    self.ended_early = True
                    return {run: sweep}
            score_until_decided(sweeps.values(), pool, config.report)
            level_engine_versions(sweeps.values(), pool)
        return sweeps

    def _sweeps(self) -> dict[RunFolder, Sweep]:
        sweeps = {run: self.scoring.sweep(self._swept[run], run, model) for run, model in self._models.items()}
        for run, sweep in sweeps.items():
            sweep.compare_prompts(run.state.training.trained)
        return sweeps

    def _model_configs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Of the base and of full checkpoints, by name. A dry run has only those that are on disk."""
        config, run = self._settings.config, self._settings.run
        local = (each for each in self._locations.values() if isinstance(each.place, Path))
        layouts = list(readable_layouts(local, config.eval.allow_pickle))
        if (model := self._models.get(run)) and model.base:
            yield f"model={model.base.name}", read_json(model.base.folder / "config.json")
        elif name := config.model or next((each.name for each in map(named_base, layouts[:1]) if each), None):
            with suppress(UserError):
                if folder := folder_without_download(name):
                    yield f"model={name}", read_json(folder / "config.json")
        yield from ((each.name, each.config) for each in layouts)

    def _vllm_obstacles(self) -> Iterator[str]:
        """Also of steps that this command leaves out, since a later one must score them with the same engine."""
        for run, model in self._models.items():
            config = self._swept[run]
            if source := source_run(config.checkpoints, run):  # it may still be training
                yield from obstacles_after_training(model.prompting, stored_config(source).train.lora_rank or 0)
            locations = locate(config.checkpoints, run, may_be_empty=True)
            fetched = () if config.dry_run else select_steps(locations, config.eval.steps, config.eval.every)
            at_hand = (each for step, each in locations.items() if step in fetched or isinstance(each.place, Path))
            yield from obstacles_to_scoring(model.prompting, readable_layouts(at_hand, config.eval.allow_pickle))


def _find_model(config: Config, run: RunFolder, base_is_named: bool) -> ModelUnderTest | None:
    """A dry run reads no weights. It makes do with the base's tokenizer and template, if those are on disk."""
    if not (config.dry_run and (config.model or config.checkpoints or run.state.base)):
        return ModelUnderTest.find(SweepConfig.of(config), run, base_is_named)
    folder = folder_without_download(config.model) if config.model else None
    return ModelUnderTest(None, folder) if folder and has_tokenizer(folder) and chat_template(folder) else None


def grade(request: Request, show: ShowReport) -> None:
    """By the rules, a judge and a reward model. Nothing is generated."""
    run = RunFolder.existing(require(request.config.out, "out", "runs/first"))
    if not run.has_outcomes:
        raise UserError(f"{run.path} has no responses to grade. Run {command('eval', out=run.path)} first.")
    if run.has_lost_its_state:
        raise UserError(run.state_file.missing_message())
    settings = Settings.of(request, run, settle_evaluation(request, run, same_settings=True))
    config, named = settings.config, request.config.tasks
    sources = {
        each: distinct_sources(named, config.eval)
        if named
        else stored_sources(config.eval, each, request.names("eval"))
        for each in (run, *run.runs_inside())
        if each.has_outcomes
    }
    graded = {name for each in sources for (name,) in OutcomeStore(each).distinct(["task"])}
    groups = {task.group for each in sources for task in each.state.evaluation.evaluated.values() if task.group}
    refuse_absent_tasks(newly_set_tasks(request, run), graded | groups)
    loaded = [source for own in sources.values() for source in own]
    require_trust([*judge_risks(config.judge), *task_risks(loaded, config.eval)], request, run)
    scorers = make_scorers(settings, find_machine(settings, []), has_work=False)
    if config.dry_run:  # loading the tasks may need a download
        print(f"Would grade {run.path}. Judge: {config.judge.model}. Reward: {config.reward.model}.")
        return
    regradings = {each: Regrading(GradingConfig.of(config), own, bool(named), each) for each, own in sources.items()}
    for each, regrading in regradings.items():
        with each.working("eval"):
            OutcomeStore(each).prepare_to_write()
            remember_graders(request, config, each)
            regrading.run()
    finish_scoring(regradings, scorers, settings, show)
