"""What runs inside each of vLLM's workers, beside the model. Each leaves no tensor silently unwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

CHECKED_FORMAT = "checked_safetensors"


class WorkerExtension:
    """vLLM adds these methods to its worker."""

    get_model: Any
    reload_weights: Any

    def reload_and_keep_constants(self, folder: str) -> None:
        """vLLM 0.24 copies new memory over a layer's buffers, also those that no checkpoint holds (vllm#44371)."""
        before = {name: buffer.to("cpu", copy=True) for name, buffer in self.get_model().named_buffers()}
        with _new_memory_marked():
            self.reload_weights(weights_path=folder)
        for name, buffer in self.get_model().named_buffers():
            if name in before and _is_unwritten(buffer):
                buffer.data.copy_(before[name])

    def unloaded_tensors(self) -> list[str]:
        """After a start in `CHECKED_FORMAT`."""
        return list(self.get_model().unloaded_tensors)

    def finish_adding_adapter(self, adapter: int) -> list[str]:
        """Returns the adapter's modules that the model lacks."""
        manager = self.get_model().lora_manager
        # Adding one can move the others to new slots. vLLM 0.24 would keep its table of slots until the batch changes,
        # and meanwhile answer with the wrong adapters.
        manager._last_mapping = None
        return sorted(manager.get_adapter(adapter).loras.keys() - manager.modules.keys())


@register_model_loader(CHECKED_FORMAT)
class _CheckedLoader(DefaultModelLoader):
    """vLLM's own check for missing tensors leaves out linear layers, experts and embeddings."""

    def __init__(self, load_config: Any) -> None:
        load_config = copy(load_config)
        load_config.load_format = "safetensors"
        super().__init__(load_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        for _, parameter in _weights_and_biases(model):
            parameter.data.fill_(torch.nan)
        super().load_weights(model, model_config)
        model.unloaded_tensors = [name for name, parameter in _weights_and_biases(model) if parameter.isnan().any()]


def _weights_and_biases(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        if name.endswith(("weight", "bias")) and parameter.is_floating_point():
            yield name, parameter


@contextmanager
def _new_memory_marked() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN, or an integer type's largest value."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _is_unwritten(buffer: torch.Tensor) -> bool:
    if buffer.is_floating_point() or buffer.is_complex():
        return bool(buffer.isnan().all())
    return bool(buffer.eq(True if buffer.dtype == torch.bool else torch.iinfo(buffer.dtype).max).all())
