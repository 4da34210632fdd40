"""One transformers model in memory, whose adapter or weights are swapped in place."""

import gc
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, beyond_plain_lora, tensor_shapes, weight_files
from tf_train.data.json_file import read_json
from tf_train.engines.compatibility import architecture, check_adapter_fits
from tf_train.engines.hf import onednn
from tf_train.engines.hf.adapters import Tensors, attach_adapter, renamed_for
from tf_train.engines.hf.live import unshare
from tf_train.engines.hf.loading import load_model
from tf_train.engines.hf.mixed_lora import Lora, Shares, applying
from tf_train.engines.hf.packing import PACKABLE
from tf_train.engines.hf.prefix_tree import SharedStart
from tf_train.engines.interface import EngineSpec


class SwappableModel:
    """It holds one checkpoint's own weights, or else the bare base, which serves any number of plain adapters."""

    def __init__(self, spec: EngineSpec, model: Any = None) -> None:
        self.model = model
        self._base, self._dtype, self._gpus, self._shortcuts = spec.base, spec.dtype, spec.gpus, spec.shortcuts
        self._live = spec.live  # nothing may be written into the tensors that it shares
        self._weights: str | None = None
        self._has_base = False  # untouched, though perhaps under an adapter
        self._is_bare_base = False
        self._architecture: dict[str, Any] | None = None
        self._loras = WeakValueDictionary[str, Lora]()  # each lasts as long as its jobs, or until the next is read
        self._newest: Lora | None = None
        self._merged: Lora | None = None
        self._starts = WeakKeyDictionary[Lora | SwappableModel, SharedStart]()

    def serves(self, checkpoint: Checkpoint) -> bool:
        """Without a change of weights. An adapter that does not fit the base is refused here."""
        if self._weights == checkpoint.weights:
            return True
        if not checkpoint.adapter:
            return self._is_bare_base and checkpoint.folder == self._base
        if checkpoint.weights not in self._loras:
            check_adapter_fits(self._base, checkpoint.folder, checkpoint.name)
            if self._shortcuts and self._is_bare_base and self.model.config.model_type in PACKABLE:
                self._read_lora(checkpoint)
        return checkpoint.weights in self._loras

    def lora(self, checkpoint: Checkpoint) -> Lora | None:
        """What must be applied for a checkpoint that the model `serves`."""
        return self._loras.get(checkpoint.weights)

    def shared_start(self, lora: Lora | None) -> SharedStart:
        return self._starts.setdefault(lora or self, SharedStart())

    def switch(self, checkpoint: Checkpoint) -> None:
        self._weights, self._is_bare_base = None, False
        self._loras.clear()
        self._starts.clear()
        self._newest = self._merged = None
        if self.model is not None:
            onednn.release(self.model)
        try:
            self._load(checkpoint)
        finally:  # after a refused adapter, the base still serves others
            if self.model is not None and self._shortcuts:
                onednn.adopt(self.model, may_copy=not self._live)
        self._weights = None if self._is_bare_base else checkpoint.weights

    def _load(self, checkpoint: Checkpoint) -> None:
        if checkpoint.adapter:
            self._use_weights(self._base, str(self._base))
        else:
            self._use_weights(checkpoint.folder, checkpoint.name)
        self._is_bare_base = self._has_base
        if checkpoint.adapter and not self.serves(checkpoint):
            self._is_bare_base = False
            self._use_adapter(checkpoint.folder)
        checkpoint.check_unchanged()

    def mixing(self, shares: Shares) -> AbstractContextManager[None]:
        if all(lora is self._merged for lora, _ in shares):
            return nullcontext()
        self.merge_copy(None)
        return applying(shares)

    def merge_copy(self, lora: Lora | None) -> None:
        """Where oneDNN has a second copy of the weights. It lasts until another checkpoint runs."""
        lora = lora if lora and onednn.can_merge(lora) else None
        if lora is not self._merged:
            onednn.merge(lora, instead_of=self._merged)
            self._merged = lora

    def _read_lora(self, checkpoint: Checkpoint) -> None:
        config, tensors = _adapter_files(checkpoint.folder)
        if _is_plain(config, tensors):
            lora = Lora(self.model, config, tensors)
            checkpoint.check_unchanged()
            if all(isinstance(module, torch.nn.Linear | Conv1D) for module in lora.factors):
                self._loras[checkpoint.weights] = self._newest = lora

    def _use_weights(self, folder: Path, name: str) -> None:
        if hasattr(self.model, "peft_config"):
            self.model = self.model.unload() if self._has_base else None
        if self._has_base and folder == self._base:
            return
        self._has_base = False
        if self._live:
            self.model = None
            self.model = self._live.view(folder, self._dtype)
        elif self.model is None or architecture(folder) != self._architecture or not self._copy_in(folder):
            self.model = None
            if self._architecture:  # the earlier model's memory is needed first
                gc.collect()
            self.model, self._architecture = load_model(folder, self._dtype, self._gpus, name), architecture(folder)
        self._has_base = folder == self._base

    def _use_adapter(self, folder: Path) -> None:
        """Merged only in float32: 16 bits or fewer would round a small adapter away."""
        config, tensors = _adapter_files(folder)
        renamed = renamed_for(self.model, tensors)
        plain, self._has_base = self._shortcuts and _is_plain(config, renamed), False
        if plain and self._dtype == "float32" and not self._live and not _is_quantized(self.model):
            self._merge(Lora(self.model, config, renamed))
        else:
            model, self.model = self.model, None
            if self._live:
                unshare(model, renamed, self._dtype)
            self.model = attach_adapter(model, config, tensors)
            self._has_base = plain  # any other may have overwritten part of it

    @torch.no_grad()
    def _merge(self, lora: Lora) -> None:
        for module in lora.factors:
            lora.merge_into(module.weight.T if isinstance(module, Conv1D) else module.weight, module)

    @torch.no_grad()
    def _copy_in(self, folder: Path) -> bool:
        """False where the files do not name the model's own tensors, as for experts that transformers fuses."""
        if _is_quantized(self.model):  # its state_dict has copies of the scales
            return False
        targets, stored = self.model.state_dict(), tensor_shapes(folder)
        if any(name not in targets or list(targets[name].shape) != shape for name, shape in stored.items()):
            return False
        # Tied weights share their memory and are stored once.
        if sorted(targets[name].data_ptr() for name in stored) != sorted({t.data_ptr() for t in targets.values()}):
            return False
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    targets[name].copy_(file.get_tensor(name))
        return True


def _adapter_files(folder: Path) -> tuple[dict[str, Any], Tensors]:
    return read_json(folder / ADAPTER_CONFIG), load_file(folder / ADAPTER_WEIGHTS)


def _is_quantized(model: Any) -> bool:
    return bool(getattr(model.config, "quantization_config", None))


def _is_plain(config: dict[str, Any], tensors: Tensors) -> bool:
    return not beyond_plain_lora(config, tensors) and all(each.ndim == 2 for each in tensors.values())
