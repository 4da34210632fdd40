"""Linear layers in float32 on a CPU. torch uses MKL for them, and oneDNN is quicker on small batches and on AMD."""

from typing import Any

import torch

from tf_train.engines.hf.mixed_lora import Lora

# A second copy of the weights, in the order that the kernel reads them, is worth its memory only for a small model.
_MOST_BYTES_REORDERED = 8 << 30


class _Linear(torch.nn.Linear):
    reordered: torch.Tensor | None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self.weight if self.reordered is None else self.reordered
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, self.bias, "none", [], "")


def adopt(model: Any, may_copy: bool = True) -> None:
    """The weights must not change until `release`."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return
    small = may_copy and sum(parameter.nbytes for parameter in model.parameters()) <= _MOST_BYTES_REORDERED
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear
            module.reordered = _reordered(module.weight) if small else None


def can_merge(lora: Lora) -> bool:
    return all(type(module) is _Linear and module.reordered is not None for module in lora.factors)


@torch.no_grad()
def merge(lora: Lora | None, instead_of: Lora | None) -> None:
    """Into the second copy alone, so that the base's weights need not be loaded again."""
    for module in {module for each in (lora, instead_of) if each for module in each.factors}:
        weight = lora.merge_into(module.weight.clone(), module) if lora and module in lora.factors else module.weight
        module.reordered = _reordered(weight)


def _reordered(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.data, 64)


def release(model: Any) -> None:
    for module in model.modules():
        if type(module) is _Linear:
            del module.reordered
            module.__class__ = torch.nn.Linear
