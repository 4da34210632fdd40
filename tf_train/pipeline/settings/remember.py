"""The one writer of a run's settings. Each command stores only those that it has acted on."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.locations import absolute_entries
from tf_train.config.compose import Request
from tf_train.config.keys import variant_keys
from tf_train.config.schema import Config, Report
from tf_train.data.sources import absolute_if_file
from tf_train.grading.rewards import OWN_LOG_PROB
from tf_train.grading.user_function import absolute_function
from tf_train.pipeline.settings.settle import stored_config
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.catalog import absolute_task, name_of

_OTHER_RUNS = ("control", "other_models", "variants", "seeds")
_STUDY = ("out", "study", "model", "phases", "branch_from", *_OTHER_RUNS, "train", "guard", "ray_address")
_EVALUATION = ("tasks", "seed", "eval")
_GRADING = ("grader", "metric", "filter", "columns")
_ONE_COMMAND_ONLY = ("plan", "trust_tasks", "check")


def remember_training(config: Config, run: RunFolder, has_work: bool) -> None:
    """A finished training leaves alone whatever a sweep has set since."""
    is_swept = bool(run.state.evaluation.evaluated)
    keys = list(_STUDY) if has_work else [key for key in _OTHER_RUNS if getattr(config, key)]
    if has_work or not is_swept:
        keys += ["data_dir", "judge", "reward"]
        if config.tasks:
            keys += _EVALUATION
        elif has_work and not is_swept:
            keys.append("seed")
    _save(config, run, keys)


def remember_other_runs(request: Request, config: Config, run: RunFolder) -> None:
    """A finished main run still stores what a command says of its study's other runs, even that there are none."""
    if keys := [key for key in (*_OTHER_RUNS, "guard") if request.names(key)]:
        _save(config, run, keys)


def remember_evaluation(config: Config, run: RunFolder) -> None:
    _save(config, run, ("model", "checkpoints", "data_dir", *_EVALUATION))


def remember_scorers(config: Config, run: RunFolder) -> None:
    _save(config, run, ("judge", "reward"))


def remember_graders(request: Request, config: Config, run: RunFolder) -> None:
    """A grader that was given for named tasks stays with those tasks."""
    own, stored = _portable(config)["eval"], asdict(stored_config(run).eval)
    per_task = own["per_task"]
    if not request.config.tasks:
        stored |= {key: own[key] for key in _GRADING}
    elif named := {key: own[key] for key in _GRADING if request.names(f"eval.{key}")}:
        per_task |= {name: per_task.get(name, {}) | named for name in map(name_of, config.tasks)}
    run.save_settings({"eval": stored | {"per_task": per_task}})


def remember_report(report: Report, compared: Mapping[str, str], run: RunFolder) -> None:
    stored, report = stored_config(run), replace(report, loggers=[])
    values: dict[str, Any] = {} if report == replace(stored.report, loggers=[]) else {"report": report}
    if compared or stored.compare:
        values |= {"compare": list(compared), "compare_folders": dict(compared)}
    if values and not run.has_lost_its_state:
        run.save_settings(values)


def _save(config: Config, run: RunFolder, keys: Iterable[str]) -> None:
    values = _portable(config)
    if run.stored_settings():
        stored, keys = asdict(stored_config(run)), [*keys, "description"] if config.description else keys
        values = {key: values[key] for key in keys if values[key] != stored[key]}
    run.save_settings(values)


def _portable(config: Config) -> dict[str, Any]:
    """With absolute paths, so that a later command can run from another folder."""
    values = {key: value for key, value in asdict(config).items() if key not in _ONE_COMMAND_ONLY}
    values["tasks"] = [absolute_task(task) for task in config.tasks]
    values["checkpoints"] = absolute_entries(config.checkpoints)
    for key in ("out", "data_dir", "model", "branch_from"):
        values[key] = _absolute_if_there(values[key])
    for settings in (values["eval"], *values["eval"]["per_task"].values()):
        if settings.get("grader"):
            settings["grader"] = absolute_function(settings["grader"])
    for settings in (values["train"], *values["phases"].values()):
        settings |= _absolute_training_keys(settings)
    values["variants"] = {
        name: _absolute_training_keys(variant_keys(keys)) for name, keys in config.variants.items() if keys is not None
    }
    values["guard"]["tasks"] = [absolute_task(task) for task in config.guard.tasks]
    if not config.judge.url:
        values["judge"]["model"] = _absolute_if_there(config.judge.model)
    if config.reward.model != OWN_LOG_PROB:
        values["reward"]["model"] = _absolute_if_there(config.reward.model)
    return values


def _absolute_training_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `train`, of a phase, or the dotted ones of a variant."""
    ways: dict[str, Callable[[Any], Any]] = {
        "data": _absolute_data,
        "reward": absolute_function,
        "replay_prompts": _absolute_if_there,
        "original": _absolute_if_there,
        "model": _absolute_if_there,
    }
    names = {key: re.sub(r"^(train|phases\.[^.]+)\.", "", key) for key in settings}
    return {key: ways[names[key]](value) if value and names[key] in ways else value for key, value in settings.items()}


def _absolute_if_there(name: str | None) -> str | None:
    return str(Path(name).expanduser().resolve()) if name and Path(name).expanduser().exists() else name


def _absolute_data(data: Any) -> Any:
    if isinstance(data, dict):
        return {absolute_if_file(source): weight for source, weight in data.items()}
    if isinstance(data, list):
        return [absolute_if_file(source) for source in data]
    return data and absolute_if_file(data)
