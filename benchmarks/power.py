"""How often each test speaks, on simulated models with a base and 8 checkpoints. It prints Markdown tables.

python benchmarks/power.py [RUNS]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tf_train.analysis.drift import drift_table
from tf_train.analysis.forgetting import forgetting_table
from tf_train.analysis.losses import falls
from tf_train.analysis.phases import turns

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulated


def falling(problems: int, steps: int, random: np.random.Generator) -> np.ndarray:
    """Every problem loses a fifth of its chance, which is 5 points in all."""
    return simulated.unchanging(problems, steps, random) * np.linspace(1, 0.8, steps)


def rates(model, problems: int, samples: int, runs: int) -> list[float]:
    random, rows = np.random.default_rng(0), []
    truth = np.diff(model(10**6, 9, random).mean(0)[[0, -1]])[0]
    for _ in range(runs):
        run = simulated.run_of(simulated.outcomes(simulated.draw(model(problems, 9, random), samples, random)))
        row, change = forgetting_table(run.checked[0].grid).iloc[0], run.whole_run(run.checked[0])
        alarms = [row.peak_drop_low > 0, row.forgotten > 0, row.excess_low > 0, change.verdict == "lost"]
        rows.append([*alarms, next(turns(run)).declined, change.low <= truth <= change.high])
    return pd.DataFrame(rows).mean().tolist()


def likelihood_rates(texts: int, rise: float, rank_rise: float, runs: int) -> list[float]:
    """The rises are in nats a token, at the last of 8 checkpoints. A token has 4 bytes."""
    random, rows, ramp = np.random.default_rng(0), [], np.linspace(0, 1, 9)
    for _ in range(runs):
        task = simulated.scored_texts(texts, rise * ramp, random, rank_rise * ramp)
        run = simulated.run_of(task)
        last, drift = run.whole_run(run.checked[0]), drift_table(run, []).iloc[-1]
        verdicts = [last.verdict == each for each in ("lost", "recalibrated", "gained")]
        coverage = [last.low <= rise / 4 / np.log(2) <= last.high, drift.kl_low <= rise <= drift.kl_high]
        rows.append([*verdicts, bool(falls(run, run.checked[0], [])), *coverage])
    return pd.DataFrame(rows).mean().tolist()


def diversity_rate(problems: int, sharpened: float, runs: int) -> float:
    """A share of the problems become always or never right, each as often as it was right before."""
    random, found = np.random.default_rng(0), 0
    for _ in range(runs):
        chances = simulated.unchanging(problems, 2, random)
        chosen = random.random(problems) < sharpened
        chances[chosen, 1] = random.random(chosen.sum()) < chances[chosen, 0] ** 0.7
        run = simulated.run_of(simulated.outcomes(simulated.draw(chances, 16, random)))
        found += bool(falls(run, run.series["t", "diversity"], []))
    return found / runs


def print_row(labels: list[object], shares: list[float]) -> None:
    print(f"| {' | '.join([*map(str, labels), *(f'{each:.1%}' for each in shares)])} |", flush=True)


def beyond_accuracy(runs: int) -> None:
    print("| Model | Texts | `worse` | `recalibrated` | `better` | A loss | Coverage | Of `kl` |")
    models = {"Moves, no worse": (0, 0), "Loses 0.03": (0.03, 0.02), "Loses 0.2": (0.2, 0.13), "Sharpens": (0.2, 0)}
    for name, rises in models.items():
        for texts in (24, 200):
            print_row([name, texts], likelihood_rates(texts, *rises, 5 * runs))
    print("| Problems | Less diverse on none | On a third | On all |")
    for problems in (30, 200):
        print_row([problems], [diversity_rate(problems, share, runs) for share in (0, 1 / 3, 1)])


def accuracy(runs: int) -> None:
    print("| Model | Problems | Samples | `peak_drop` | `forgotten` | `excess` | `degraded` | A decline | Coverage |")
    for model in (simulated.unchanging, simulated.improving, simulated.forgetting_while_learning, falling):
        for problems, samples in [
            (30, 64),
            (30, 16),
            (200, 16),
            (1000, 16),
            *[(200, 1), (1000, 1)] * (model is falling),
        ]:
            print_row([model.__name__, f"{problems:,}", samples], rates(model, problems, samples, runs))


if __name__ == "__main__":
    for part in (beyond_accuracy, accuracy):
        part(int(sys.argv[1]) if sys.argv[1:] else 200)
