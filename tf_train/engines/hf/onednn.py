"""Linear layers in float32 on a CPU. torch uses MKL for them, and oneDNN is quicker on small batches and on AMD."""

from typing import Any

import torch

# A second copy of the weights, in the order that the kernel reads them, is worth its memory only for a small model.
_MOST_BYTES_REORDERED = 8 << 30


class _Linear(torch.nn.Linear):
    reordered: torch.Tensor | None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self.weight if self.reordered is None else self.reordered
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, self.bias, "none", [], "")


def adopt(model: Any) -> None:
    """The weights must not change until `release`."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return
    small = sum(parameter.nbytes for parameter in model.parameters()) <= _MOST_BYTES_REORDERED
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear
            module.reordered = torch.ops.mkldnn._reorder_linear_weight(module.weight.data, 64) if small else None


def release(model: Any) -> None:
    for module in model.modules():
        if type(module) is _Linear:
            del module.reordered
            module.__class__ = torch.nn.Linear
