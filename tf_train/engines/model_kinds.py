"""Which kinds of model transformers itself knows. vLLM serves some others, with no code of the model's."""

from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

from tf_train.data.json_file import read_json
from tf_train.errors import UserError


def is_known(folder: Path) -> bool:
    """By the table of names, since vLLM adds its own kinds to that of classes."""
    return _kind(folder) in CONFIG_MAPPING_NAMES


def unknown_kind(folder: Path, way_out: str) -> UserError:
    return UserError(
        f"{folder}: a model's own code is never run, and transformers {transformers.__version__} does not know the "
        f"model type '{_kind(folder)}', {way_out}"
    )


def restore_config_class(folder: Path) -> None:
    """For some kinds, such as Qwen3.5, vLLM puts a class of its own in transformers' place, with other keys."""
    kind = _kind(folder)
    CONFIG_MAPPING.register(kind, getattr(transformers, CONFIG_MAPPING_NAMES[kind]), exist_ok=True)


def _kind(folder: Path) -> str:
    return str(read_json(folder / "config.json").get("model_type"))
