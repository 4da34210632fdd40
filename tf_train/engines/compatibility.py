"""Whether a checkpoint's tensors fit its model. The libraries at most warn, and then score other weights."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from tf_train.checkpoints.weights import ADAPTER_CONFIG, has_weights, tensor_shapes
from tf_train.data.json_file import read_json
from tf_train.engines.hf.adapters import TensorMismatch, attach_adapter
from tf_train.engines.hf.loading import is_known, model_class
from tf_train.errors import UserError, first_line


def check_complete(folder: Path, base: Path, name: str) -> dict[str, list[int]]:
    """Refuse full weights that lack a tensor, and return the shapes of all that are not tied to another."""
    model = _empty_model(folder)
    needed = dict(model.named_parameters())
    tied = model.state_dict().keys() - needed.keys() - dict(model.named_buffers()).keys()
    stored = {key: shape for key, shape in tensor_shapes(folder).items() if key not in tied}
    # Some architectures have other names on disk than in memory, and only the base shows those.
    on_disk = tensor_shapes(base).keys() - tied if has_weights(base) else set()
    for names in (needed.keys(), on_disk):
        if stored.keys() < names and (missing := sorted(key for key in names - stored.keys() if _is_learned(key))):
            raise UserError(f"{name}: {len(missing)} of the model's tensors are missing (first: {missing[0]}).")
    return {key: shape for key, shape in stored.items() if _is_learned(key)}


def _is_learned(key: str) -> bool:
    """Old checkpoints also store constants."""
    return not key.endswith((".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias"))


def check_adapter_fits(base: Path, folder: Path, name: str) -> None:
    config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": None, "init_lora_weights": False}
    shapes = tensor_shapes(folder)
    try:
        _try_without_weights(base, json.dumps(config, sort_keys=True), json.dumps(shapes, sort_keys=True))
    except TensorMismatch as error:
        way_out = "Was it trained on another base? Set model=."
        if all("embed" in each or "lm_head" in each for each in error.names):
            way_out += " If tokens were added, save the adapter with save_embedding_layers=True."
        raise UserError(
            f"{name}: {len(error.names)} of the adapter's tensors are missing or do not match the modules of its base "
            f"model (first: {error.names[0]}). {way_out}"
        ) from None
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise UserError(
            f"{name}: the adapter does not fit its base model: {first_line(error).rstrip('.')}. "
            "Was it trained on another base? Set model=."
        ) from None


@lru_cache(maxsize=8)
def _try_without_weights(base: Path, config: str, shapes: str) -> None:
    """Cached, since a run's adapters usually share their config and shapes."""
    with torch.device("meta"):
        tensors = {name: torch.empty(shape) for name, shape in json.loads(shapes).items()}
        attach_adapter(_empty_model(base), json.loads(config), tensors)


def _empty_model(folder: Path) -> Any:
    with torch.device("meta"):
        if not is_known(folder):
            return _StoredLayers(folder)
        return model_class(folder).from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))


class _StoredLayers(PreTrainedModel):
    """For a model that transformers cannot build: a linear layer for each matrix in its files."""

    def __init__(self, folder: Path) -> None:
        super().__init__(PreTrainedConfig())
        for name, shape in tensor_shapes(folder).items():
            *path, leaf = name.split(".")
            if leaf == "weight" and len(shape) == 2:
                parent: torch.nn.Module = self
                for part in path[:-1]:
                    if not hasattr(parent, part):
                        parent.add_module(part, torch.nn.Module())
                    parent = getattr(parent, part)
                parent.add_module(path[-1], torch.nn.Linear(shape[1], shape[0], bias=False))

    def get_input_embeddings(self) -> None:
        """The files do not say which matrix that is."""

    def prepare_inputs_for_generation(self) -> None:
        """PEFT wraps this."""
