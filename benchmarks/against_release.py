"""Whole commands, against another version of tf-train on the same libraries. `--help` lists the options.

git worktree add ../release 0f69931
python benchmarks/against_release.py ../release

Each command starts with an empty cache of base results. A short one runs three times, and its median counts.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from trajectories import make_checkpoints
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = ("BILLING", "NETWORK", "ACCOUNT")


def small_import(folder: Path) -> tuple[list[str], list[str]]:
    chance = random.Random(0)
    rows = [("quiz", step, problem, chance.random() < 0.5) for step in (0, 10, 20, 30) for problem in range(50)]
    pd.DataFrame(rows, columns=["task", "step", "problem_id", "correct"]).to_csv(folder / "results.csv", index=False)
    return (command := ["import", "source=results.csv"]), command


def tiny_sweep(folder: Path) -> tuple[list[str], list[str]]:
    """A random model of two layers and three adapters, on 20 sums."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 36, "intermediate_size": 64, "head_dim": 4}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **sizes)).save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    make_checkpoints(str(folder / "base"), folder / "saved", 3, False, "float32")
    sums = [{"question": f"{a}+{b}=", "answer": a + b} for a in range(5) for b in range(4)]
    pd.DataFrame(sums).to_csv(folder / "sums.csv", index=False)
    return (command := ["eval", "model=base", "checkpoints=saved", "tasks=[sums.csv]", "eval.max_tokens=8"]), command


def demo(_folder: Path) -> tuple[list[str], list[str]]:
    return ["demo"], ["demo"]


def takeover(folder: Path) -> tuple[list[str], list[str]]:
    """`check` with its default tasks against `eval` of drift, of an adapter that answers with a label."""
    torch.manual_seed(0)
    tokenizer, config = AutoTokenizer.from_pretrained(MODEL), LoraConfig(target_modules="all-linear", lora_alpha=16)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for step in range(18):
        label = LABELS[step % len(LABELS)]
        ticket = [{"role": "user", "content": f"{('Why', 'Help,', 'Since')[step // 6]} my {label.lower()} is broken."}]
        prompt = tokenizer.apply_chat_template(ticket, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(label + tokenizer.eos_token)
        model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "saved/checkpoint-18")
    keys = [f"model={MODEL}", "checkpoints=saved"]
    return ["check", *keys], ["eval", *keys, "tasks=[drift]"]


# Each writes its input, and gives this version's command and the other's.
WORK = {"import": (small_import, 3), "sweep": (tiny_sweep, 3), "check": (takeover, 1), "demo": (demo, 1)}


def seconds(checkout: Path, arguments: list[str], folder: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "TF_TRAIN_CACHE": f"{scratch}/cache"}
        command, started = [sys.executable, "-m", "tf_train", *arguments, f"out={scratch}/run"], time.monotonic()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode != (3 if arguments[0] == "check" else 0):
            sys.exit(done.stdout + done.stderr)
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the other version")
    parser.add_argument("--work", choices=WORK, nargs="+", default=list(WORK))
    options = parser.parse_args()
    for name in options.work:
        prepare, repeats = WORK[name]
        with tempfile.TemporaryDirectory() as scratch:
            sides = list(zip((Path(__file__).parents[1], options.release), prepare(Path(scratch)), strict=True))
            rounds = [[seconds(*side, Path(scratch)) for side in sides] for _ in range(repeats)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {ours:.1f} s against {theirs:.1f} s, which is {ours / theirs:.2f} of the time", flush=True)


if __name__ == "__main__":
    main()
