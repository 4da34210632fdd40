"""How often the checks and the advice are wrong, on simulated runs of 8 checkpoints. It prints a Markdown table.

python benchmarks/checks.py [RUNS]
"""

import sys
from pathlib import Path

import numpy as np

from tf_train.analysis.advice import advise

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulated

MARGIN, ALL_TIE = 0.03, [0] + [0.4] * 8


def statuses(problems: int, tasks: int, fall: float, runs: int, gains: list[float] | None = None) -> np.ndarray:
    """Of the last checkpoint and of the advice, by run."""
    random, found = np.random.default_rng([problems, tasks]), []
    for _ in range(runs):
        run = simulated.with_side_tasks(problems, tasks, fall, random, gains)
        found.append([run.checks(8).status, advise({".": run}, "target").status])
    return np.array(found).T


def main(most_runs: int) -> None:
    print(
        "| Problems | Side tasks | Unchanged: ruled out | Passes | Loses the margin: passes | Is shipped "
        "| Is shipped, of 8 that tie | Loses 8 points: ruled out |"
    )
    print("| ---: " * 8 + "|")
    for problems in (30, 200, 1000, 3000, 10_000):
        runs = most_runs if problems < 10_000 else most_runs // 5
        for tasks in (1, 3, 7):
            (same, _), (at_margin, advice) = (statuses(problems, tasks, fall, runs) for fall in (0, MARGIN))
            tied, large = statuses(problems, tasks, MARGIN, runs, ALL_TIE)[1], statuses(problems, tasks, 0.08, runs)[0]
            shares = same == "fail", *(each == "pass" for each in (same, at_margin, advice, tied)), large == "fail"
            print(f"| {problems:,} | {tasks} | {' | '.join(f'{each.mean():.1%}' for each in shares)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
