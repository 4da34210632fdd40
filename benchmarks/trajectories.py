"""Checkpoints to sweep, made without training: the time of a sweep does not depend on what they have learned."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def make_checkpoints(model: str, folder: Path, count: int, full: bool, dtype: str) -> list[Path]:
    """Random adapters of rank 16 on every linear layer, or with `full`, the same merged into the weights."""
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    folders, adapted = [folder / f"checkpoint-{10 * number}" for number in range(1, count + 1)], None
    for seed, each in enumerate(folders):
        torch.manual_seed(seed)
        adapted = adapted or get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=dtype), config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        if full:
            adapted.merge_and_unload().save_pretrained(each)
            AutoTokenizer.from_pretrained(model).save_pretrained(each)
            adapted = None
        else:
            adapted.save_pretrained(each)
    return folders
