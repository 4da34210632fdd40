"""From a live FSDP model to a folder that transformers or PEFT loads as it is.

VERL's own `hf_model` output is float32 under a bfloat16 config, and for LoRA it loads as a random model.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from verl.utils.device import get_device_id

from tf_train.checkpoints.hub import HubName
from tf_train.checkpoints.weights import ADAPTER_WEIGHTS
from tf_train.training.generation_config import write_generation_config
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
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    saved = dataclasses.replace(
        config, base_model_name_or_path=_loadable(job.base), revision=job.base["revision"], inference_mode=True
    )
    if isinstance(saved.target_modules, set):
        saved.target_modules = sorted(saved.target_modules)  # a set's order would change the fingerprint
    saved.save_pretrained(str(folder))


def _loadable(base: dict[str, Any]) -> str:
    """PEFT takes a hub model's revision apart from its id."""
    return HubName.of(base["name"]).repo if base["revision"] else base["name"]


def _write_model(tensors: dict[str, torch.Tensor], job: TrainerJob, folder: Path) -> None:
    # The base's own config: VERL overwrites the special tokens in its copy.
    config = AutoConfig.from_pretrained(job.base_folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job.save_dtype))
    model.load_state_dict(tensors, assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(job.base_folder).save_pretrained(folder)
    # An earlier phase may have taught an end of turn that this one does not use.
    sources = [Path(source) for source in (job.base_folder, job.start_folder) if source]
    write_generation_config(folder, sources, job.stop_tokens)
