"""Models that the installed transformers would silently compute wrongly: mended if a few lines do, else refused."""

import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from tf_train.data.json_file import read_json
from tf_train.errors import UserError

OLMO3_MENDED_IN = Version("5.13")
_OLMO3_THETA = 500_000.0


def installed_transformers() -> Version:
    return Version(Version(metadata.version("transformers")).base_version)


@cache
def mend_transformers() -> None:
    """For the whole process, since VERL and vLLM call transformers themselves. Call it before a config is read."""
    import transformers

    # SDPA cannot cap attention scores. Before 5.21, transformers used it all the same.
    transformers.Gemma2PreTrainedModel._supports_sdpa = transformers.VaultGemmaPreTrainedModel._supports_sdpa = False

    config = transformers.Olmo3Config
    read, written = config.from_dict, config.to_diff_dict
    config.from_dict = staticmethod(lambda stored, **options: read(olmo3_for_every_version(stored), **options))
    config.to_diff_dict = lambda self: olmo3_for_every_version(written(self))
    if installed_transformers() < OLMO3_MENDED_IN:
        _scale_only_full_attention()


def olmo3_for_every_version(config: Mapping[str, Any]) -> dict[str, Any]:
    """Versions 4, 5.0 and 5.13 each write RoPE in a form of their own, and silently misread some of the others'."""
    rope = config.get("rope_parameters") or {}
    full = {**rope.get("full_attention", rope), **(config.get("rope_scaling") or {})}
    theta = full.pop("rope_theta", config.get("rope_theta", _OLMO3_THETA))
    full.setdefault("rope_type", full.get("type", "default"))
    sliding = {"rope_type": "default", "rope_theta": theta} | (rope.get("sliding_attention") or {})
    by_layer = {"full_attention": full | {"rope_theta": theta}, "sliding_attention": sliding}
    return {**config, "rope_theta": theta, "rope_scaling": full, "rope_parameters": by_layer}


def _scale_only_full_attention() -> None:
    """Olmo 3 applies YaRN to those layers alone, and keeps its rotations in float32."""
    from transformers.models.olmo3.modeling_olmo3 import Olmo3Attention, Olmo3RotaryEmbedding

    scaled, attend = Olmo3RotaryEmbedding.forward, Olmo3Attention.forward

    def both_rotations(self: Any, x: Any, position_ids: Any) -> tuple[Any, ...]:
        frequencies, _ = self.compute_default_rope_parameters(self.config, x.device)
        angles = (position_ids[..., None].float() * frequencies).tile(2)
        return *scaled(self, x.new_empty(0).float(), position_ids), angles.cos(), angles.sin()

    def with_own_rotation(self: Any, hidden_states: Any, position_embeddings: Any, *args: Any, **kwargs: Any) -> Any:
        own = position_embeddings[2:] if self.attention_type == "sliding_attention" else position_embeddings[:2]
        return attend(self, hidden_states, own, *args, **kwargs)

    Olmo3RotaryEmbedding.forward, Olmo3Attention.forward = both_rotations, with_own_rotation


Config = Mapping[str, Any]

# benchmarks/library_versions.py compared this version with the older ones, and found the faults below.
_COMPARED = Version("5.27")
_ONE_READER = threading.Lock()  # transformers' lazy imports fail when threads race for them
_PROVENANCE = ("transformers_version", "model_type", "_name_or_path")


@dataclass(frozen=True)
class _Fault:
    kind: str | None  # None for every kind
    mended_in: Version
    cause: str
    applies: Callable[[Config], Any] = lambda _: True


def _has_own_sliding_rope(config: Config) -> bool:
    read = olmo3_for_every_version(config)
    return read["rope_parameters"]["sliding_attention"] != {"rope_type": "default", "rope_theta": read["rope_theta"]}


def _has_mamba_groups(config: Config) -> bool:
    return config.get("mamba_n_groups", 1) != 1


_ONE_GROUP = "normalises its groups of channels as one"
_FAULTS = (
    _Fault("mamba2", Version("5.23"), _ONE_GROUP, lambda config: config.get("n_groups") != 1),
    _Fault("bamba", Version("5.23"), _ONE_GROUP, _has_mamba_groups),
    _Fault("granitemoehybrid", Version("5.23"), _ONE_GROUP, _has_mamba_groups),
    _Fault("bamba", Version("5.15"), "rotates all of each attention head, where the model rotates half"),
    _Fault("nemotron_h", Version("5.25"), "gives its Mamba layers the wrong memory of earlier tokens"),
    _Fault("zamba2", Version("5.15"), "gives its Mamba layers the wrong memory of earlier tokens"),
    _Fault("glm_moe_dsa", Version("5.13"), "computes its sparse attention wrongly"),
    _Fault("olmo3", OLMO3_MENDED_IN, "ignores the rope_parameters of its sliding layers", _has_own_sliding_rope),
    _Fault(None, Version("5.15"), "ignores its per_layer_config", lambda config: config.get("per_layer_config")),
    _Fault(
        "granitemoehybrid",
        Version("5.13"),
        "takes its linear_attention layers for attention",
        lambda config: "linear_attention" in (config.get("layer_types") or ()),
    ),
)


def check_readable(folder: Path, name: str) -> None:
    """`folder` has the config.json of full weights."""
    stored, installed = read_json(folder / "config.json"), installed_transformers()
    for part in (stored, stored.get("text_config") or {}):
        for fault in _FAULTS:
            if fault.kind in (None, part.get("model_type")) and installed < fault.mended_in and fault.applies(part):
                raise UserError(
                    f"{name}: transformers {installed} {fault.cause}, so its scores would be wrong. "
                    f"{_upgrade_to(fault.mended_in)}"
                )
    if saved_by := _newer_writer(stored):
        with _ONE_READER:
            _check_newer(folder, name, stored, saved_by)


def version_hint(folder: Path) -> str:
    """For the end of an error about its tensors, whose names and shapes change between versions."""
    saved_by = _newer_writer(read_json(folder / "config.json"))
    return f" It was saved by a newer transformers. {_upgrade_to(saved_by)}" if saved_by else ""


def _newer_writer(config: Config) -> Version | None:
    with suppress(InvalidVersion):
        whole = Version(str(config.get("transformers_version")))
        if (saved_by := Version(f"{whole.major}.{whole.minor}")) > installed_transformers():
            return saved_by
    return None


def _upgrade_to(version: Version) -> str:
    return f"Run `pip install 'transformers>={version}'`, in an environment without the [train] extra."


def _check_newer(folder: Path, name: str, stored: Config, saved_by: Version) -> None:
    from transformers import CONFIG_MAPPING, AutoConfig

    if stored.get("model_type") not in CONFIG_MAPPING:  # vLLM may know it
        return
    mend_transformers()
    versions = f"{name} was saved by transformers {saved_by}, and {installed_transformers()}"
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        read, usual = (json.loads(each.to_json_string()) for each in (config, type(config)()))
    except Exception:  # each model checks its config in its own way
        raise UserError(f"{versions} cannot read its config.json. {_upgrade_to(saved_by)}") from None
    own = _settings(stored.get("text_config") or stored)
    if key := next((key for key in own if _is_misread(own[key], read.get(key, own[key]), usual.get(key))), None):
        raise UserError(f"{versions} misreads {key} in its config.json. {_upgrade_to(saved_by)}")
    # Many configs have keys that no version reads, so one that this version lacks is no proof of a fault.
    known = {*usual, *dir(type(config)), *config.attribute_map}
    if saved_by > _COMPARED and (unknown := sorted(key for key in own if own[key] and key not in known)):
        raise UserError(
            f"{versions} ignores {', '.join(unknown)} in its config.json. {_upgrade_to(saved_by)} "
            "If you know that the model does not depend on that, remove it from the file instead."
        )


def _is_misread(stored: Any, read: Any, usual: Any = None) -> bool:
    """It came back changed, or has a section for each kind of layer where this version takes plain values."""
    if not (isinstance(stored, dict) and isinstance(read, dict)):
        return stored is not None and stored != read
    if usual and stored and all(isinstance(each, dict) and key not in usual for key, each in stored.items()):
        return True
    return any(_is_misread(value, read.get(key, value)) for key, value in _settings(stored).items())


def _settings(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in _PROVENANCE}
