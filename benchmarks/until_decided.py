"""How many problems eval.until_decided scores, and how often it is wrong, in simulation. It prints Markdown tables.

python benchmarks/until_decided.py [RUNS]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulated

PROBLEMS, TEXTS, MARGIN = 10_000, 1_000, 0.03


def as_rows(changes) -> pd.DataFrame:
    return pd.DataFrame({"problems": each.series.count} | vars(each) for each in changes)


def accuracy_row(fall: float, checkpoints: int, runs: int) -> str:
    random = np.random.default_rng(0)
    drawn = (simulated.flipping(PROBLEMS, fall, random, checkpoints) for _ in range(runs))
    rows = as_rows(simulated.accuracy_when_decided(each, MARGIN) for each in drawn)
    true = {"lost": fall > 0, "gained": False, "held": fall < MARGIN, "too close to call": True}
    is_wrong = ~rows["verdict"].map(true) | (rows["status"] == ("pass" if fall >= MARGIN else "fail"))
    wrong, covered = is_wrong.mean(), ((rows["low"] <= -fall) & (-fall <= rows["high"])).mean()
    scored = f"{rows['problems'].mean() / PROBLEMS:.1%} | {rows['problems'].quantile(0.95) / PROBLEMS:.0%}"
    return f"| {100 * fall:g} | {checkpoints} | {scored} | {wrong:.1%} | {covered:.0%} |"


def likelihood_row(name: str, rise: float, rank_rise: float, true: set[str], runs: int) -> str:
    random = np.random.default_rng(0)
    drawn = (simulated.scored_texts(TEXTS, [0, rise], random, [0, rank_rise]) for _ in range(runs))
    rows = as_rows(simulated.likelihood_when_decided(each, MARGIN) for each in drawn)
    return f"| {name} | {rows['problems'].mean() / TEXTS:.1%} | {1 - rows['verdict'].isin(true).mean():.1%} |"


def main(runs: int) -> None:
    print("| True fall, in points | Checkpoints | Scored, mean | 95th percentile | Wrong verdicts | Covered |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: |")
    for fall, checkpoints in ((0, 1), (0.08, 1), (0.015, 1), (0.03, 1), (0, 8), (0.08, 8)):
        print(accuracy_row(fall, checkpoints, runs), flush=True)
    print("\n| Likelihood | Scored, mean | Wrong verdicts |\n| --- | ---: | ---: |")
    print(likelihood_row("Unchanged", 0, 0, {"held"}, runs))
    print(likelihood_row("Worse by the margin", 0.09, 0.09, {"lost"}, runs))
    print(likelihood_row("Only more confident", 0.2, 0, {"recalibrated"}, runs))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
