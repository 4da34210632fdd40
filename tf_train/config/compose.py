"""From `key=value` arguments to a checked `Config`."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tf_train.config.checks import check
from tf_train.config.keys import walk
from tf_train.config.schema import Config
from tf_train.errors import UserError, did_you_mean, first_line

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package, and a checkout keeps it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_OPEN_SECTIONS = ("train.verl.sft.", "train.verl.grpo.")


def compose_config(arguments: Sequence[str]) -> tuple[Config, set[str]]:
    """The config, and the keys that the arguments name."""
    parsed = [_parse(argument) for argument in arguments]
    study = next((str(each.value()) for each in reversed(parsed) if each.key_or_group == "study"), None)
    studies = sorted(path.stem for path in (CONF / "study").glob("*.yaml"))
    if study is not None and study not in studies:
        raise UserError(f"study={study} is not a study. Choose from: {', '.join(studies)}.")
    ConfigStore.instance().store(name="schema", node=Config)
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            composed = compose("config", [_for_hydra(each) for each in parsed])
        config = cast(Config, OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException) as error:
        cause = f": {first_line(error.__cause__)}" if error.__cause__ else ""
        raise UserError(first_line(error).removeprefix("Error merging override ") + cause) from None
    config.study = study
    check(config)
    return config, {each.key_or_group for each in parsed}


def _parse(argument: str) -> Override:
    if "=" not in argument:
        raise UserError(f"'{argument}' is not of the form key=value. See --help.")
    try:
        override = OverridesParser.create().parse_overrides([argument])[0]
    except HydraException as error:
        raise UserError(
            f"cannot read '{argument}': {first_line(error)}. Quote a value that has special characters: "
            "\"key='a (b)'\"."
        ) from None
    key, known = override.key_or_group, [name for name, _, _ in walk(Config())]
    if not key.startswith(_OPEN_SECTIONS) and not any(f"{name}.".startswith(f"{key}.") for name in known):
        raise UserError(f"unknown key {key}.{did_you_mean(key, known)} See --help for all keys.")
    if override.is_sweep_override():
        raise UserError(f"{argument} gives several values. A list goes in brackets: '{key}=[a,b]'.")
    return override


def _for_hydra(override: Override) -> str:
    key, value = override.key_or_group, str(override.input_line).partition("=")[2]
    if override.is_delete():
        return str(override.input_line)
    if key == "tasks" and isinstance(override.value(), str):
        return f"tasks=[{value}]"
    # Hydra wants a + before a key that the schema does not list, and ours cannot list VERL's.
    return f"{'++' if f'{key}.'.startswith(_OPEN_SECTIONS) else ''}{key}={value}"
