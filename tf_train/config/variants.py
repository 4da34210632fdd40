"""A study's `variants` and `seeds`: the runs that they make, and the config of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tf_train.config.compose import with_training_keys
from tf_train.config.keys import variant_keys
from tf_train.config.schema import Config, Phase, usual_lr
from tf_train.errors import UserError, did_you_mean

_MULTIPLE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)x", re.IGNORECASE)


@dataclass(frozen=True)
class Repeat:
    """One of a study's runs. The plain study with its first seed has no name, since it is the main run."""

    name: str
    variant: str | None
    seed: int | None


def repeats(config: Config) -> list[Repeat]:
    """Seed by seed, so that a study that is cut short has already compared all of its variants."""
    variants = [None, *(name for name, keys in config.variants.items() if keys is not None)]
    seeds: list[int | None] = [*config.seeds] or [None]
    return [
        Repeat("-".join(filter(None, [variant, f"seed_{seed}" if place else None])), variant, seed)
        for place, seed in enumerate(seeds)
        for variant in variants
    ]


def config_of(repeat: Repeat, study: Config) -> Config:
    """Every run keeps the study's `seed`, which the samples of its evaluation are drawn with."""
    if not repeat.name:
        return study
    config = replace(study, variants={}, control=[], other_models=[])
    config = replace(config, seeds=[] if repeat.seed is None else [repeat.seed])
    if repeat.variant is None:
        return config
    try:
        return _varied(config, variant_keys(study.variants[repeat.variant]))
    except UserError as error:
        raise UserError(f"variants.{repeat.variant}: {error}") from None


def _varied(study: Config, keys: Mapping[str, Any]) -> Config:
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
