"""How often each test speaks, on simulated models with a base and 8 checkpoints. It prints a Markdown table.

python benchmarks/power.py [RUNS]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tf_train.analysis.forgetting import forgetting_table
from tf_train.analysis.grid import grids
from tf_train.analysis.phases import phase_table
from tf_train.analysis.turns import turn_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulated


def falling(problems: int, steps: int, random: np.random.Generator) -> np.ndarray:
    """Every problem loses a fifth of its chance, which is 5 points in all."""
    return simulated.unchanging(problems, steps, random) * np.linspace(1, 0.8, steps)


def rates(model, problems: int, samples: int, runs: int) -> list[float]:
    random, rows = np.random.default_rng(0), []
    truth = np.diff(model(10**6, 9, random).mean(0)[[0, -1]])[0]
    for _ in range(runs):
        (grid,) = grids(simulated.outcomes(simulated.draw(model(problems, 9, random), samples, random)))
        row, change = forgetting_table(grid).iloc[0], phase_table([grid], 0.03, {}).iloc[0]
        alarms = [row.peak_drop_low > 0, row.forgotten > 0, row.excess_low > 0, change.verdict == "degraded"]
        rows.append([*alarms, turn_table([grid]).declined[0], change.low <= truth <= change.high])
    return pd.DataFrame(rows).mean().tolist()


if __name__ == "__main__":
    print("| Model | Problems | Samples | `peak_drop` | `forgotten` | `excess` | `degraded` | A decline | Coverage |")
    for model in (simulated.unchanging, simulated.improving, simulated.forgetting_while_learning, falling):
        for problems, samples in [
            (30, 64),
            (30, 16),
            (200, 16),
            (1000, 16),
            *[(200, 1), (1000, 1)] * (model is falling),
        ]:
            shares = rates(model, problems, samples, int(sys.argv[1]) if sys.argv[1:] else 200)
            print(
                f"| {model.__name__} | {problems:,} | {samples} | {' | '.join(f'{each:.1%}' for each in shares)} |",
                flush=True,
            )
