"""Linear layers in float32 on a CPU. torch uses MKL for them, and oneDNN is quicker on small batches and on AMD."""

from typing import Any

import torch

from tf_train.engines.hf.mixed_lora import Lora

# A second copy of the weights, in the order that the kernel reads them, is worth its memory only for a small model.
_MOST_BYTES_REORDERED = 8 << 30
_NARROWEST_TRAINED = 256  # oneDNN compiles a kernel for each new number of tokens, which a small layer does not repay


class _Linear(torch.nn.Linear):
    reordered: torch.Tensor | None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = self.weight if self.reordered is None else self.reordered
        return _linear(inputs, weight, self.bias)


class _TrainedLinear(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            return _Product.apply(inputs, self.weight, self.bias)
        return super().forward(inputs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, slope: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), needed, rows = context.saved_tensors, context.needs_input_grad, slope.flatten(0, -2)
        return (
            _linear(slope, weight.T) if needed[0] else None,
            _linear(rows.T, inputs.flatten(0, -2).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not inputs.numel():  # oneDNN refuses
        return torch.nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def adopt_for_training(model: Any) -> None:
    for module in model.modules() if torch.backends.mkldnn.is_available() else ():
        if type(module) is torch.nn.Linear and min(module.weight.shape) >= _NARROWEST_TRAINED:
            module.__class__ = _TrainedLinear


def adopt(model: Any, may_copy: bool = True) -> None:
    """The weights must not change until `release`."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return
    small = may_copy and sum(parameter.nbytes for parameter in model.parameters()) <= _MOST_BYTES_REORDERED
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and ".lora_" not in name:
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
