"""One transformers model in memory, whose adapter or weights are swapped in place."""

import gc
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.weights import beyond_plain_lora, tensor_shapes, weight_files
from tf_train.engines.compatibility import check_adapter_fits
from tf_train.engines.hf import onednn
from tf_train.engines.hf.adapters import Tensors, attach_adapter, read_adapter, renamed_for
from tf_train.engines.hf.live import unshare
from tf_train.engines.hf.loading import architecture, is_quantized, load_model
from tf_train.engines.hf.mixed_lora import Lora, Shares, mixing
from tf_train.engines.hf.packing import PACKABLE
from tf_train.engines.hf.prefix_tree import CachedPrefix
from tf_train.engines.interface import EngineSpec


class SwappableModel:
    """It holds one checkpoint's own weights, or else the bare base, which serves any number of plain adapters."""

    def __init__(self, spec: EngineSpec, model: Any = None) -> None:
        self.model = model
        self._base, self._dtype, self._gpus, self._shortcuts = spec.base, spec.dtype, spec.gpus, spec.shortcuts
        self._live = spec.live  # nothing may be written into the tensors that it shares
        self._weights: str | None = None  # the fingerprint of the checkpoint that it holds
        self._has_base = False  # untouched, though perhaps under an adapter
        self._architecture: dict[str, Any] | None = None
        self._loras = WeakValueDictionary[str, Lora]()  # each lasts as long as its jobs, or until the next is read
        self._newest: Lora | None = None  # which this keeps alive
        self._merged: Lora | None = None
        self._starts = WeakKeyDictionary[Lora | SwappableModel, CachedPrefix]()

    @property
    def _is_bare_base(self) -> bool:
        return self._has_base and not hasattr(self.model, "peft_config")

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

    def cached_prefix(self, lora: Lora | None) -> CachedPrefix:
        return self._starts.setdefault(lora or self, CachedPrefix())

    def switch(self, checkpoint: Checkpoint) -> None:
        self._weights = self._newest = self._merged = None
        self._loras.clear()
        self._starts.clear()
        if self.model is not None:
            onednn.release(self.model)
        try:
            if checkpoint.adapter:
                self._use_weights(self._base, str(self._base))
                if not self.serves(checkpoint):
                    self._use_adapter(checkpoint.folder)
            else:
                self._use_weights(checkpoint.folder, checkpoint.name)
            checkpoint.check_unchanged()
        finally:  # after a refused adapter, the base still serves others
            if self.model is not None and self._shortcuts:
                onednn.adopt(self.model, may_copy=not self._live)
        self._weights = None if self._is_bare_base else checkpoint.weights

    def applying(self, shares: Shares) -> AbstractContextManager[None]:
        if all(lora is self._merged for lora, _ in shares):
            return nullcontext()
        self.merge_copy(None)
        return mixing(shares)

    def merge_copy(self, lora: Lora | None) -> None:
        """Merge `lora` into oneDNN's second copy of the weights, if there is one, until another checkpoint runs."""
        lora = lora if lora and onednn.can_merge(lora) else None
        if lora is not self._merged:
            onednn.merge(lora, instead_of=self._merged)
            self._merged = lora

    def _read_lora(self, checkpoint: Checkpoint) -> None:
        config, tensors = read_adapter(checkpoint.folder)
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
        config, tensors = read_adapter(folder)
        renamed = renamed_for(self.model, tensors)
        plain, self._has_base = self._shortcuts and _is_plain(config, renamed), False
        if plain and self._dtype == "float32" and not self._live and not is_quantized(self.model):
            Lora(self.model, config, renamed).merge_into_model()
        else:
            model, self.model = self.model, None
            if self._live:
                unshare(model, renamed, self._dtype)
            self.model = attach_adapter(model, config, tensors)
            self._has_base = plain  # any other may have overwritten part of it

    @torch.no_grad()
    def _copy_in(self, folder: Path) -> bool:
        """False where the files do not name the model's own tensors, as for experts that transformers fuses."""
        if is_quantized(self.model):  # its state_dict has copies of the scales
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


def _is_plain(config: dict[str, Any], tensors: Tensors) -> bool:
    return not beyond_plain_lora(config, tensors) and all(each.ndim == 2 for each in tensors.values())
