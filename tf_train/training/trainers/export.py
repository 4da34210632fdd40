"""From a live FSDP model to a folder that transformers or PEFT loads as it is.

VERL's own `hf_model` output is float32 under a bfloat16 config, and for LoRA it loads as a random model.
"""

import dataclasses
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoTokenizer
from verl.utils.device import get_device_id
from verl.utils.model import get_hf_auto_model_class

from tf_train.checkpoints.hub import HubName
from tf_train.checkpoints.tensor_names import TOWERS, is_tower
from tf_train.checkpoints.tokenizer_files import write_generation_config
from tf_train.checkpoints.weights import ADAPTER_WEIGHTS, PROCESSOR_FILES
from tf_train.training.job import TrainerJob


def export_checkpoint(module: Any, job: TrainerJob, folder: Path) -> None:
    """Every process calls this. The first one writes."""
    tensors = module.state_dict()
    if job.plan.lora_rank:
        from peft import get_peft_model_state_dict

        tensors = get_peft_model_state_dict(module, state_dict=tensors, save_embedding_layers=False)
    gathered = _gather(tensors, getattr(torch, job.save_dtype))
    if torch.distributed.get_rank() == 0:
        folder.mkdir(parents=True)
        if job.plan.lora_rank:
            _write_adapter(gathered, module.peft_config["default"], job, folder)
        else:
            _write_model(gathered, job, folder)
    torch.distributed.barrier()


def _gather(tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """One tensor at a time, so that no GPU ever holds the whole model."""
    gathered = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            tensor = tensor.to(get_device_id()).full_tensor()
        if torch.distributed.get_rank() == 0:
            gathered[name] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
    return gathered


def _write_adapter(tensors: dict[str, torch.Tensor], config: Any, job: TrainerJob, folder: Path) -> None:
    # Text teaches a vision tower's adapter nothing, and vLLM would not apply it.
    trained = {name: tensor for name, tensor in tensors.items() if not is_tower(name)}
    save_file(trained, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    saved = dataclasses.replace(
        config, base_model_name_or_path=_loadable(job.base), revision=job.base["revision"], inference_mode=True
    )
    for field in ("target_modules", "target_parameters", "exclude_modules"):
        if isinstance(names := getattr(saved, field), set):
            setattr(saved, field, sorted(names))  # a set's order would change the fingerprint
    if len(trained) < len(tensors):
        saved.exclude_modules = _with_towers(saved.exclude_modules)
    saved.save_pretrained(str(folder))


def _with_towers(excluded: str | list[str] | None) -> str:
    """PEFT matches a pattern against a module's whole name, and a list against its end."""
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in excluded or ()]
    return "|".join([*patterns, TOWERS])


def _loadable(base: dict[str, Any]) -> str:
    """PEFT takes a hub model's revision apart from its id."""
    return HubName.of(base["name"]).repo if base["revision"] else base["name"]


def _write_model(tensors: dict[str, torch.Tensor], job: TrainerJob, folder: Path) -> None:
    # The base's own config: VERL overwrites the special tokens in its copy.
    config = AutoConfig.from_pretrained(job.base_folder)
    with torch.device("meta"):
        model = get_hf_auto_model_class(config).from_config(config, dtype=getattr(torch, job.save_dtype))
    model.load_state_dict(tensors, assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(job.base_folder).save_pretrained(folder)
    for name in PROCESSOR_FILES:  # vLLM serves no vision model without them
        if (path := Path(job.base_folder, name)).exists():
            shutil.copyfile(path, folder / name)
    # An earlier phase may have taught an end of turn that this one does not use.
    sources = [Path(source) for source in (job.base_folder, job.start_folder) if source]
    write_generation_config(folder, sources, job.stop_tokens)
