"""What a checkpoint computes, by transformers' and PEFT's own forward pass: in float32, on the CPU, from its files.

It shares no attention, cache, batch, kernel or weight swap with an engine, and takes no GPU memory. In a
trainer's process it computes with the trained model's tensors, where they lie.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.model_size import DTYPE_BYTES, ModelSize
from tf_train.data.json_file import read_json
from tf_train.engines.hf.adapters import attach_adapter, read_adapter, renamed_for
from tf_train.engines.hf.batching import right_padded
from tf_train.engines.hf.live import unshare
from tf_train.engines.hf.loading import is_known, load_model
from tf_train.engines.interface import EngineSpec
from tf_train.errors import UserError, root_cause
from tf_train.runtime.machine import available_memory


class NoReference(Exception):
    """Its text is a clause that says why."""


class Reference:
    def __init__(self, spec: EngineSpec, checkpoint: Checkpoint) -> None:
        folder = spec.base if checkpoint.adapter else checkpoint.folder
        with _as_no_reference():
            _check_possible(folder, spec)
            self._dtype = getattr(torch, spec.dtype)
            if spec.live:
                self._model = spec.live.view(folder, spec.dtype, computes_in="float32")
            else:  # in the engine's dtype, so that both have the same weights. Such files are mapped, not copied
                self._model = load_model(folder, spec.dtype, name=checkpoint.name)
            if checkpoint.adapter:
                config, tensors = read_adapter(checkpoint.folder)
                if spec.live:
                    unshare(self._model, renamed_for(self._model, tensors), spec.dtype)
                self._model = attach_adapter(self._model, config, tensors)
        if not spec.live:
            _compute_in_float32(self._model)

    @torch.no_grad()
    def log_probs(self, rows: Sequence[Sequence[int]], rounded: bool = False) -> list[list[float]]:
        """Of each token after a row's first. `rounded` rounds what every module returns to the engine's dtype."""
        tokens = right_padded(rows, self._model.device)
        with _as_no_reference(), ExitStack() as hooks:
            for module in self._model.modules() if rounded else ():
                hooks.enter_context(module.register_forward_hook(self._round))
            logits = self._model(input_ids=tokens[:, :-1], use_cache=False).logits
        chosen = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        return [values[: len(row) - 1] for values, row in zip(chosen.tolist(), rows, strict=True)]

    def _round(self, _module: Any, _inputs: Any, output: Any) -> Any:
        def rounded(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._dtype).to(tensor.dtype) if tensor.is_floating_point() else tensor

        return tree_map_only(torch.Tensor, rounded, output) if isinstance(output, torch.Tensor | tuple) else output


@contextmanager
def _as_no_reference() -> Iterator[None]:
    try:
        yield
    except (NoReference, UserError):
        raise
    except Exception as error:  # as from kernels that run only on a GPU
        raise NoReference(f"on the CPU it fails with {root_cause(error).rstrip('.')}") from error


def _check_possible(folder: Path, spec: EngineSpec) -> None:
    config = read_json(folder / "config.json")
    if not is_known(folder):
        raise NoReference(f"the installed version does not know '{config.get('model_type')}'")
    if config.get("quantization_config"):
        raise NoReference("it is quantised, and each library rounds such a model in its own way")
    needed = ModelSize.of_folder(folder).weights * DTYPE_BYTES[spec.dtype]
    if not spec.live and needed * spec.workers_per_node > available_memory():
        raise NoReference("the node's memory has no room for a second copy of it")


def _compute_in_float32(model: Any) -> None:
    """A layer's weights are widened only while it runs."""
    narrow: dict[torch.nn.Parameter, torch.Tensor] = {}

    def widen(layer: Any, _inputs: Any) -> None:
        for parameter in layer.parameters():
            if parameter.is_floating_point():
                narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(*_: Any) -> None:
        for parameter, weights in narrow.items():
            parameter.data = weights
        narrow.clear()

    layers = list(_layers(model))
    for layer in layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(restore)
    for parameter in set(model.parameters()).difference(*(layer.parameters() for layer in layers)):
        parameter.data = parameter.data.float()


def _layers(module: Any) -> Iterator[Any]:
    for child in module.children():
        yield from [child] if isinstance(module, torch.nn.ModuleList) else _layers(child)
