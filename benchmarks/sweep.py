"""A sweep against the lm-eval loop, as whole commands. `--help` lists the options.

python benchmarks/sweep.py DATA choices
python benchmarks/sweep.py DATA gsm8k --full
CUDA_VISIBLE_DEVICES=0 python benchmarks/sweep.py DATA gsm8k --engine vllm --model Qwen/Qwen2.5-7B --limit 500
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from arithmetic import best_rate, least_operations
from lm_eval_loop import SAMPLING, Loop, write_tasks
from probe_cost import probe_seconds
from trajectories import make_checkpoints

import tf_train
from tf_train.checkpoints.base_model import folder_without_download
from tf_train.config.schema import Eval
from tf_train.engines.interface import EngineSpec
from tf_train.tasks.catalog import load_tasks

WORK = {"choices": (["arc_challenge", "hellaswag", "winogrande"], 100), "gsm8k": (["gsm8k"], 8)}
WORK["arc"] = ["arc_challenge"], 100


def read_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=lambda path: Path(path).resolve())
    parser.add_argument("work", choices=WORK)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda for vLLM")
    parser.add_argument("--dtype", help="default: bfloat16 on a GPU, and float32 on a CPU")
    parser.add_argument("--full", action="store_true", help="full checkpoints instead of adapters")
    parser.add_argument("--checkpoints", type=int, default=4, help="besides the base")
    parser.add_argument("--limit", type=int, help="problems of each task")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--batch-size", type=int, nargs="+", help="lm-eval's, for each task. Default: search")
    parser.add_argument("--loop-over", type=int, help="call lm-eval on only the last N models, and scale its time")
    options = parser.parse_args(arguments)
    options.device = options.device or ("cuda" if options.engine == "vllm" else "cpu")
    options.dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    return options


def sweep(options: argparse.Namespace, folder: Path, tasks: list[str], limit: int) -> tuple[float, float]:
    """Seconds in all, and from the moment when a worker has loaded its first model to the last outcome."""
    command = [sys.executable, "-m", "tf_train", "eval", f"out={folder}/out", f"checkpoints={folder}/checkpoints"]
    command += [f"model={options.model}", f"data_dir={options.data_dir}", f"tasks=[{','.join(tasks)}]"]
    settings = {"limit": limit, "samples": options.samples, "max_tokens": options.max_tokens, "chat_template": False}
    settings |= {
        "engine": options.engine,
        "dtype": options.dtype,
        "workers": 1,
        "gpus_per_worker": int(options.device == "cuda"),
    }
    settings |= {key: SAMPLING[key] for key in ("temperature", "top_p")}
    settings["cache_gb"] = 0  # the loop scores the base too
    started = time.monotonic()
    subprocess.run([*command, *(f"eval.{k}={v}" for k, v in settings.items())], check=True, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - started
    first = min(re.findall(r"(\S+) worker \d+: loaded", (folder / "out/logs/eval.log").read_text()))
    last = max(path.stat().st_mtime for path in folder.glob("out/outcomes/*"))
    return seconds, last - datetime.fromisoformat(first).timestamp()


def main(options: argparse.Namespace, folder: Path) -> None:
    tasks, limit = WORK[options.work][0], options.limit or WORK[options.work][1]
    dtype = options.dtype
    models = [None, *make_checkpoints(options.model, folder / "checkpoints", options.checkpoints, options.full, dtype)]
    own_tasks = write_tasks(folder / "tasks", options.data_dir, options.samples, options.max_tokens)
    loop = Loop(options.model, options.engine, options.device, dtype, own_tasks)
    sizes = options.batch_size or [loop.best_batch_size(task, min(limit, 16)) for task in tasks]
    print(f"lm-eval's batch sizes: {dict(zip(tasks, sizes, strict=True))}", flush=True)

    ours, ours_computing = sweep(options, folder, tasks, limit)
    outcomes = tf_train.load_outcomes(folder / "out")
    print(f"tf-train: {ours:.0f} s, or {ours_computing:.0f} s without start-up", flush=True)
    base = folder_without_download(options.model)
    if options.engine == "transformers":
        spec = EngineSpec(
            options.engine, base, dtype, int(options.device == "cuda"), adapter_rank=16 * (not options.full)
        )
        probes = probe_seconds(spec, [base, *models[1:]])
        print(f"Its probes: {probes:.1f} s, which is {probes / ours:.1%}", flush=True)
    if options.device == "cpu" and dtype == "float32":
        rate = (
            least_operations(base, load_tasks(tasks, str(options.data_dir), Eval(limit=limit)), outcomes)
            / ours_computing
        )
        best = best_rate()
        print(f"{rate / 1e9:.0f} GFLOP/s of needed arithmetic: {rate / best:.0%} of this CPU's {best / 1e9:.0f}")

    accuracy, called = outcomes.groupby(["step", "task"])["correct"].mean(), models[-(options.loop_over or 0) :]
    theirs = theirs_computing = difference = 0.0
    for checkpoint in called:
        step = int(checkpoint.name.rpartition("-")[2]) if checkpoint else 0
        for task, size in zip(tasks, sizes, strict=True):
            call = loop.call(checkpoint, task, limit, size)
            print(f"  lm-eval, step {step}, {task}: {call.seconds:.0f} s", flush=True)
            theirs += call.seconds * len(models) / len(called)
            theirs_computing += call.computing * len(models) / len(called)
            difference = max(difference, 0 if call.accuracy is None else abs(call.accuracy - accuracy[step, task]))
    scaled = f", scaled from {len(called)} of {len(models)} models" * (len(called) < len(models))
    print(f"lm-eval: {theirs:.0f} s, or {theirs_computing:.0f} s without start-up{scaled}")
    print(f"Ratio: {theirs / ours:.2f}, or {theirs_computing / ours_computing:.2f} without start-up")
    if options.work != "gsm8k":
        print(f"Largest difference in accuracy: {difference:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(read_options(), Path(scratch))
