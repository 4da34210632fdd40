"""The names that one tensor goes by, depending on what wrapped its model when it was saved."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

PEFT_PREFIX = "base_model.model."
# Modules that only images and sound pass through.
TOWERS = r"(.*\.)?(visual|vision_tower|vision_model|multi_modal_projector|audio_tower|embed_vision|embed_audio)(\..*)?"
# Where the text model lies: in a vision wrapper, in one of transformers 4, and on its own.
TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.")

_TRAINING_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DATA_PARALLEL = re.compile(r"^(base_model\.model\.)?(module\.)+")


def without_wrappers(name: str) -> str:
    """Without what torch.compile, DistributedDataParallel and FSDP add."""
    return _DATA_PARALLEL.sub(r"\1", _TRAINING_WRAPPERS.sub("", name))


def first_wrapped(names: Iterable[str]) -> str | None:
    return next((name for name in names if without_wrappers(name) != name), None)


def is_tower(name: str) -> bool:
    return re.fullmatch(TOWERS, name) is not None


def has_vision_variant(config: Mapping[str, Any]) -> bool:
    """Whether this is a vision wrapper, or the text model of one."""
    return bool(config.get("text_config")) or str(config.get("model_type")).endswith("_text")


def text_prefix(names: Iterable[str]) -> str:
    text = [name.removeprefix(PEFT_PREFIX) for name in names if not is_tower(name)]
    return next((prefix for prefix in TEXT_PREFIXES if any(name.startswith(prefix) for name in text)), "model.")


def with_text_prefix(name: str, prefix: str) -> str:
    """The name of the same module or tensor, where the text model lies under `prefix`."""
    if name.startswith(PEFT_PREFIX):
        return PEFT_PREFIX + with_text_prefix(name.removeprefix(PEFT_PREFIX), prefix)
    if old := next((each for each in TEXT_PREFIXES if name.startswith(each)), None):
        return prefix + name.removeprefix(old)
    head = "language_model.lm_head" if prefix.startswith("language_model.") else "lm_head"
    return re.sub(r"^(language_model\.)?lm_head", head, name)
