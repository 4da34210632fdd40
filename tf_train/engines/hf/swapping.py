"""One transformers model in memory, whose adapter or weights are swapped in place."""

import gc
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.tensor_names import is_tower
from tf_train.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, beyond_plain_lora, tensor_shapes, weight_files
from tf_train.data.json_file import read_json
from tf_train.engines.compatibility import architecture, check_adapter_fits, model_class
from tf_train.engines.hf import onednn
from tf_train.engines.hf.adapters import Tensors, attach_adapter, renamed_for
from tf_train.errors import UserError


def load_model(folder: Path, dtype: str, gpus: int = 0, name: str | None = None, kind: Any = None) -> Any:
    model, loading = (kind or model_class(folder)).from_pretrained(
        folder,
        dtype=dtype,
        device_map={0: None, 1: "cuda"}.get(gpus, "balanced"),
        use_safetensors=True,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers only warns, and leaves random numbers in their place.
    random = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    if missing := sorted(key for key in random if not is_tower(key)):
        raise UserError(
            f"{name or folder}: {len(missing)} of the model's tensors are missing or misshapen (first: {missing[0]})."
        )
    return model.eval()


class SwappableModel:
    def __init__(self, base: Path, dtype: str, gpus: int) -> None:
        self.model: Any = None
        self._base, self._dtype, self._gpus = base, dtype, gpus
        self._weights: str | None = None
        self._has_base = False  # untouched, though perhaps under an adapter
        self._architecture: dict[str, Any] | None = None

    def holds(self, checkpoint: Checkpoint) -> bool:
        return self._weights == checkpoint.weights

    def switch(self, checkpoint: Checkpoint) -> None:
        folder, self._weights = checkpoint.folder, None
        if self.model is not None:
            onednn.release(self.model)
        if not checkpoint.adapter:
            self._use_weights(folder, checkpoint.name)
        else:
            check_adapter_fits(self._base, folder, checkpoint.name)
            self._use_weights(self._base, str(self._base))
            self._use_adapter(folder)
        checkpoint.check_unchanged()
        onednn.adopt(self.model)
        self._weights = checkpoint.weights

    def _use_weights(self, folder: Path, name: str) -> None:
        if hasattr(self.model, "peft_config"):
            self.model = self.model.unload() if self._has_base else None
        if self._has_base and folder == self._base:
            return
        self._has_base = False
        if self.model is None or architecture(folder) != self._architecture or not self._copy_in(folder):
            self.model = None
            if self._architecture:  # the earlier model's memory is needed first
                gc.collect()
            self.model, self._architecture = load_model(folder, self._dtype, self._gpus, name), architecture(folder)
        self._has_base = folder == self._base

    def _use_adapter(self, folder: Path) -> None:
        """Merged only in float32: 16 bits would round a small adapter away."""
        config, tensors = read_json(folder / ADAPTER_CONFIG), load_file(folder / ADAPTER_WEIGHTS)
        renamed = renamed_for(self.model, tensors)
        plain = not beyond_plain_lora(config, renamed) and all(each.ndim == 2 for each in renamed.values())
        self._has_base = False
        if plain and self._dtype == "float32":
            self._merge(config, renamed)
        else:
            model, self.model = self.model, None
            self.model = attach_adapter(model, config, tensors)
            self._has_base = plain  # any other may have overwritten part of it

    @torch.no_grad()
    def _merge(self, config: dict[str, Any], tensors: Tensors) -> None:
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        for key, down in tensors.items():
            if (path := key.removesuffix(".lora_A.weight")) != key:
                module = self.model.get_submodule(path.removeprefix("base_model.model."))
                weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T  # GPT-2's Conv1D
                weight.addmm_(tensors[f"{path}.lora_B.weight"].to(weight), down.to(weight), alpha=scale)

    @torch.no_grad()
    def _copy_in(self, folder: Path) -> bool:
        """False where the files do not name the model's own tensors, as for experts that transformers fuses."""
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
