"""The sweep benchmark on random weights of Qwen2.5-7B's shape, with made-up problems. It downloads nothing.

CUDA_VISIBLE_DEVICES=0 python benchmarks/random_sweep.py          one GPU, with neither Ray nor vLLM
python benchmarks/random_sweep.py --tiny                          the same code on a CPU
"""

import argparse
import json
import random
import string
import tempfile
from pathlib import Path

import sweep
import torch
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

_7B = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
_TINY = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def write_problems(folder: Path, count: int) -> list[str]:
    """As long as those of ARC-Challenge and GSM8K, at a token a word. Returns text to fit a tokenizer to."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(800)]

    def text(least: int, most: int) -> str:
        return " ".join(chance.choices(words, k=chance.randint(least, most)))

    def choice(number: int) -> dict:
        choices = {"text": [text(2, 10) for _ in "ABCD"], "label": list("ABCD")}
        return {"id": str(number), "question": text(10, 45), "choices": choices, "answerKey": chance.choice("ABCD")}

    def calculation(number: int) -> dict:
        return {"question": text(30, 90), "answer": f"#### {number}"}

    for name, row in (("arc_challenge", choice), ("gsm8k", calculation)):
        (folder / name).mkdir(parents=True)
        (folder / name / "test.jsonl").write_text("".join(json.dumps(row(n)) + "\n" for n in range(count)))
    return [text(50, 50) + " Question: Answer: " + string.printable for _ in range(200)]


def write_model(folder: Path, shape: dict[str, int], texts: list[str], device: str) -> None:
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(texts, _TINY["vocab_size"], show_progress=False)
    tokenizer.save_pretrained(folder)
    config = Qwen2Config(**shape, rope_theta=1e6, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def main(tiny: bool, works: list[str], scratch: Path) -> None:
    device, model, data = "cpu" if tiny else "cuda", scratch / "model", scratch / "data"
    write_model(model, _TINY if tiny else _7B, write_problems(data, 1000), device)
    for work in works:
        limit = 2 if tiny else {"arc": 1000, "gsm8k": 32}[work]
        keys = ["--model", model, "--device", device, "--dtype", "bfloat16", "--limit", limit, "--checkpoints", 2]
        keys += ["--max-tokens", 4 if tiny else 128, "--batch-size", 256 if work == "gsm8k" else 64, "--loop-over", 1]
        print(f"\n{work}", flush=True)
        (scratch / work).mkdir()
        sweep.main(sweep.read_options([str(data), work, *map(str, keys)]), scratch / work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--work", nargs="+", choices=["arc", "gsm8k"], default=["arc", "gsm8k"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(options.tiny, options.work, Path(folder))
