"""One transformers model in memory, whose adapter or weights are swapped in place."""

import gc
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from tf_train.errors import UserError
from tf_train.trajectory.weights import read_json, tensor_shapes, weight_files

# Where two folders' configs differ in nothing else, one's tensors can be copied over the other's.
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


def load_model(folder: Path, dtype: str, gpus: int = 0) -> Any:
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        device_map={0: None, 1: "cuda"}.get(gpus, "balanced"),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    # transformers only warns, and leaves random numbers in their place.
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{folder}: {len(missing)} of the model's tensors are missing (first: {missing[0]}).")
    return model.eval()


class SwappableModel:
    def __init__(self, dtype: str, gpus: int) -> None:
        self.model: Any = None
        self._dtype, self._gpus = dtype, gpus
        self._weights: tuple[Path, str] | None = None
        self._architecture: dict[str, Any] | None = None

    def use_weights(self, folder: Path, fingerprint: str = "") -> None:
        """Hold these full weights, and no adapter."""
        if hasattr(self.model, "peft_config"):
            self.model = self.model.unload()
        if self._weights == (folder, fingerprint):
            return
        self._weights = None
        architecture = _architecture(folder)
        if architecture != self._architecture or not self._copy_in(folder):
            self.model = self._architecture = None
            gc.collect()
            self.model = load_model(folder, self._dtype, self._gpus)
        self._weights, self._architecture = (folder, fingerprint), architecture

    def use_adapter(self, base: Path, folder: Path) -> None:
        """The adapter stays unmerged and in float32: merging into bfloat16 would round a small one away."""
        from peft import PeftModel, get_peft_model_state_dict

        self.use_weights(base)
        stored = tensor_shapes(folder)
        if not all(".lora_" in name for name in stored):
            self._weights = self._architecture = None  # it overwrites part of the base
        self.model = PeftModel.from_pretrained(self.model, folder, torch_device="cpu").eval()
        needed = get_peft_model_state_dict(self.model, save_embedding_layers=False).keys()
        # PEFT only warns, and the result would be the base model's.
        if odd := sorted({name for name in stored if ".lora_" in name} - needed) or sorted(needed - stored.keys()):
            raise UserError(
                f"{folder}: {len(odd)} of the adapter's tensors do not match the modules of its base model "
                f"(first: {odd[0]}). Was it trained on another base?"
            )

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


def _architecture(folder: Path) -> dict[str, Any]:
    return {key: value for key, value in read_json(folder / "config.json").items() if key not in _INCIDENTAL}
