"""Models that the installed transformers would silently compute wrongly: mended if a few lines do, else refused."""

from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

from packaging.version import Version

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
