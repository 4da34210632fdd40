"""From `key=value` arguments, or from Python's keywords, to a checked `Request`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from tf_train.config.arguments import without_interpolation
from tf_train.config.checks import check, check_defaults_apply
from tf_train.config.keys import (
    OF_ONE_TASK,
    TRAINING_SECTIONS,
    check_known,
    flatten,
    holds_a_mixture,
    is_a_list,
    takes_a_list,
    variant_keys,
    within_variant,
)
from tf_train.config.overrides import Override, read_override, several_values
from tf_train.config.schema import Config, Phase
from tf_train.errors import UserError, first_line

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package, and a checkout keeps it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_MOST_STUDY_BYTES, _MOST_STUDY_NODES = 1 << 20, 100_000
_BY_NAME = re.compile(r"(?P<section>report\.(names|trained_on))\.(?P<name>.+)")


class Request(NamedTuple):
    """What a user asked for, before anything is taken from the run."""

    config: Config
    given: set[str]  # the keys that they named
    in_study_file: frozenset[str] = frozenset()

    def names(self, *keys: str) -> bool:
        """Whether the command names one of these, or a key under one."""
        return any(f"{each}.".startswith(f"{key}.") for each in self.given for key in keys)

    def chooses(self, key: str) -> bool:
        """Whether the command or its study sets it."""
        is_default = attrgetter(key)(self.config) == attrgetter(key)(Config())
        return self.names(key) or key in self.in_study_file or not is_default


def compose_config(arguments: Sequence[str]) -> Request:
    return _compose([read_override(argument) for argument in arguments])


def compose_keywords(keywords: Mapping[str, object]) -> Request:
    """Values are taken as they are: no grammar, and no ${interpolation}."""
    for key in keywords:
        check_known(key)
    return _compose(
        [Override(key, without_interpolation(value), f"{key}={value!r:.60}") for key, value in keywords.items()]
    )


def with_training_keys(config: Config, keys: Mapping[str, object]) -> Config:
    """The config that a command would have had with these keys too. They are keys of how the model trains."""
    sections = {name: value for name, value in asdict(config).items() if name in TRAINING_SECTIONS}
    given: set[str] = set()
    with _explaining("the config"):
        composed: Any = OmegaConf.merge(OmegaConf.structured(Config), cast(dict, without_interpolation(sections)))
    for key, value in keys.items():
        with _explaining(f"{key}={value}"):
            given |= _set(composed, key, without_interpolation(value))
    _choose_steps_or_epochs(composed, given)
    changed = OmegaConf.to_object(composed)
    config = replace(config, **{name: getattr(changed, name) for name in TRAINING_SECTIONS})
    check(config)
    check_defaults_apply(config, given)
    return config


def _compose(overrides: Sequence[Override]) -> Request:
    study = next((str(each.value) for each in reversed(overrides) if each.key == "study" and each.value), None)
    with _explaining(f"study={study}"):
        own = _register_own_study(study) if study and study not in shipped_studies() else None
        composed = deepcopy(_shipped_config(study)) if own is None else _compose_study("file")
    given: set[str] = set()
    for key, value, text in overrides:
        with _explaining(text):
            given |= _remove(composed, key) if text.startswith("~") else _set(composed, key, value)
    _choose_steps_or_epochs(composed, given)
    with _explaining("the config"):
        config = cast(Config, OmegaConf.to_object(composed))
    # With no study, a phase that has no method may be one of the run's.
    check(config if study else replace(config, phases={k: v for k, v in config.phases.items() if v.method}))
    # A default that a file's own phases all override is plain to see. Under a preset's phases it is not.
    hidden = {f"train.{key}" for key in own.get("train") or {}} if own and "defaults" in own else set()
    check_defaults_apply(config, given | hidden)
    return Request(config, given, frozenset(flatten(own or {})))


@cache
def _shipped_config(study: str | None) -> DictConfig:
    return _compose_study(study) if study else OmegaConf.structured(Config)


def _compose_study(name: str) -> DictConfig:
    ConfigStore.instance().store(name="schema", node=Config)
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", [f"study={name}"])


def _choose_steps_or_epochs(config: DictConfig, given: set[str]) -> None:
    """The one that the command names replaces the other, which its study may have."""
    for section in ("train", *(f"phases.{name}" for name in config.phases)):
        values = OmegaConf.select(config, section)
        named = {key for key in ("steps", "epochs") if f"{section}.{key}" in given and values.get(key) is not None}
        if len(named) == 2:
            raise UserError(f"{section}.steps and {section}.epochs both say how long to train. Give one of them.")
        if named == {"steps"}:
            values.epochs = None
        elif named and section != "train":
            values.steps = None


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in (CONF / "study").glob("*.yaml"))


def _register_own_study(study: str) -> dict[str, Any]:
    """A user's file joins the group of shipped studies, so that its `defaults:` can build on one of them."""
    path = Path(study).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
        raise UserError(f"study={study} is not a study. Choose from {', '.join(shipped_studies())}, or a .yaml file.")
    content = _read_study_file(path)
    ConfigStore.instance().store(group="study", name="file", node=content, package="_global_")
    return content


def _read_study_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"study={path}: no such file.")
    if path.stat().st_size > _MOST_STUDY_BYTES:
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
    if isinstance(train := study.get("train"), dict) and None not in (train.get("steps"), train.get("epochs")):
        raise UserError("the study file has both train.steps and train.epochs. Keep one.")
    return study


def _check_size(value: object, path: Path) -> None:
    """YAML's aliases can make a short file endless."""
    pending, seen = [value], 0
    while pending:
        if (seen := seen + 1) > _MOST_STUDY_NODES:
            raise UserError(f"{path} expands to more than {_MOST_STUDY_NODES:,} values.")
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


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        # Hydra wraps OmegaConf's error, which is the one that knows the key.
        inner = next((e for e in (error.__cause__, error.__context__) if isinstance(e, OmegaConfBaseException)), error)
        key = getattr(inner, "full_key", None)
        place = f" (at {key})" if key and str(key) not in what else ""
        # OmegaConf leaves its message unfilled for a list in the place of one value.
        cause = "this key takes one value, not a list or a mapping" if "$VALUE" in str(inner) else first_line(inner)
        raise UserError(f"{what}: {cause}{place}") from None


def _remove(config: DictConfig, key: str) -> set[str]:
    section, _, name = key.rpartition(".")
    if (own := within_variant(key)) != key:
        section, name = key.removesuffix(f".{own}"), own
        if isinstance(variant := OmegaConf.select(config, section), DictConfig):
            OmegaConf.update(config, section, variant_keys(cast(dict, OmegaConf.to_container(variant))), merge=False)
    holder = OmegaConf.select(config, section)
    if not isinstance(holder, DictConfig) or name not in holder:
        raise UserError(f"~{key}: there is no such key to remove.")
    with open_dict(holder):
        del holder[name]
    return {key}


def _set(config: DictConfig, key: str, value: object) -> set[str]:
    """As Hydra would, but with no + before a new phase or a key of VERL's, and a mixture replaces the old one.

    Returns the keys that this names.
    """
    check_known(key)
    if key.startswith("phases.") and (name := key.split(".")[1]) not in config.phases:
        with open_dict(config.phases):
            config.phases[name] = Phase()
    is_one_value = key in ("checkpoints", "source", "report.names") or holds_a_mixture(within_variant(key))
    if isinstance(value, dict) and not is_one_value and (key, value) != ("variants", {}):
        inner = {name for part, each in value.items() for name in _set(config, f"{key}.{part}", each)}
        return inner | {key} if "." in key else inner  # a whole section, such as eval, is named only key by key
    if isinstance(value, list) and not takes_a_list(key):
        raise several_values(key, value)
    if is_a_list(key) and isinstance(value, str | int) and not OF_ONE_TASK.fullmatch(key):
        value = [value]
    if key != (own := within_variant(key)):  # a study file may have it nested, or with dots
        name = key.split(".")[1]
        earlier = cast(dict, OmegaConf.to_container(config.variants)).get(name)
        with open_dict(config.variants):
            config.variants[name] = (variant_keys(earlier) if isinstance(earlier, dict) else {}) | {own: value}
        return {key}
    if named := OF_ONE_TASK.fullmatch(key) or _BY_NAME.fullmatch(key):
        # OmegaConf would split a name at its dots and brackets.
        section, name = OmegaConf.select(config, named["section"]), named["name"]
        with open_dict(section):
            if at := named.groupdict().get("own"):
                OmegaConf.update(section.setdefault(name, {}) or section[name], at, value, merge=False, force_add=True)
            else:
                section[name] = value
        return {key}
    OmegaConf.update(config, key, value, merge=False, force_add=True)
    return {key}
