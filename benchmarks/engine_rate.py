"""The transformers engine's share of the CPU's matrix-multiply rate, and where its time goes. `--help` lists options.

python benchmarks/engine_rate.py DATA

The work is that of `sweep.py`, with fewer problems of multiple choice, and without Ray, grading and storing. It runs on
one thread and counts CPU time, so other processes disturb it little.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType

import pandas as pd
from arithmetic import best_rate, least_operations
from lm_eval_loop import SAMPLING
from sweep import WORK
from trajectories import make_checkpoints

from tf_train.checkpoints.base_model import resolve_base
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.weights import fingerprint_weights, read_config
from tf_train.config.schema import Eval
from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.evaluation.workers.shards import ShardQueue, cut_into_shards
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import KEEP_FREED_MEMORY
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.measurements import prepare_task

# A moment belongs to the first kind that has a part of `file:function` for any call on the stack.
KINDS = {
    "Switching checkpoints": ("SwappableModel",),
    "Unmerged adapters": ("add_updates",),
    "Linear layers": ("onednn.py:_Linear", "linear.py"),
    "Attention": (".attend", "_TreeAttention"),
    "Norms": ("Norm.",),
    "Rotary embeddings": ("rotary", "Rotary", "_rotate"),
    "Activations": ("MLP.",),
    "The rest of the model": ("run_packed",),
    "Sampling and softmax": ("token_sampling.py", "_score_batch"),
}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir")
    parser.add_argument("--work", choices=WORK, nargs="+", default=list(WORK))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checkpoints", type=int, default=4, help="adapters, besides the base")
    parser.add_argument("--limit", type=int, default=16, help="the most problems of each task")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=64)
    return parser.parse_args()


@contextmanager
def profile() -> Iterator[Counter[str]]:
    """CPU-seconds by kind of operation. Python takes the timer's signal as soon as the running operation returns."""
    seconds, last = Counter[str](), time.process_time()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        stack, before, last = "", last, time.process_time()
        while frame:
            stack, frame = f"{stack} {frame.f_code.co_filename}:{frame.f_code.co_qualname}", frame.f_back
        kinds = (kind for kind, parts in KINDS.items() if any(part in stack for part in parts))
        seconds[next(kinds, "Other")] += last - before

    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
    yield seconds
    signal.setitimer(signal.ITIMER_PROF, 0)


def measure(work: str, checkpoints: list[Checkpoint], options: argparse.Namespace) -> None:
    base, (names, limit) = checkpoints[0].folder, WORK[work]
    settings = Eval(limit=min(limit, options.limit), samples=options.samples, max_tokens=options.max_tokens)
    settings = replace(settings, chat_template=False, temperature=SAMPLING["temperature"], top_p=SAMPLING["top_p"])
    tasks = load_tasks(names, options.data_dir, settings)
    prepared = [prepare_task(task, settings, 0, Renderer(base), "transformers", "float32") for task in tasks]
    slots = {each: [(p, n) for p in each.problems.values() for n in range(each.samples)] for each in prepared}
    spec = EngineSpec("transformers", base, "float32", 0, adapter_rank=max(each.rank for each in checkpoints))
    engine, queue, outcomes = spec.start(), ShardQueue(1, spec.together), []
    queue.add(cut_into_shards([(checkpoint, each, slots[each]) for checkpoint in checkpoints for each in prepared], 1))

    def feed() -> None:
        while engine.has_room and (shard := queue.take("worker", queue.unfinished)):
            requests = shard.prepared.requests(shard.checkpoint, shard.slots)
            engine.submit(EngineJob(shard.key, shard.checkpoint, requests, shard.prepared.decoding))

    feed()  # as in sweep.py, the clock starts once the first model is loaded
    best = best_rate(time.process_time)
    with profile() as seconds:
        while engine.busy:
            for key, replies in engine.step().items():
                shard = queue.finish("worker", key)
                outcomes += shard.prepared.responses(shard.checkpoint, shard.slots, replies)
            feed()
    best = max(best, best_rate(time.process_time))
    rate = least_operations(base, tasks, pd.DataFrame(outcomes, columns=["step", "response_tokens"])) / seconds.total()
    print(f"{work}: {seconds.total():.1f} CPU-seconds, {rate / best:.0%} of this core's {best / 1e9:.0f} GFLOP/s")
    for kind, spent in seconds.most_common():
        print(f"  {kind:<24}{spent:6.1f} s{spent / seconds.total():7.1%}", flush=True)


def main(options: argparse.Namespace, folder: Path) -> None:
    checkpoints = [resolve_base(options.model, RunFolder(folder)).as_step_zero()]
    for step, each in enumerate(make_checkpoints(options.model, folder, options.checkpoints, False, "float32"), 1):
        rank = read_config(each, each.name)["r"]
        checkpoints.append(Checkpoint(step, "sft", "trained", each.name, each, fingerprint_weights(each), rank))
    for work in options.work:
        measure(work, checkpoints, options)


if __name__ == "__main__":
    as_a_worker = os.environ | KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": "1"}
    if as_a_worker != dict(os.environ):  # they are read when a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], as_a_worker)
    with tempfile.TemporaryDirectory() as scratch:
        main(read_options(), Path(scratch))
