"""What sampling takes from the run that it is pointed at, so that it asks as the run's evaluation did."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.locations import locate
from tf_train.config.checks import check
from tf_train.config.compose import Request
from tf_train.config.keys import flatten
from tf_train.config.per_task import our_name
from tf_train.config.schema import Config, Eval
from tf_train.data.columns import columns_present
from tf_train.data.table import data_name
from tf_train.pipeline.settings.settle import stored_config
from tf_train.run_folder.folder import RunFolder

# These shape a prompt or a response. The others say how much a sweep scores, and on what machine.
_CARRIED = (
    *("chat_template", "system_prompt", "template_args", "few_shot", "columns", "grader"),
    *("max_tokens", "stop", "temperature", "top_p", "top_k"),
)
_CARRIED_FOR_A_TASK = (*_CARRIED, "metric", "filter")  # another task may have no such metric


def settle_checkpoints(request: Request, run: RunFolder | None) -> Config:
    """The run's model and checkpoints, unless the command names others."""
    config, stored = request.config, stored_config(run) if run else Config()
    model = config.model if request.names("model") or not stored.model else stored.model
    checkpoints = config.checkpoints if request.names("checkpoints") else stored.checkpoints or config.checkpoints
    sweep = run.state.evaluation.sweep if run else None
    if run and sweep and not request.names("checkpoints") and (sweep.commits or sweep.earlier_checkpoints):
        checkpoints = {step: each.pinned_name for step, each in locate(checkpoints, run).items()}
    check(config := replace(config, model=model, checkpoints=checkpoints or str(config.out)))
    return config


def settle_sampling(request: Request, run: RunFolder | None, files: Iterable[Path] = ()) -> Config:
    """`files` are the tables of problems that will be read."""
    config, given = request.config, request.given
    remembered = stored_config(run) if run else Config()
    stored = asdict(remembered.eval)
    own, defaults = asdict(config.eval), asdict(Eval())
    # A study file gives values without naming them on the command line.
    chosen = {key: own[key] for key in _CARRIED_FOR_A_TASK if f"eval.{key}" in given or own[key] != defaults[key]}
    if chosen.get("chat_template") is False:
        chosen.setdefault("template_args", {})

    shared = _carried(stored, _CARRIED)
    per_task = {
        our_name(name): _carried(values, _CARRIED_FOR_A_TASK) for name, values in stored.get("per_task", {}).items()
    }
    for path in files:
        per_task[data_name(path)] = _fitted(path, shared, per_task.get(data_name(path), {}))

    # What the command says of all tasks comes before what the run says of one.
    per_task = {
        name: _overridden(values, {key: chosen[key] for key in values.keys() & chosen.keys()})
        for name, values in per_task.items()
    }
    settings = replace(config.eval, **_overridden(shared, chosen), per_task={})
    for name, values in config.eval.per_task.items():
        inherited = per_task.pop(our_name(name), {})
        if values.get("chat_template") is False and (settings.template_args or inherited.get("template_args")):
            values = {"template_args": {}} | values
        per_task[name] = _overridden(inherited, values)
    settings.per_task = {name: values for name, values in per_task.items() if values}

    unset = (key for key in ("data_dir", "seed") if key not in given and not getattr(config, key))
    return replace(config, eval=settings, **{key: getattr(remembered, key) for key in unset})


def inherited_keys(asked: Config, settled: Config) -> list[str]:
    """The keys whose values `settle_sampling` has changed."""
    before, after = flatten(asdict(asked)), flatten(asdict(settled))
    return [key for key, value in after.items() if value != before.get(key) and value != {}]


def _carried(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """A greedy temperature stays behind: it would make all the samples of a checkpoint the same."""
    return {key: value for key, value in values.items() if key in keys and (key, value) != ("temperature", 0)}


def _fitted(path: Path, shared: Mapping[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The run's settings may be for other data: this file has no examples to show, and may lack those columns."""
    columns = own.get("columns", shared.get("columns"))
    fitted = dict(own)
    if columns and (present := columns_present(path, columns)) != columns:
        fitted["columns"] = present
    if shared.get("few_shot"):
        fitted["few_shot"] = None
    return fitted


def _overridden(stored: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a mapping are overridden one by one, and an empty mapping clears them all."""
    merged = {**stored, **chosen}
    for key, value in chosen.items():
        if value and isinstance(value, dict):
            merged[key] = (stored.get(key) or {}) | value
    return merged
