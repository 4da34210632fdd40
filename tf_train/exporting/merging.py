"""A checkpoint as one float32 model in memory, with any adapter merged in, and that model in fewer bits."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.utils import parametrize

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.tensor_names import is_tower
from tf_train.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, tensor_shapes
from tf_train.data.json_file import read_json
from tf_train.engines.compatibility import check_adapter_fits
from tf_train.engines.hf.adapters import attach_adapter
from tf_train.engines.hf.loading import load_model
from tf_train.errors import UserError
from tf_train.training.rounding import in_pieces, round_at_random


def load_whole(folder: Path, name: str) -> Any:
    model = load_model(folder, "float32", name=name)
    # A sweep can do without a vision tower, but here it would be saved as random numbers.
    if any(map(is_tower, model.state_dict())) and not any(map(is_tower, tensor_shapes(folder))):
        raise UserError(f"{name} lacks the weights of its vision tower. Save the whole model, or its text model alone.")
    return model.requires_grad_(False)


def with_adapter(model: Any, base: Path, checkpoint: Checkpoint) -> Any:
    """Not merged, so it computes what PEFT does."""
    tensors = load_file(checkpoint.folder / ADAPTER_WEIGHTS)
    check_adapter_fits(base, checkpoint.folder, checkpoint.name)
    # An adapter's B starts at 0, and stays there in a tower that was trained on text alone.
    if any(is_tower(name) and ".lora_A" not in name and tensor.any() for name, tensor in tensors.items()):
        return _with_tower_adapter(model, checkpoint)
    return attach_adapter(model, read_json(checkpoint.folder / ADAPTER_CONFIG), tensors)


def _with_tower_adapter(model: Any, checkpoint: Checkpoint) -> Any:
    """A sweep leaves out what text never passes through, and an export must not."""
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, LoraConfig.from_pretrained(checkpoint.folder))
        loading = adapted.load_adapter(checkpoint.folder, "default", torch_device="cpu")
    if odd := [*loading.unexpected_keys, *loading.missing_keys]:
        raise UserError(
            f"{checkpoint.name} also adapts a vision tower, and {len(odd)} of its tensors do not match its base model "
            f"(first: {odd[0]}). Merge it in the environment that trained it."
        )
    return adapted.eval()


class _Rounding(torch.nn.Module):
    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = getattr(torch, dtype)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self._dtype).to(weight.dtype)


@contextmanager
def as_if_rounded(model: Any, dtype: str) -> Iterator[None]:
    """Each weight is rounded as it is used, so there is never a second copy of the model."""
    places = [(module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)]
    for module, name in places:
        parametrize.register_parametrization(module, name, _Rounding(dtype), unsafe=True)
    try:
        yield
    finally:
        for module, name in places:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)


def round_keeping_update(model: Any, dtype: str) -> None:
    """In place, to values that `dtype` holds exactly."""
    random = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
        for (piece,) in in_pieces(parameter.data):
            piece.copy_(round_at_random(piece, getattr(torch, dtype), random))


def save(model: Any, folder: Path, dtype: str, exactly: bool) -> None:
    """`model` is rounded in place. With `exactly`, any tensor that needs float32 keeps it, as in its source."""
    from transformers import GenerationConfig

    for parameter in model.parameters():
        rounded = parameter.data.to(getattr(torch, dtype))
        if not exactly or rounded.equal(parameter.data):
            parameter.data = rounded
    # transformers refuses to save some generation configs that it loads. The real one is written afterwards.
    model.generation_config = GenerationConfig.from_model_config(model.config)
    config = model.config
    vars(config).pop("auto_map", None)  # it names code, and none is copied
    model.save_pretrained(folder)
    for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        each.dtype = dtype
        each.name_or_path = ""  # transformers leaves this path out of the outermost config alone
    config.save_pretrained(folder)
