"""What `ForgettingCallback` adds to a save, against calling `tf_train.evaluate` there.

The task is one short question, so nearly all of the time is fixed cost. Processor time includes child processes.

python benchmarks/callback_cost.py [MODEL]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import tf_train

SAVES = 5
QUESTION = {"question": "What colour is grass?", "choices": ["green", "red"], "answer": "A"}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def on_save(self, *_: Any, **__: Any) -> None:
        self.times.append((time.perf_counter(), sum(os.times()[:4])))


class CallingEvaluate(TrainerCallback):
    """At the last two saves. The first call also scores the base, and is not counted."""

    def __init__(self, **keys: Any) -> None:
        self._keys = keys

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step >= SAVES - 1:
            tf_train.evaluate(checkpoints=args.output_dir, **self._keys)


def measure(name: str, lora: bool, folder: Path) -> str:
    (task := folder / "one.jsonl").write_text(json.dumps(QUESTION))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    tokens, clocks = tokenizer.encode("Grass is green."), [Clock(), Clock(), Clock()]
    ours = tf_train.ForgettingCallback(folder / "callback", [task])
    theirs = CallingEvaluate(model=name, tasks=[task], out=folder / "evaluate")
    arguments = {"save_steps": 1, "save_total_limit": 1, "save_only_model": True, "report_to": []}
    Trainer(
        model,
        TrainingArguments(str(folder / "trained"), max_steps=SAVES, per_device_train_batch_size=1, **arguments),
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * SAVES,
        processing_class=tokenizer,
        callbacks=[clocks[0], ours, clocks[1], theirs, clocks[2]],
    ).train()
    own, called = np.diff([clock.times for clock in clocks], axis=0)
    return "\n".join(
        f"{'LoRA' if lora else 'Full weights'}, {kind}: the callback takes {np.median(saves):.2f} s a save "
        f"({saves.min():.2f} to {saves.max():.2f}), and evaluate {last:.1f} s. Ratio: {last / np.median(saves):.1f}"
        for kind, saves, last in zip(("elapsed", "processor time"), own.T, called[-1], strict=True)
    )


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    lines = []
    for lora in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            lines.append(measure(model, lora, Path(folder)))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
