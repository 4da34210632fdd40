"""What saving costs: bytes on disk, LoRA against full weights, and its share of training time.

python benchmarks/saving.py model=HuggingFaceTB/SmolLM2-135M-Instruct train.data=gsm8k train.batch_size=2
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

INTERVAL = 32
LORA_RANK = 16


def mebibytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20


def measure(rank: int, keys: list[str]) -> float:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        out = Path(scratch)
        study = ["study=sft", f"train.steps={INTERVAL}", f"train.save_every={INTERVAL}", f"train.lora_rank={rank}"]
        subprocess.run([sys.executable, "-m", "tf_train", "train", *study, f"out={out}", *keys], check=True)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        saving, total = (sum(step[name] for step in steps) for name in ("save_seconds", "seconds"))
        checkpoint, state = mebibytes(out / "checkpoints"), mebibytes(out / "trainer")
    print(
        f"{f'LoRA rank {rank}' if rank else 'Full weights'}: checkpoint {checkpoint:.1f} MiB, state {state:.1f} MiB, "
        f"saving {saving:.1f} s of {total:.0f} s ({saving / total:.1%})"
    )
    return checkpoint


if __name__ == "__main__":
    full, lora = (measure(rank, sys.argv[1:]) for rank in (0, LORA_RANK))
    print(f"A full checkpoint is {full / lora:.0f} times an adapter.")
