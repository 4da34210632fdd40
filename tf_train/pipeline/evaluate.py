"""Score every checkpoint on every task, then write the report."""

from dataclasses import replace
from pathlib import Path

from tf_train.checkpoints.locations import locate, source_run
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import check_steps
from tf_train.checkpoints.weights import is_adapter
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.engines.resources import WorkerResources, engine_that_adapts
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.evaluation.history import default_engine
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.watch import Watching
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.pipeline import dry_run, report
from tf_train.pipeline.settings import continue_from
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.tasks.catalog import load_tasks
from tf_train.terminal import say


def main(config: Config, given: set[str]) -> None:
    planning = config.dry_run and config.checkpoints
    run = RunFolder("OUT" if planning and not config.out else require(config.out, "out", "runs/first"))
    if config.model is None and config.checkpoints is None:
        RunFolder.existing(run.path)
    config = continue_from(run.record(), config, given)
    if config.dry_run:
        return dry_run.main(config, given, train=False, evaluate=True)
    if (source := source_run(config.checkpoints, run)) and source.path == run.path:
        config = replace(config, checkpoints=None)
    settings = config.eval
    locations = locate(config.checkpoints, run, may_be_empty=settings.watch)
    if "eval.steps" in given and not settings.watch:
        check_steps(settings.steps, [*locations, *run.record().get("sweep", {}).get("steps", [])])
    tasks = load_tasks(config.tasks, config.data_dir, settings)
    configs = {run: config}
    configs |= {each: replace(config, model=each.record()["model"], checkpoints=None) for each in run.runs_inside()}
    models = {each: ModelUnderTest.find(own, each) for each, own in configs.items()}
    bases = [model.base.folder for model in models.values() if model.base]
    folders = [each.place for each in locations.values() if isinstance(each.place, Path) and each.place.exists()]
    adapted = run.record().get("train", {}).get("lora_rank") or any(map(is_adapter, folders))
    engine = default_engine(run.record()) or engine_that_adapts(bases if adapted else [])
    machine = survey(config.ray_address, run.path, [*bases, *folders])
    resources, scorers = WorkerResources.of(settings, machine, engine), Scorers(config, given, machine)
    with WorkerPool(resources) as pool:
        if not any(run.outcomes.glob("*.parquet")):
            pool.start()  # there is surely work, so the workers can start while the tokenizer loads
        sweeps = {each: Sweep(configs[each], each, tasks, model, resources) for each, model in models.items()}
        for each, sweep in sweeps.items():
            sweep.compare_prompts(each.record().get("trained", []))
        for each, sweep in sweeps.items():
            if len(sweeps) > 1:
                say(f"Run {each.path}: {configs[each].model}")
            sweep.run(pool, Watching(report.refresh) if settings.watch else None)
    return report.after_scoring(
        list(sweeps), scorers, [each.raise_if_incomplete for each in sweeps.values()], config, given
    )
