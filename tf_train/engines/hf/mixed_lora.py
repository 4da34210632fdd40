"""Plain LoRA adapters beside an untouched base, so that one pass reads each weight once for the rows of all of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tf_train.checkpoints.tensor_names import PEFT_PREFIX


class Lora:
    """An adapter's factors, by the module of one model that they change. As in PEFT, they are kept in float32."""

    def __init__(self, model: Any, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        self.scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        self.factors: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        for key, down in tensors.items():
            if (path := key.removesuffix(".lora_A.weight")) != key:
                module, up = model.get_submodule(path.removeprefix(PEFT_PREFIX)), tensors[f"{path}.lora_B.weight"]
                place = {"device": module.weight.device, "dtype": torch.float32, "copy": True}
                self.factors[module] = down.to(**place), up.to(**place)

    def merge_into(self, weight: torch.Tensor, module: Any) -> torch.Tensor:
        down, up = self.factors[module]
        return weight.addmm_(up, down, alpha=self.scale)

    @torch.no_grad()
    def merge_into_model(self) -> None:
        for module in self.factors:
            self.merge_into(module.weight.T if isinstance(module, Conv1D) else module.weight, module)


# Each adapter, with its tokens among those of a pass. None is the base model.
Shares = Sequence[tuple[Lora | None, slice]]


@contextmanager
def mixing(shares: Shares) -> Iterator[None]:
    adapted = [(lora, tokens) for lora, tokens in shares if lora]

    def add_updates(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        given = inputs[0].flatten(0, -2).to(output.device, torch.float32)
        total = output.flatten(0, -2).float()
        for lora, tokens in adapted:
            if module in lora.factors:
                down, up = lora.factors[module]
                total[tokens].addmm_(given[tokens] @ down.T, up.T, alpha=lora.scale)
        return total.to(output.dtype).view_as(output)

    with ExitStack() as hooks:
        for module in {module for lora, _ in adapted for module in lora.factors}:
            hooks.enter_context(module.register_forward_hook(add_updates))
        yield
