"""From `key=value` arguments to a checked `Config`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from tf_train.config.checks import check, check_defaults_apply
from tf_train.config.keys import check_known
from tf_train.config.schema import Config, Phase
from tf_train.config.study_file import read_study_file
from tf_train.errors import UserError, first_line

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package, and a checkout keeps it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_LISTS = (
    "tasks",
    "control",
    "other_models",
    "train.loggers",
    "eval.steps",
    "eval.stop",
    "compare",
    "report.loggers",
    "sample.steps",
)


def compose_config(arguments: Sequence[str]) -> tuple[Config, set[str]]:
    """The config, and the keys that the arguments name."""
    overrides = [_parse(argument) for argument in arguments]
    study = next((str(each.value()) for each in reversed(overrides) if each.key_or_group == "study"), None)
    ConfigStore.instance().store(name="schema", node=Config)
    with _explaining(f"study={study}"), initialize_config_dir(str(CONF), version_base="1.3"):
        own = _register_own_study(study) if study and study not in shipped_studies() else None
        composed = compose("config", [f"study={study if own is None else 'file'}"] if study else [])
    for override in overrides:
        with _explaining(str(override.input_line)):
            _apply(override, composed)
    with _explaining("the config"):
        config = cast(Config, OmegaConf.to_object(composed))
    given = {each.key_or_group for each in overrides}
    check(config)
    # A default that a file's own phases all override is plain to see. Under a preset's phases it is not.
    hidden = {f"train.{key}" for key in own.get("train") or {}} if own and "defaults" in own else set()
    check_defaults_apply(config, given | hidden)
    return config, given


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in (CONF / "study").glob("*.yaml"))


def _register_own_study(study: str) -> dict[str, Any]:
    """A user's file joins the group of shipped studies, so that its `defaults:` can build on one of them."""
    path = Path(study).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
        raise UserError(f"study={study} is not a study. Choose from {', '.join(shipped_studies())}, or a .yaml file.")
    content = read_study_file(path)
    ConfigStore.instance().store(group="study", name="file", node=content, package="_global_")
    return content


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        # Hydra wraps OmegaConf's error, which is the one that knows the key.
        inner = next((e for e in (error.__cause__, error.__context__) if isinstance(e, OmegaConfBaseException)), error)
        key = getattr(inner, "full_key", None)
        place = f" (at {key})" if key and str(key) not in what else ""
        raise UserError(f"{what}: {first_line(inner)}{place}") from None


def _parse(argument: str) -> Override:
    if "=" not in argument and not argument.startswith("~"):
        raise UserError(f"'{argument}' is not of the form key=value. See --help.")
    try:
        override = OverridesParser.create().parse_overrides([argument])[0]
    except HydraException as error:
        raise UserError(
            f"cannot read '{argument}': {first_line(error)}. Quote a value that has special characters: "
            "\"key='a (b)'\"."
        ) from None
    key = override.key_or_group
    check_known(key)
    if override.is_sweep_override():
        raise UserError(f"{argument} gives several values. A list goes in brackets: '{key}=[a,b]'.")
    return override


def _apply(override: Override, config: DictConfig) -> None:
    """As Hydra would, but with no + before a new phase or a key of VERL's, and a mixture replaces the old one."""
    key, value = override.key_or_group, override.value()
    if override.is_delete():
        section, _, name = key.rpartition(".")
        holder = OmegaConf.select(config, section)
        if not isinstance(holder, DictConfig) or name not in holder:
            raise UserError(f"{override.input_line}: there is no such key to remove.")
        with open_dict(holder):
            del holder[name]
        return
    _set(config, key, value)


def _set(config: DictConfig, key: str, value: object) -> None:
    check_known(key)
    if key.startswith("phases.") and (name := key.split(".")[1]) not in config.phases:
        with open_dict(config.phases):
            config.phases[name] = Phase()
    if isinstance(value, dict) and not re.fullmatch(r"(train|phases\.[^.]+)\.data|checkpoints|source", key):
        for inner, each in value.items():
            _set(config, f"{key}.{inner}", each)
    else:
        if key.endswith(("stop", "system_prompt")):  # Hydra's grammar has no way to write a new line
            value = _with_new_lines(value)
        value = [value] if key in _LISTS and isinstance(value, str | int) else value
        OmegaConf.update(config, key, value, merge=False, force_add=True)


def _with_new_lines(value: object) -> object:
    """\\n is a new line, except where it starts a LaTeX command such as \\neq."""
    if isinstance(value, list):
        return [_with_new_lines(each) for each in value]
    return re.sub(r"\\n(?!(?:e|eq|u|abla|ot|otin)\b)", "\n", value) if isinstance(value, str) else value
