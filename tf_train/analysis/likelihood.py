"""Bits per byte and log-rank at each checkpoint, against the base model's. The document is the unit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.uncertainty import LEVEL, Estimate, allowing_for_looks, holm, interval_level, ratio_of_sums
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.protocol import stored_protocol

COLUMNS = ["task", "step", "bits_per_byte", "log_rank", "change", "low", "high", "verdict"]
# Scaling the logits leaves every rank as it is, but for ties that rounding makes or breaks.
_RANK_ROUNDING, _RANK_ROUNDING_A_NAT = 0.001, 0.05
# Where a model has really lost something, its log-rank rises by about as much as its loss in nats.
_RANK_RISE_OF_A_LOSS = 0.5
# How far rounding alone may move a task's mean loss or log-rank, in nats a token: see benchmarks/rounding_noise.py.
_ROUNDING = {"bfloat16": 0.01, "float16": 0.002}


@dataclass(frozen=True, eq=False)
class ScoredTexts:
    """One task's texts, at the steps that have all of the base's. Arrays are texts by steps."""

    task: str
    ids: np.ndarray
    steps: np.ndarray
    phases: list[str]
    kinds: list[str]
    nats: np.ndarray
    first_nats: np.ndarray
    log_ranks: np.ndarray  # summed over a text's tokens
    tokens: np.ndarray
    sizes: np.ndarray  # bytes, for each text
    texts: np.ndarray
    protocol: str = ""
    contents: Sequence[str] = ()  # a fingerprint of each text
    is_partial: bool = False  # a random part of the task, whose size depended on the results
    dtype: str = "float32"  # in which it was scored

    @property
    def rounding(self) -> float:
        """Where the model is sure of a text, rounding moves its loss less: below one nat a token, in proportion."""
        return _ROUNDING.get(self.dtype, 0.0) * min(1.0, float(self.nats[:, 0].sum() / self.tokens[:, 0].sum()))

    @property
    def has_base(self) -> bool:
        return bool(self.steps[0] == 0)


def whole_steps(rows: pd.DataFrame) -> pd.DataFrame:
    """A step that is still being scored is left out. Of one whose checkpoint is gone, the texts that it has count."""
    counts = rows.groupby("step").size()
    rows = rows[rows["step"].isin(counts.index[2 * counts > counts.max()])]
    return rows[rows.groupby("problem_id")["step"].transform("size") == rows["step"].nunique()]


def scored_texts(stored: pd.DataFrame, run: RunFolder) -> Iterator[ScoredTexts]:
    for task, own in stored.groupby("task"):
        if (rows := whole_steps(own)).empty:
            continue
        rows = rows.assign(log_ranks=rows["log_rank"] * rows["tokens"])
        wide = rows.pivot(
            index="problem_id", columns="step", values=["log_prob", "first_log_prob", "log_ranks", "tokens"]
        )
        by_step, by_text = rows.groupby("step").first(), rows.groupby("problem_id").first()
        protocols = sorted(rows["protocol"].dropna().unique())
        yield ScoredTexts(
            task=str(task),
            ids=wide.index.to_numpy(),
            steps=by_step.index.to_numpy(),
            phases=by_step["phase"].tolist(),
            kinds=by_step["kind"].tolist(),
            nats=-wide["log_prob"].to_numpy(float),
            first_nats=-wide["first_log_prob"].to_numpy(float),
            log_ranks=wide["log_ranks"].to_numpy(float),
            tokens=wide["tokens"].to_numpy(float),
            sizes=by_text["bytes"].to_numpy(float),
            texts=by_text["text"].to_numpy(),
            protocol="+".join(protocols),
            contents=by_text["problem_content"].fillna("").tolist(),
            dtype=stored_protocol(run, protocols[0]).get("dtype", "float32") if protocols else "float32",
        )


def likelihood_table(tasks: list[ScoredTexts], margin: float) -> pd.DataFrame:
    """`margin` is a share of the base's bits per byte."""
    table = pd.DataFrame([row for task in tasks for row in _rows(task)])
    if table.empty:
        return pd.DataFrame(columns=COLUMNS)
    for name in ("p_value", "rank_p_value"):
        table[name] = table.dropna(subset=name).groupby("step")[name].transform(holm)
    table["verdict"] = [_verdict(row, margin) for row in table.itertuples()]
    return table[[*COLUMNS, *table.columns.drop(COLUMNS)]]


def _rows(task: ScoredTexts) -> Iterator[dict[str, object]]:
    bits, size = task.nats / math.log(2), task.sizes.sum()
    bits_per_byte = bits.sum(0) / size
    mean_ranks = task.log_ranks / task.tokens  # a base that lacks an added token reads more tokens
    for place, tokens in enumerate(task.tokens.T):
        if not task.has_base:
            change = rank = Estimate(math.nan, math.nan, math.nan, math.nan)
        elif not place:
            change = rank = Estimate(0.0, 0.0, 0.0, 1.0)
        else:
            rounding_in_bits = task.rounding / math.log(2) * tokens.sum() / size
            change = _estimate(bits[:, place] - bits[:, 0], task.sizes, task.is_partial, rounding_in_bits)
            change = change._replace(low=max(change.low, -bits_per_byte[0]))  # no text takes fewer than 0 bits
            rank = _estimate((mean_ranks[:, place] - mean_ranks[:, 0]) * tokens, tokens, task.is_partial, task.rounding)
        yield {
            "task": task.task,
            "step": task.steps[place],
            "bits_per_byte": bits_per_byte[place],
            "log_rank": task.log_ranks[:, place].sum() / tokens.sum(),
            **dict(zip(("change", "low", "high", "p_value"), change, strict=True)),
            **dict(zip(("rank_change", "rank_low", "rank_high", "rank_p_value"), rank, strict=True)),
            "relative_change": change.value / bits_per_byte[0] if bits_per_byte[0] else math.nan,
            "nats_change": change.value * math.log(2) * size / tokens.sum(),
            "phase": task.phases[place],
            "kind": task.kinds[place],
            "texts": len(task.ids),
            "tokens": int(tokens.sum()),
            "confidence": 1 - interval_level(task.is_partial),
        }


def _estimate(above: np.ndarray, below: np.ndarray, is_partial: bool, rounding: float) -> Estimate:
    found = ratio_of_sums(above, below, interval_level(is_partial), rounding)
    return found._replace(p_value=allowing_for_looks(found.p_value, is_partial))


def _verdict(row: Any, margin: float) -> str | None:
    change, nats = row.change, abs(row.nats_change)
    if math.isnan(change):
        return None
    rounding = max(_RANK_ROUNDING, _RANK_ROUNDING_A_NAT * nats)
    ranks_rose = row.rank_p_value < LEVEL and row.rank_change > rounding
    if row.p_value < LEVEL and change < 0:
        return "recalibrated" if ranks_rose else "better"
    if row.p_value < LEVEL and ranks_rose:
        return "worse"
    # Too few texts to show a rise of the ranks are no evidence that they stayed.
    if row.p_value < LEVEL and row.rank_high < _RANK_RISE_OF_A_LOSS * nats:
        return "recalibrated"
    room = margin * (row.bits_per_byte - change)
    return "stable" if -room <= row.low and row.high <= room else "inconclusive"
