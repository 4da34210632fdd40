"""The config of one of a study's `variants`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tf_train.config.compose import with_training_keys
from tf_train.config.schema import Config, Phase, usual_lr
from tf_train.errors import UserError, did_you_mean

_MULTIPLE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)x", re.IGNORECASE)


def varied(study: Config, keys: Mapping[str, Any]) -> Config:
    if "seed" in keys and study.seeds:
        raise UserError("it sets a seed, and so does seeds=. Keep one of them.")
    dropped = {key for key, value in keys.items() if value is None and re.fullmatch(r"phases\.[^.]+", key)}
    for name in {key.removeprefix("phases.") for key in dropped} - study.phases.keys():
        if hint := did_you_mean(name, study.phases):
            raise UserError(f"the study has no phase {name} to drop.{hint}")
    relative = {key: value for key, value in keys.items() if _is_relative_rate(key, value)}
    phases = {name: phase for name, phase in study.phases.items() if f"phases.{name}" not in dropped}
    plain = {key: value for key, value in keys.items() if key not in {*dropped, *relative}}
    config = with_training_keys(replace(study, phases=phases), plain)
    for key, value in relative.items():
        config = replace(config, phases=_with_relative_rate(key, value, study, config))
    return replace(config, seed=study.seed, seeds=[config.seed] if "seed" in keys else config.seeds)


def _is_relative_rate(key: str, value: object) -> bool:
    is_rate = re.fullmatch(r"(train|phases\.[^.]+)\.lr", key)
    return bool(is_rate and isinstance(value, str) and (value == "auto" or _MULTIPLE.fullmatch(value)))


def _with_relative_rate(key: str, value: str, study: Config, variant: Config) -> dict[str, Phase]:
    """0.2x is a fifth of the study's own rate. auto is that rate, times ten if the variant turns LoRA on."""
    named = [name for name, phase in variant.phases.items() if phase.trains]
    if key != "train.lr" and not (named := [name for name in named if key == f"phases.{name}.lr"]):
        raise UserError(f"{key}: the study trains no such phase.")
    phases = dict(variant.phases)
    for name in named:
        method, before = str(phases[name].method), study.phases.get(name, Phase())
        usual = usual_lr(method, study.train.lora_rank > 0)
        rate = next(each for each in (before.lr, study.train.lr, usual) if each is not None)
        factor = usual_lr(method, variant.train.lora_rank > 0) / usual if value == "auto" else float(value[:-1])
        phases[name] = replace(phases[name], lr=float(f"{rate * factor:.6g}"))
    return phases
