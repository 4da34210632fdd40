"""`eval.per_task.NAME.*`: one task's own values for some of the `eval.*` keys."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tf_train.config.schema import ABILITIES, ABILITY_TASKS, PER_TASK, PUBLISHED_NAMES, Eval
from tf_train.errors import UserError, did_you_mean, first_line
from tf_train.terminal import warn


def our_name(task: str) -> str:
    """math500, for the published hendrycks_math_500."""
    return PUBLISHED_NAMES.get(task.lower(), task)


def settings_for(settings: Eval, task: str, group: str | None = None) -> Eval:
    by_name = {our_name(name): name for name in settings.per_task}
    for name in (ABILITIES if task in ABILITY_TASKS else group, task):
        if name in by_name:
            settings = replace(settings, **_own_values(by_name[name], settings.per_task[by_name[name]]))
    return settings


def is_scored_until_decided(settings: Eval, task: str, group: str | None = None) -> bool:
    asked = settings_for(settings, task, group).until_decided
    return task in ABILITY_TASKS if asked is None else asked


def _with_abilities(names: Collection[str]) -> set[str]:
    """Its members are tasks of their own, and still take the settings of its name."""
    return {*names, *(ABILITIES for name in names if name in ABILITY_TASKS)}


def unlimited(settings: Eval) -> Eval:
    per_task = {name: {k: v for k, v in own.items() if k != "limit"} for name, own in settings.per_task.items()}
    return replace(settings, limit=None, per_task=per_task)


def stops_early(settings: Eval) -> bool:
    """Whether the user has turned `until_decided` on for any task."""
    return settings.until_decided or any(settings_for(settings, name).until_decided for name in settings.per_task)


def _own_values(name: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise UserError(f"eval.per_task.{name} takes keys, such as eval.per_task.{name}.max_tokens=64.")
    for key in values.keys() - PER_TASK:
        hint = did_you_mean(key, PER_TASK)
        raise UserError(f"unknown key eval.per_task.{name}.{key}.{hint} A task can set: {', '.join(PER_TASK)}.")
    values = values | ({"stop": [values["stop"]]} if isinstance(values.get("stop"), str) else {})
    texts = {key: value for key, value in values.items() if key == "system_prompt" and isinstance(value, str)}
    try:
        others = {key: value for key, value in values.items() if key not in texts}
        typed = cast(Eval, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Eval), others)))
    except OmegaConfBaseException as error:
        raise UserError(f"eval.per_task.{name}.{error.full_key}: {first_line(error)}") from None
    return {key: getattr(typed, key) for key in others} | texts


def refuse_absent_tasks(named: Collection[str], names: Collection[str]) -> None:
    """The task that was meant would be scored without its settings."""
    names = _with_abilities(names)
    for name in sorted(each for each in named if our_name(each) not in names):
        raise UserError(
            f"eval.per_task.{name}: there is no such task in tasks=.{did_you_mean(name.lower(), names)} "
            "Name that task, or leave its keys out."
        )


def check_task_names(settings: Eval, names: Collection[str]) -> None:
    """A study may have settings for a task that this command leaves out. A near miss is a mistake."""
    names = _with_abilities(names)
    for name in settings.per_task:
        if our_name(name) not in names:
            absent = f"eval.per_task.{name}: there is no such task in tasks=."
            if hint := did_you_mean(name.lower(), set(names) - settings.per_task.keys(), closeness=0.8):
                raise UserError(absent + hint)
            warn(f"{absent} Its settings have no effect.")
