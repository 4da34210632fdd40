"""A step of LoRA training against a plain transformers and PEFT loop, on the same rows and threads.

python benchmarks/training_speed.py DATA sft
python benchmarks/training_speed.py DATA grpo

Every step has the same batch of GSM8K rows: of 101 random batches, the one with the median share of padding. The first
step of each side is left out, and so is saving.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

RANK, ROLLOUTS, RESPONSE_TOKENS, KL_WEIGHT = 16, 4, 32, 0.001
BATCH = {"sft": 8, "grpo": 2}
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


def sft_loss(model: Any, tokenizer: Any, rows: list[Row]) -> torch.Tensor:
    prompts = [prompt_of(tokenizer, row) for row in rows]
    texts = [prompt + row["answer"] + tokenizer.eos_token for prompt, row in zip(prompts, rows, strict=True)]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for own, prompt in zip(labels, prompts, strict=True):
        own[: len(tokenizer.encode(prompt))] = -100
    return model(**batch, labels=labels, use_cache=False).loss


def grpo_loss(model: Any, tokenizer: Any, rows: list[Row]) -> torch.Tensor:
    """With one update a batch, a plain loop needs no pass for the old policy, so this makes none."""
    prompts = [prompt_of(tokenizer, row) for row in rows for _ in range(ROLLOUTS)]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    tokens = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=RESPONSE_TOKENS)
    written = tokens[:, batch.input_ids.shape[1] :]
    real = written != tokenizer.pad_token_id
    wanted = [row["answer"].split()[-1] for row in rows for _ in range(ROLLOUTS)]
    right = [answer in text for answer, text in zip(wanted, tokenizer.batch_decode(written), strict=True)]
    rewards = torch.tensor(right, device=model.device).float().view(-1, ROLLOUTS)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)

    def log_probs() -> torch.Tensor:
        mask, kept = torch.cat([batch.attention_mask, real], 1), written.shape[1] + 1
        logits = model(tokens, attention_mask=mask, logits_to_keep=kept, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, written[..., None])[..., 0]

    with torch.no_grad(), model.disable_adapter():
        reference = log_probs()
    gap = reference - (own := log_probs())
    return (-advantages * own + KL_WEIGHT * (gap.exp() - gap - 1))[real].mean()


def plain_seconds(name: str, tokenizer: Any, rows: list[Row], loss: Callable[..., torch.Tensor], steps: int) -> float:
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    config = LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device), config)
    optimizer, seconds = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5), []
    for _ in range(steps):
        started = time.perf_counter()
        loss(model, tokenizer, rows).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def our_seconds(name: str, method: str, rows: list[Row], steps: int, folder: Path) -> float:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"data": folder / "rows.jsonl", "steps": steps, "save_every": steps, "batch_size": len(rows)}
    keys |= {"lora_rank": RANK, "lr": 1e-5, "processes": 1}
    if method == "grpo":
        keys |= {"max_tokens": RESPONSE_TOKENS, "verl.grpo.actor_rollout_ref.rollout.n": ROLLOUTS}
    command = [sys.executable, "-m", "tf_train", "train", f"study={method}", f"model={name}", f"out={folder}/run"]
    subprocess.run([*command, *(f"train.{key}={value}" for key, value in keys.items())], check=True)
    metrics = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()[1:])
    return statistics.median(step["seconds"] - step["save_seconds"] for step in metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("method", choices=BATCH)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    tokenizer, method = AutoTokenizer.from_pretrained(options.model), options.method
    rows = list(map(json.loads, (options.data_dir / "gsm8k/train.jsonl").read_text().splitlines()))
    rows = typical_batch(rows, BATCH[method], tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        ours = our_seconds(options.model, method, rows, options.steps, Path(scratch))
    theirs = plain_seconds(options.model, tokenizer, rows, sft_loss if method == "sft" else grpo_loss, options.steps)
    print(f"A step of {method}: tf-train {ours:.1f} s, the plain loop {theirs:.1f} s, ratio {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
