"""What the schema's types cannot say. Checks refuse; they never rewrite the config."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tf_train.config.keys import walk
from tf_train.config.per_task import our_name, settings_for
from tf_train.config.schema import COLUMNS, METHODS, VLLM_OPTIONS, Config, Eval, Judge, Phase
from tf_train.errors import UserError, did_you_mean

_MOST_RUNS = 500
_REMEDIES = ("replay", "anchor", "eaft")
_SETTINGS_OF_REMEDIES = {
    **dict.fromkeys(("replay_prompts", "replay_tokens", "original"), ("replay", "anchor")),
    "anchor_rows": ("anchor",),
}
_NOT_IN_GRPO = (
    "self-replay, the anchor and EAFT are for SFT. In GRPO the KL loss holds the model near its start: raise "
    "train.verl.grpo.actor_rollout_ref.actor.kl_loss_coef. Or add a recovery phase: "
    "'phases.recovery={method:sft,replay:1,steps:20}'."
)


def check(config: Config) -> None:
    check_limits(config, "")
    _check_variants(config)
    _check_sweep(config)
    _check_task_settings(config.eval, "eval.")
    for name in config.eval.per_task:
        _check_task_settings(settings_for(config.eval, our_name(name)), f"eval.per_task.{name}.")
    _check_holdout(config.train.holdout)
    _check_judge(config.judge)
    if config.train.lora_alpha and not config.train.lora_rank and not config.branch_from:
        raise UserError("train.lora_alpha is set, but train.lora_rank=0 trains all weights. Set a rank.")
    for name, phase in config.phases.items():
        _check_phase(name, phase, config)
    for name in config.control:
        if name not in config.phases:
            raise UserError(f"control: the study has no phase {name}.{did_you_mean(name, config.phases)}")


def _check_variants(config: Config) -> None:
    for name, variant in config.variants.items():
        if not re.fullmatch(r"\w[\w-]{0,63}", str(name)) or not isinstance(name, str):
            raise UserError(f"variants.{name}: the name is that of a folder. Use letters, digits, _ and -.")
        if variant is not None and not isinstance(variant, dict):
            raise UserError(f"variants.{name} takes keys, such as variants.{name}.train.lr=1e-5, or null to drop it.")
    if len(set(config.seeds)) < len(config.seeds):
        raise UserError("seeds= has a seed twice, which would give the same run twice.")
    if (runs := (1 + len(config.variants)) * max(1, len(config.seeds))) > _MOST_RUNS:
        raise UserError(f"variants and seeds make {runs:,} runs, past the limit of {_MOST_RUNS}.")


def _check_task_settings(settings: Eval, prefix: str) -> None:
    check_limits(settings, prefix)
    if settings.samples > 1 and settings.temperature == 0:
        raise UserError(
            f"{prefix}samples={settings.samples} at {prefix}temperature=0 would repeat one greedy answer. "
            "Raise the temperature, or take one sample."
        )


def _check_holdout(holdout: Any) -> None:
    is_count = type(holdout) is int and holdout >= 0
    is_share = type(holdout) is float and 0 <= holdout < 1
    if not (holdout in (None, "auto") or is_count or is_share):
        raise UserError(f"train.holdout={holdout} must be a whole number of rows, a share such as 0.1, or auto.")


def _check_judge(judge: Judge) -> None:
    if judge.url and not re.fullmatch(r"https?://[^\s@?#]+", judge.url):
        raise UserError("judge.url must look like http://host:8000/v1. A key goes in the variable judge.key_variable.")
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.key_variable):
        raise UserError("judge.key_variable takes the name of an environment variable, in capitals, and not the key.")


def _check_sweep(config: Config) -> None:
    given = config.checkpoints
    by_step = given if isinstance(given, dict) else dict(enumerate(given if isinstance(given, list) else [given]))
    well_formed = by_step and all(type(s) is int and s >= 0 and e and type(e) is str for s, e in by_step.items())
    if given is not None and not well_formed:
        raise UserError("checkpoints= takes a folder or hub id, a list of them, or one for each step: '{10:a,20:b}'.")
    for option in config.eval.vllm:
        if option not in VLLM_OPTIONS:
            hint = did_you_mean(option, VLLM_OPTIONS)
            raise UserError(f"eval.vllm.{option} is not passed on.{hint} These are: {', '.join(VLLM_OPTIONS)}.")


def check_limits(section: Any, prefix: str) -> None:
    """What the schema declares of each key. The limits of a list hold for each of its items."""
    for key, declared, value in walk(section, prefix):
        if declared.name == "columns" and (unknown := sorted(value.keys() - COLUMNS)):
            raise UserError(
                f"{key}.{unknown[0]}: the key is our name, one of {', '.join(COLUMNS)}. The value is yours."
            )
        if isinstance(value, list) and declared.type is not Any:
            if any(isinstance(item, list | dict) for item in value):
                raise UserError(f"{key}= takes a flat list, with no brackets inside it.")
            for item in value:
                _check_value(key, item, declared.metadata)
        elif value is not None:
            _check_value(key, value, declared.metadata)


def _check_value(key: str, value: Any, rules: Mapping[str, Any]) -> None:
    if value == "":
        raise UserError(f"{key}= is empty. {rules['help']}.")
    if "one_of" in rules and value not in rules["one_of"]:
        raise UserError(f"{key}={value} is not supported. Choose from: {', '.join(rules['one_of'])}.")
    if "least" in rules and not (math.isfinite(value) and value >= rules["least"]):
        raise UserError(f"{key}={value} must be a finite number, {rules['least']} or more.")
    if "most" in rules and value > rules["most"]:
        raise UserError(f"{key}={value} is past the limit of {rules['most']:,}.")


def _check_phase(name: str, phase: Phase, config: Config) -> None:
    key = f"phases.{name}"
    if name == "base" or not re.fullmatch(r"[^\W\d][\w-]{0,63}", name):
        raise UserError(f"{key}: a phase's name starts with a letter, has no spaces or dots, and is not 'base'.")
    if phase.method not in METHODS:
        hint = did_you_mean(name, set(config.phases) - {name}) if phase.method is None else ""
        raise UserError(f"{key}.method must be one of {', '.join(METHODS)}, and is {phase.method or 'not set'}.{hint}")
    check_limits(replace(config.train, **phase.overrides()), f"{key}.")
    if phase.steps is not None and phase.epochs is not None:
        raise UserError(f"{key} has both steps and epochs. Keep one, and set the other to null.")
    if phase.method == "grpo" and any(map(phase.overrides().get, (*_REMEDIES, *_SETTINGS_OF_REMEDIES))):
        raise UserError(f"{key}: {_NOT_IN_GRPO}")
    if phase.data and phase.method == "sft" and phase.overrides().get("replay", config.train.replay) == 1:
        raise UserError(f"{key}.data would go unused, since replay=1 fills every batch. Lower it, or drop the data.")
    of_blends, of_training = {"toward", "weights", "search"}, set(phase.overrides())
    foreign = {"sft": {"reward", "algorithm", "count", *of_blends}, "grpo": {"count", *of_blends}}
    foreign |= {"blend": {"count", *of_training}, "average": of_blends | of_training}
    for setting in sorted(foreign[phase.method]):
        if getattr(phase, setting) is not None:
            raise UserError(f"{key}.{setting} has no meaning when the method is {phase.method}.")
    if phase.count is not None and phase.count < 2:
        raise UserError(f"{key}.count={phase.count} must be 2 or more.")
    weights = phase.weights
    if weights is not None and not (weights and all(isinstance(w, float) and 0 < w < 1 for w in weights)):
        raise UserError(f"{key}.weights must be a list of shares between 0 and 1, such as [0.25,0.5].")


def check_defaults_apply(config: Config, given: Collection[str]) -> None:
    """Refuse a `train.*` argument that would change nothing, because every phase has a value of its own."""
    trained = {name: phase for name, phase in config.phases.items() if phase.trains}
    for key in sorted(given):
        setting = key.removeprefix("train.")
        rivals = {"steps", "epochs"} if setting == "steps" else {setting}
        if key != setting and trained and all(rivals & phase.overrides().keys() for phase in trained.values()):
            raise UserError(
                f"{key} has no effect: every phase sets its own. Use phases.{next(iter(trained))}.{setting}=."
            )
    for method in {key.split(".")[2] for key in given if key.startswith("train.verl.")}:
        # A variant may have such a phase, and one without a method is the run's.
        if trained and not config.variants and all(phase.method not in (method, None) for phase in trained.values()):
            raise UserError(f"train.verl.{method}.* has no effect: the study has no {method.upper()} phase.")
    for setting in ("reward", "algorithm"):
        if getattr(config.train, setting) and trained and all(phase.method == "sft" for phase in trained.values()):
            raise UserError(f"train.{setting} has no effect: the study has no GRPO phase.")
    if trained:
        _check_remedies_apply(config, list(trained.values()), given)


def _check_remedies_apply(config: Config, phases: list[Phase], given: Collection[str]) -> None:
    supervised = [replace(config.train, **phase.overrides()) for phase in phases if phase.method == "sft"]
    for remedy in (each for each in _REMEDIES if getattr(config.train, each) and not supervised):
        raise UserError(f"train.{remedy}: {_NOT_IN_GRPO}")
    if "train.data" in given and [each.replay for each in supervised] == [1] * len(phases):
        raise UserError(
            "train.data would go unused, since train.replay=1 fills every batch. Lower it, or drop the data."
        )
    named = {key.rpartition(".")[2]: key for key in sorted(given) if key.startswith(("train.", "phases."))}
    for setting, remedies in _SETTINGS_OF_REMEDIES.items():
        is_used = any(name in named or any(getattr(each, name) for each in supervised) for name in remedies)
        if setting in named and not is_used and not config.variants:
            lacking = "self-replay or the anchor" if "replay" in remedies else "the anchor"
            raise UserError(f"{named[setting]} has no effect without {lacking}. Add train.anchor=1, for example.")


def require(value: str | None, key: str, example: str) -> str:
    if value is None:
        raise UserError(f"{key} is not set. Add {key}={example}, for example.")
    return value
