"""A user's study file, in the form that the shipped studies have."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from tf_train.config.keys import check_known, flatten
from tf_train.errors import UserError

_MAX_BYTES = 1 << 20
_MAX_NODES = 100_000


def read_study_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"study={path}: no such file.")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"study={path} is past the limit of 1 MiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not isinstance(plain := yaml.safe_load(text), dict):
            raise UserError(f"{path} must hold keys and values, such as 'phases:'.")
        _check_size(plain, path)
        # OmegaConf's own loader reads 1e-5 as a number, and refuses a key that stands twice.
        study: Any = OmegaConf.to_container(OmegaConf.create(text))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if isinstance(study.get("phases"), list):
        study["phases"] = _by_name(study["phases"], path)
    phases = study.get("phases", {})
    if not isinstance(phases, dict):
        raise UserError(f"{path}: 'phases' must hold the phases, by name or as a list.")
    if empty := [name for name, phase in phases.items() if not isinstance(phase, dict)]:
        raise UserError(f"{path}: phases.{empty[0]} needs keys, such as 'method: sft'.")
    if isinstance(study.get("tasks"), str):
        study["tasks"] = [study["tasks"]]
    if isinstance(study.get("defaults"), list) and "_self_" not in study["defaults"]:
        study["defaults"].append("_self_")
    for key in flatten({key: value for key, value in study.items() if key != "defaults"}):
        check_known(key, f"{path}: ")
    return study


def _check_size(value: object, path: Path) -> None:
    """YAML's aliases can make a short file endless."""
    pending, seen = [value], 0
    while pending:
        if (seen := seen + 1) > _MAX_NODES:
            raise UserError(f"{path} expands to more than {_MAX_NODES:,} values.")
        node = pending.pop()
        if isinstance(node, dict):
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _by_name(phases: list[Any], path: Path) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for number, phase in enumerate(phases, 1):
        if not isinstance(phase, dict) or "name" not in phase:
            raise UserError(f"{path}: phase {number} has no name.")
        if (name := str(phase.pop("name"))) in named:
            raise UserError(f"{path}: two phases are named {name}.")
        named[name] = phase
    return named
