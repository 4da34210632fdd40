"""The schema as a flat list of dotted keys."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any

from tf_train.config.schema import Config, Phase
from tf_train.errors import UserError, did_you_mean

_MAPPINGS = (
    ".sft",
    ".grpo",
    ".data",
    ".vllm",
    ".template_args",
    ".columns",
    ".per_task",
    ".trained_on",
    "source_columns",
)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted name, the declaration and the value of each documented key under a config section."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{declared.name}.")
        elif "help" in declared.metadata:
            yield prefix + declared.name, declared, value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def check_known(key: str, where: str = "") -> None:
    """Accept a key, a section, or anything under a key that holds a mapping."""
    known = [name for name, _, _ in walk(Config()) if name != "phases"]
    if key.partition(".")[0] == "phases":
        phase = ".".join(key.split(".")[:2])
        settings = [each.name for each in fields(Phase) if each.name != "verl"] + ["verl.sft", "verl.grpo"]
        known = [f"{phase}.{setting}" for setting in settings]
        if key.split(".")[2:3] in (["lora_rank"], ["lora_alpha"]):
            raise UserError(f"{where}{key}: all phases train one adapter. Set train.{key.split('.')[2]}.")
    mappings = tuple(f"{name}." for name in known if name.endswith(_MAPPINGS))
    if not key.startswith(mappings) and not any(f"{name}.".startswith(f"{key}.") for name in known):
        raise UserError(f"{where}unknown key {key}.{did_you_mean(key, known)} See --help for all keys.")
