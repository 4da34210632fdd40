"""Grade stored responses again: rules, judge and reward model. Nothing is generated."""

from typing import Any

from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.errors import UserError
from tf_train.evaluation.grades.regrading import Regrading
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.pipeline import report
from tf_train.pipeline.settings import config_record, continue_from
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.cluster import survey
from tf_train.tasks.catalog import name_of

_GRADING_KEYS = ("grader", "metric", "filter", "columns", "per_task")


def main(config: Config, given: set[str]) -> None:
    run = RunFolder.existing(require(config.out, "out", "runs/first"))
    if not any(run.outcomes.glob("*.parquet")):
        raise UserError(f"{run.path} has no responses to grade. Run `tf-train eval` on it first.")
    named = bool(config.tasks)
    config = continue_from(run.record(), config, given, same_settings=True)
    if config.dry_run:
        return print(f"Would grade {run.path}. Judge: {config.judge.model}. Reward: {config.reward.model}.")
    scorers = Scorers(config, given, survey(config.ray_address, run.path, []))
    runs = [each for each in (run, *run.runs_inside()) if any(each.outcomes.glob("*.parquet"))]
    regradings = [Regrading(config, named, any(key.startswith("eval.") for key in given), each) for each in runs]
    for each, regrading in zip(runs, regradings, strict=True):
        with each.working("eval"):
            OutcomeStore(each).upgrade()
            each.update_record({"eval": _with_graders(each.record().get("eval", {}), config, given, named)})
            regrading.run()
    return report.after_scoring(runs, scorers, [each.raise_if_incomplete for each in regradings], config, given)


def _with_graders(stored: dict[str, Any], config: Config, given: set[str], named: bool) -> dict[str, Any]:
    """A grader that was given for named tasks stays with those tasks."""
    own = config_record(config)["eval"]
    if not named:
        return stored | {key: own[key] for key in _GRADING_KEYS}
    values = {key: own[key] for key in _GRADING_KEYS[:-1] if any(f"{e}.".startswith(f"eval.{key}.") for e in given)}
    tasks = {name: own["per_task"].get(name, {}) | values for name in map(name_of, config.tasks) if values}
    return stored | {"per_task": own["per_task"] | tasks}
