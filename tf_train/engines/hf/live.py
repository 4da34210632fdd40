"""Models that compute with the tensors of one that is being trained, and take no memory for them.

The trainer's own modules never run here. Its mode, hooks, autocast, kernels and config therefore stay as they are, and
cannot change a score.
"""

import re
from collections.abc import Iterable, Iterator
from copy import copy, deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import dispatch_model, init_empty_weights
from safetensors import safe_open
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from tf_train.checkpoints.tensor_names import PEFT_PREFIX, without_wrappers
from tf_train.checkpoints.transformers_faults import mend_transformers
from tf_train.checkpoints.weights import tensor_shapes, weight_files
from tf_train.engines.hf.loading import is_quantized, load_model, model_class

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?![^.])")
_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save|trainable_tokens_)")


class LiveModel:
    def __init__(self, trained: Any) -> None:
        trained = getattr(trained, "_orig_mod", trained)
        self.model = trained.get_base_model() if hasattr(trained, "get_base_model") else trained
        self.saved_in: Path | None = None  # a folder that is known to hold the present weights
        self._frozen: dict[Path, set[str]] = {}  # tensors that are not trained, and that a folder was found to hold

    def tensors(self) -> dict[str, torch.Tensor]:
        """Without any adapter's, and by their names in a plain model."""
        named = self.model.state_dict(keep_vars=True).items()
        return {_plain_name(name): tensor for name, tensor in named if not _OF_AN_ADAPTER.search(name)}

    def view(self, folder: Path, dtype: str, computes_in: str | None = None) -> Any:
        """What `load_model` gives. It has memory of its own only for tensors that the trained model does not hold."""
        mend_transformers()
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with init_empty_weights(include_buffers=False), no_init_weights():
            model = model_class(folder).from_config(config, dtype=getattr(torch, dtype))
        for parameter in model.parameters():  # as `from_pretrained` marks those that it loads
            parameter._is_hf_initialized = True
        model.initialize_weights()  # which leaves only buffers
        dtypes = {name: _loaded_dtype(model, name, each, dtype) for name, each in model.named_parameters()}
        self._fill(model, {} if folder == self.saved_in else dict(self.differences(folder, dtype)))
        if len({each.device for each in model.parameters()}) > 1:
            dispatch_model(model, self.model.hf_device_map, skip_keys=model._skip_keys_device_placement)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            loaded = dtypes.get(name, getattr(torch, dtype))
            computed = getattr(torch, computes_in) if computes_in else loaded
            if type(parameter) is torch.nn.Parameter and not parameter.dtype == loaded == computed:
                _convert_when_read(model, name, loaded, computed)
        return model.eval()

    def differences(self, folder: Path, dtype: str) -> Iterator[tuple[str, torch.Tensor]]:
        """The folder's tensors that, once they are loaded in `dtype`, are not the trained model's."""
        live, frozen, loaded = self.tensors(), self._frozen.setdefault(folder, set()), getattr(torch, dtype)
        for names, stored in _read(folder, live, frozen, dtype) if live.keys() - frozen else ():
            own = live.get(names[0])
            if own is None or not _are_equal(own, stored, loaded):
                yield from ((name, stored) for name in names)
            elif not own.requires_grad:
                frozen.update(names)

    def save_without_adapter(self, folder: Path) -> None:
        with init_empty_weights(include_buffers=False):
            model = type(self.model)(deepcopy(self.model.config))
        self._fill(model, {})
        model.generation_config = deepcopy(self.model.generation_config)
        model.save_pretrained(folder)

    def _fill(self, model: Any, own: dict[str, torch.Tensor]) -> None:
        """With parameters that are new objects, so that nothing set on one reaches the trainer's."""
        live, device = self.tensors(), self.model.device
        made: dict[int, torch.nn.Parameter] = {}  # tied weights stay one parameter
        for name, empty in model.state_dict(keep_vars=True).items():
            path, _, leaf = name.rpartition(".")
            source = own[name] if name in own else live[name]
            if id(source) not in made:
                placed = source.data.to(live[name].device if name in live else device)
                made[id(source)] = torch.nn.Parameter(placed, requires_grad=False)
            is_parameter = isinstance(empty, torch.nn.Parameter)
            setattr(model.get_submodule(path), leaf, made[id(source)] if is_parameter else made[id(source)].data)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            path, _, leaf = name.rpartition(".")
            if name not in live:  # such as RoPE's frequencies, which a cast of the trained model would have rounded
                setattr(model.get_submodule(path), leaf, buffer.to(device))
        for name, module in self.model.named_modules() if is_quantized(self.model) else ():
            if type(module).__module__.startswith("bitsandbytes."):
                model.set_submodule(_plain_name(name), _without_hooks(module))


def unshare(view: Any, adapter_tensors: Iterable[str], dtype: str) -> None:
    """Give a view its own copy of each weight that loading this adapter would overwrite, such as the embeddings."""
    parameters = dict(view.named_parameters(remove_duplicate=False))
    names = (re.sub(r"\.modules_to_save", "", _plain_name(name.removeprefix(PEFT_PREFIX))) for name in adapter_tensors)
    for parameter in {parameters[name] for name in names if name in parameters}:
        parameter.data = parameter.data.to(getattr(torch, dtype), copy=True)


def _plain_name(name: str) -> str:
    return _PEFT_WRAPPERS.sub("", without_wrappers(name))


def _read(
    folder: Path, live: dict[str, torch.Tensor], skipped: set[str], dtype: str
) -> Iterator[tuple[list[str], torch.Tensor]]:
    """Each of the folder's tensors, with its names in memory. Tied weights have several."""
    names_of: dict[int, list[str]] = {}
    for name, tensor in live.items():
        names_of.setdefault(id(tensor), []).append(name)
    if sorted(id(live.get(name)) for name in tensor_shapes(folder)) != sorted(names_of):
        # Only transformers knows how they are renamed or fused. It maps the files into the host's memory.
        yield from (([name], each) for name, each in load_model(folder, dtype).state_dict(keep_vars=True).items())
        return
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            wanted = set(file.keys()) - skipped
        for name in wanted:
            with safe_open(path, "pt") as file:  # what was read stays in memory for as long as the file is open
                yield names_of[id(live[name])], file.get_tensor(name)


def _are_equal(live: torch.Tensor, stored: torch.Tensor, dtype: torch.dtype) -> bool:
    dtype = dtype if live.is_floating_point() and live.dtype != stored.dtype else stored.dtype
    return live.shape == stored.shape and torch.equal(live.data.to(dtype), stored.to(live.device, dtype))


def _loaded_dtype(model: Any, name: str, empty: torch.Tensor, dtype: str) -> torch.dtype:
    """`from_pretrained` keeps some models' sensitive weights in float32."""
    kept = {*(model._keep_in_fp32_modules_strict or ()), *((dtype == "float16" and model._keep_in_fp32_modules) or ())}
    return torch.float32 if any(part in name for part in kept) else empty.dtype


def _convert_when_read(model: Any, name: str, loaded: torch.dtype, computed: torch.dtype) -> None:
    """As autocast does, one tensor at a time. torch's parametrizations would rename it, which PEFT cannot follow."""
    path, _, leaf = name.rpartition(".")
    module: Any = model.get_submodule(path)
    if "_conversions" not in vars(module):
        module.__class__, module._conversions = _converting(module.__class__), {}
    module._conversions[leaf] = loaded, computed


@cache
def _converting(kind: Any) -> type:
    def read(self: Any, name: str) -> Any:
        value = kind.__getattr__(self, name)
        for dtype in vars(self).get("_conversions", {}).get(name, ()):
            value = value.to(dtype)
        return value

    return type(kind.__name__, (kind,), {"__getattr__": read})


def _without_hooks(module: Any) -> Any:
    """A quantised layer is more than its tensors, so the view takes the trainer's."""
    own = copy(module)
    torch.nn.Module.__init__(own)
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(own).pop(name, None)
    own.support_avx512bf16_for_cpu = False  # with it, bitsandbytes repacks the shared weight in place
    own._parameters.update(module._parameters)
    if getattr(module, "bias", None) is not None:  # which it casts in place
        own.bias = torch.nn.Parameter(module.bias.data, requires_grad=False)
    own._buffers.update(module._buffers)
    return own
