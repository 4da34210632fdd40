"""What transformers makes of a folder of full weights. vLLM also serves some kinds that it does not know."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tf_train.checkpoints.tensor_names import is_tower
from tf_train.checkpoints.transformers_faults import mend_transformers, version_hint
from tf_train.data.json_file import read_json
from tf_train.engines.quantization import check_quantization
from tf_train.errors import UserError

_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "architectures"}


def load_model(folder: Path, dtype: str, gpus: int = 0, name: str | None = None, kind: Any = None) -> Any:
    mend_transformers()
    check_quantization(read_json(folder / "config.json"), name or str(folder), "transformers", gpus)
    model, loading = (kind or model_class(folder)).from_pretrained(
        folder,
        dtype=dtype,
        device_map={0: None, 1: "cuda"}.get(gpus, "balanced"),
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers only warns, and leaves random numbers in their place.
    random = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    if missing := sorted(key for key in random if not is_tower(key)):
        raise UserError(
            f"{name or folder}: {len(missing)} of the model's tensors are missing or misshapen (first: {missing[0]})."
            + version_hint(folder)
        )
    return model.eval()


def is_quantized(model: Any) -> bool:
    return bool(getattr(model.config, "quantization_config", None))


def model_class(folder: Path) -> Any:
    """A vision wrapper stays whole, as VERL trains it. AutoModelForCausalLM would take some text models out."""
    if not is_known(folder):
        raise unknown_kind(folder, "so upgrade transformers. If vLLM serves it, eval.engine=vllm scores it too.")
    config = read_json(folder / "config.json")
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.get("model_type", ""))
    return AutoModelForImageTextToText if wrapper in (config.get("architectures") or ()) else AutoModelForCausalLM


def architecture(folder: Path) -> dict[str, Any]:
    """Where this is equal for two folders, one's tensors can be copied over the other's."""
    config = read_json(folder / "config.json")
    if is_known(folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    return _without_incidentals(config)


def _without_incidentals(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_incidentals(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL and not key.endswith("_token_id")
    }


def is_known(folder: Path) -> bool:
    """CONFIG_MAPPING would not tell, since vLLM adds its own kinds to it."""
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
