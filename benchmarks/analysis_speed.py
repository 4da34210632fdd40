"""The three grids of Temporal Sampling beside a plain loop, and the whole report on ten million outcomes.

python benchmarks/analysis_speed.py
"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from whole_command import measure

from tf_train import temporal_sampling


def simulated(problems: int, steps: int, samples: int, tasks: int = 1) -> pd.DataFrame:
    chance = np.random.default_rng(0)
    problem, step, sample = np.indices((problems, steps, samples), np.int32).reshape(3, -1)
    correct = chance.random(len(step)) < chance.beta(0.6, 1, problems)[problem]
    answer = np.where(correct, 0, np.minimum(chance.zipf(1.4, len(step)), 999))
    table = {"task": problem % tasks, "step": step, "problem_id": problem, "sample": sample, "correct": correct}
    return pd.DataFrame(table | {"answer": answer, "reward": correct + chance.normal(0, 1, len(step))})


def plain_votes(table: pd.DataFrame, draws: int) -> None:
    """Maj alone, by drawing afresh for each k and t."""
    for _, rows in table.groupby("problem_id"):
        pools = [list(each) for _, each in rows.groupby("step")["answer"]][:0:-1]
        for t, k, _ in np.ndindex(8, 64, draws):
            drawn = [vote for j in range(t + 1) for vote in random.sample(pools[j], len(range(j, k + 1, t + 1)))]
            Counter(drawn).most_common(1)


if __name__ == "__main__":
    small, started = simulated(30, 9, 64), time.process_time()
    temporal_sampling(small)
    ours, started = time.process_time() - started, time.process_time()
    plain_votes(small, 20)
    peer = time.process_time() - started
    print(
        f"All three grids, 4,000 draws a problem: {ours:.2f} CPU-s. A loop for Maj, 20 draws: {peer:.1f}. Ratio: "
        f"{peer / ours:.1f}"
    )
    for shape in [(17_364, 9, 64, 3), (1_000_000, 10, 1, 10)]:
        with tempfile.TemporaryDirectory() as scratch:
            simulated(*shape).to_parquet(source := Path(scratch, "outcomes.parquet"))
            for command in (["import", f"source={source}"], ["report"]):
                status, seconds, peak = measure(
                    [sys.executable, "-m", "tf_train", *command, f"out={scratch}/run"], quiet=True
                )
                print(
                    f"{shape[0]:,} problems, {shape[1]} steps, {shape[2]} samples: {command[0]} {seconds:.0f} s, "
                    f"{peak / 2**30:.2f} GiB, status {status}"
                )
