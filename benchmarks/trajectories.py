"""Checkpoints to sweep, made without training: the time of a sweep does not depend on what they have learned."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.weights import read_config
from tf_train.engines.interface import Engine, EngineJob
from tf_train.prompting.requests import Decoding


def as_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(0, "", "", folder.name, folder, str(folder), read_config(folder, "").get("r", 0))


def ask(engine: Engine, checkpoint: Checkpoint, requests: list, decoding: Decoding | None = None) -> list:
    engine.submit(EngineJob(0, checkpoint, requests, decoding))
    while not (done := engine.step()):
        pass
    return done[0]


def make_checkpoints(model: str, folder: Path, count: int, full: bool, dtype: str, size: float = 0.01) -> list[Path]:
    """Random adapters of rank 16 on every linear layer, or with `full`, the same merged into the weights."""
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    folders, adapted = [folder / f"checkpoint-{10 * number}" for number in range(1, count + 1)], None
    for seed, each in enumerate(folders):
        torch.manual_seed(seed)
        adapted = adapted or get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=dtype), config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=size)
        if full:
            adapted.merge_and_unload().save_pretrained(each)
            AutoTokenizer.from_pretrained(model).save_pretrained(each)
            adapted = None
        else:
            adapted.save_pretrained(each)
    return folders
