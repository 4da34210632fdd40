"""A step of LoRA training against TRL's trainer, on the same rows, threads and precision.

python benchmarks/training_speed.py DATA sft
python benchmarks/training_speed.py DATA grpo --release CHECKOUT

Every step has the same batch of GSM8K rows: of 101 random batches, the one with the median share of padding. The first
step of each side is left out, and so is saving. TRL is timed at each of `SETTINGS`, and its best counts.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from tf_train import is_correct
from tf_train.runtime.machine import KEEP_FREED_MEMORY

RANK, ROLLOUTS, RESPONSE_TOKENS, KL_WEIGHT = 16, 4, 32, 0.001
BATCH = {"sft": 8, "grpo": 2}
# Rows in a forward pass, and TRL's other keys. With one row, nothing is padded.
SETTINGS = {"sft": [(8, {}), (8, {"padding_free": True, "max_length": None}), (1, {})], "grpo": [(8, {}), (4, {})]}
Row = dict[str, str]


def prompt_of(tokenizer: Any, row: Row) -> str:
    asked = [{"role": "user", "content": row["question"]}]
    return tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)


def typical_batch(rows: list[Row], size: int, tokenizer: Any) -> list[Row]:
    def real_share(batch: list[Row]) -> float:
        lengths = [len(tokenizer.encode(prompt_of(tokenizer, row) + row["answer"])) for row in batch]
        return statistics.mean(lengths) / max(lengths)

    chance = random.Random(0)
    return sorted((chance.sample(rows, size) for _ in range(101)), key=real_share)[50]


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize() if torch.cuda.is_available() else None
        self.ends.append(time.perf_counter())


def graded(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(is_correct(each[0]["content"], right)) for each, right in zip(completions, answer, strict=True)]


def trl_seconds(name: str, method: str, rows: list[Row], steps: int, at_once: int, own: dict[str, Any]) -> float:
    import trl

    on_gpu, clock = torch.cuda.is_available(), Clock()
    model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16" if on_gpu else "float32")
    sequences = len(rows) * (ROLLOUTS if method == "grpo" else 1)
    keys = own | {"max_steps": steps, "learning_rate": 1e-5, "bf16": on_gpu, "use_cpu": not on_gpu}
    keys |= {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": sequences // at_once}
    keys |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    asked = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    if method == "sft":
        kind, config, more = trl.SFTTrainer, trl.SFTConfig, {}
        answers = [{"completion": [{"role": "assistant", "content": row["answer"]}]} for row in rows]
    else:
        kind, config, more = trl.GRPOTrainer, trl.GRPOConfig, {"reward_funcs": graded}
        answers = [{"answer": row["answer"].split()[-1]} for row in rows]
        keys |= {"num_generations": ROLLOUTS, "max_completion_length": RESPONSE_TOKENS, "beta": KL_WEIGHT}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = kind(
            model,
            args=config(scratch, **keys),
            train_dataset=Dataset.from_list([one | other for one, other in zip(asked, answers, strict=True)]),
            peft_config=LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[clock],
            **more,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return statistics.median(end - start for start, end in pairwise(clock.ends))


def our_seconds(name: str, method: str, rows: list[Row], steps: int, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        keys = {"data": "rows.jsonl", "steps": steps, "save_every": steps, "batch_size": len(rows)}
        keys |= {"lora_rank": RANK, "lr": 1e-5, "processes": 1}
        if method == "grpo":
            keys |= {"max_tokens": RESPONSE_TOKENS, "verl.grpo.actor_rollout_ref.rollout.n": ROLLOUTS}
        command = [sys.executable, "-m", "tf_train", "train", f"study={method}", f"model={name}", "out=run"]
        command += [f"train.{key}={value}" for key, value in keys.items()]
        subprocess.run(command, check=True, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout.resolve())})
        metrics = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines()[1:])
        return statistics.median(step["seconds"] - step["save_seconds"] for step in metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("method", choices=BATCH)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--release", type=Path, help="a checkout of another version of tf-train, to time as well")
    options = parser.parse_args()
    tokenizer, method = AutoTokenizer.from_pretrained(options.model), options.method
    rows = list(map(json.loads, (options.data_dir / "gsm8k/train.jsonl").read_text().splitlines()))
    work = options.model, method, typical_batch(rows, BATCH[method], tokenizer), options.steps
    theirs = []
    for at_once, own in SETTINGS[method]:
        theirs.append(trl_seconds(*work, at_once, own))
        print(f"TRL, {at_once} rows a pass {own or ''}: {theirs[-1]:.2f} s a step", flush=True)
    for checkout in filter(None, [Path(__file__).parents[1], options.release]):
        ours = our_seconds(*work, checkout)
        print(f"tf-train in {checkout}: {ours:.2f} s a step, {min(theirs) / ours:.2f} times TRL's speed", flush=True)


if __name__ == "__main__":
    if os.environ | KEEP_FREED_MEMORY != dict(os.environ):  # TRL gets our trainer's settings for the allocator
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_FREED_MEMORY)
    main()
