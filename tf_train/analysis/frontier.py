"""Every checkpoint of several runs by its gain and its loss, and the one to ship."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tf_train.analysis.changes import RunChanges
from tf_train.analysis.grid import joined
from tf_train.analysis.uncertainty import mean_interval, promised_gain

COLUMNS = ["run", "step", "gain", "gain_low", "gain_high", "on_frontier"]
GAIN_TO_KEEP = 0.9


@dataclass(frozen=True)
class Selection:
    """By the places of the candidates."""

    advised: int
    tied: list[int]  # the others that a paired test cannot tell from the highest gain, highest first
    promised: tuple[float, ...]  # the gain on problems that did not choose, and its bounds


def checkpoint_table(runs: Mapping[str, RunChanges]) -> pd.DataFrame:
    """A row for each step but 0, as measured. `loss` is the sharpest measure that the runs have."""
    table = joined(_checkpoints(name, run) for name, run in runs.items())
    if table.empty:
        return pd.DataFrame(columns=COLUMNS)
    table["on_frontier"] = on_frontier(table["gain"].to_numpy(), table["loss"].fillna(0).to_numpy())
    return table[[*COLUMNS, *table.columns.drop(COLUMNS)]]


def _checkpoints(name: str, run: RunChanges) -> pd.DataFrame:
    columns: dict[str, object] = {"run": name, "step": run.steps, "gain": run.gain.means}
    columns |= dict(zip(("gain_low", "gain_high"), run.gain.bounds, strict=True))
    losses = {measure: run.loss(measure) for measure in run.measures}
    sharpest = next(iter(losses.values()), [np.nan] * 3)
    for measure, estimates in ({"loss": sharpest} | losses).items():
        columns |= dict(zip((measure, f"{measure}_low", f"{measure}_high"), estimates, strict=True))
    columns["ruled_out_for"] = list(map(run.checks.failure, run.steps))
    columns |= {f"{measure}:{task}": changes.means for (measure, task), changes in run.losses.items()}
    return pd.DataFrame(columns).iloc[1:]


def on_frontier(gains: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Where no other checkpoint, nor the base, is as good in both and better in one."""
    gains, losses = np.append(gains, 0).round(12), np.append(losses, 0).round(12)
    as_good = (gains >= gains[:, None]) & (losses <= losses[:, None])
    return (as_good & ~as_good.T).sum(1)[:-1] == 0


def choose(gains: np.ndarray, losses: np.ndarray, padding: float) -> Selection:
    """`gains` is problems by candidates. The losses are measured on other tasks, so they hold in every fold."""
    advised, tied = _pick(gains, losses, padding)
    others = [int(place) for place in np.argsort(-gains.mean(0), kind="stable") if tied[place] and place != advised]
    return Selection(advised, others, promised_gain(gains, lambda some: _pick(some, losses, padding)[0], padding))


def _pick(gains: np.ndarray, losses: np.ndarray, padding: float) -> tuple[int, np.ndarray]:
    means = gains.mean(0).round(12)
    best = int(means.argmax())
    tied = ~(mean_interval(gains[:, [best]] - gains, padding)[1] > 0)
    # On a few problems nearly everything ties, and the least loss would always be that of learning least.
    close = np.flatnonzero(tied & (means >= min(means[best], GAIN_TO_KEEP * means[best] - 1e-12)))
    return int(close[np.lexsort([-means[close], losses[close].round(12)])[0]]), tied
