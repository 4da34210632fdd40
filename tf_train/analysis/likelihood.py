"""Bits per byte and log-rank at each checkpoint, against the base model's. The document is the unit."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import pandas as pd

from tf_train.analysis.change import GAINED, HELD, LOST, RECALIBRATED, TOO_CLOSE, Change
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import FIRST_TOKEN_KL, KL, LIKELIHOOD, LOG_RANK, Series
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.protocol import stored_protocol

COLUMNS = ["task", "step", "bits_per_byte", "log_rank", "change", "low", "high", "verdict"]
_VERDICTS = {GAINED: "better", LOST: "worse", RECALIBRATED: "recalibrated", HELD: "stable", TOO_CLOSE: "inconclusive"}
# How far rounding alone may move a task's mean loss or log-rank, in nats a token: see benchmarks/rounding_noise.py.
_ROUNDING = {"bfloat16": 0.01, "float16": 0.002}
# As a multiple of that. First tokens follow the same template, so they round alike.
_FIRST_TOKEN_ROUNDING = 5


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

    def without(self, ids: Collection[str]) -> "ScoredTexts":
        kept = ~pd.Index(self.ids).isin(ids)
        arrays = ("ids", "nats", "first_nats", "log_ranks", "tokens", "sizes", "texts")
        contents = [each for each, is_kept in zip(self.contents, kept, strict=False) if is_kept]
        return replace(self, contents=contents, **{name: getattr(self, name)[kept] for name in arrays})

    def likelihood(self) -> Series:
        tokens = self.tokens[:, 0]
        mean_ranks = self.log_ranks / self.tokens  # a base that lacks an added token reads more tokens
        ranks = self._series(LOG_RANK, "log rank", mean_ranks * tokens[:, None], tokens, self.rounding)
        rounding = self.rounding / math.log(2) * tokens.sum() / self.sizes.sum()
        bits = self._series(LIKELIHOOD, "bits per byte", self.nats / math.log(2), self.sizes, rounding)
        return replace(bits, ranks=ranks)

    def kl(self) -> list[Series]:
        """Where the texts are the base model's own samples."""
        nats, first = (each - each[:, :1] for each in (self.nats, self.first_nats))
        first_rounding = _FIRST_TOKEN_ROUNDING * self.rounding
        return [
            self._series(KL, "KL", nats, self.tokens[:, 0], self.rounding),
            self._series(FIRST_TOKEN_KL, "first-token KL", first, np.ones(len(first)), first_rounding),
        ]

    def _series(self, measure: str, metric: str, values: np.ndarray, sizes: np.ndarray, rounding: float) -> Series:
        units = [f"{name} {content}" for name, content in zip_longest(self.ids, self.contents, fillvalue="")]
        series = Series(self.task, measure, metric, self.steps.tolist(), values, sizes, units, self.protocol)
        return replace(series, rounding=rounding, is_partial=self.is_partial)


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
        numbers = ["log_prob", "first_log_prob", "log_ranks", "tokens"]
        wide = rows.pivot(index="problem_id", columns="step", values=numbers)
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


def likelihood_table(run: RunSeries, tasks: Sequence[ScoredTexts]) -> pd.DataFrame:
    rows = [_row(run, task, step) for task in tasks for step in task.steps.tolist()]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=COLUMNS)


def _row(run: RunSeries, task: ScoredTexts, step: int) -> dict[str, object]:
    """The values are on all texts, and the changes on those that do not overlap the training data."""
    series = run.series[task.task, LIKELIHOOD]
    change, place = run.change(series, 0, step), series.place[step]
    ranks, tokens = change.ranks or replace(change, series=series.ranks or series), task.tokens[:, place].sum()
    bits = task.nats[:, place].sum() / math.log(2)
    row = {"task": task.task, "step": step, "bits_per_byte": bits / task.sizes.sum()}
    row |= {"log_rank": task.log_ranks[:, place].sum() / tokens, **change_columns(change)}
    row |= {"verdict": _VERDICTS.get(change.verdict) if step else "stable", **change_columns(ranks, "rank_")}
    row |= {"relative_change": change.change / change.scale, "nats_change": change.nats}
    row |= {"phase": task.phases[place], "kind": task.kinds[place], "texts": len(task.ids), "tokens": int(tokens)}
    return row | {"confidence": change.confidence if step else run.change(series, 0, series.steps[-1]).confidence}


def change_columns(change: Change, prefix: str = "") -> dict[str, float]:
    """For a table with a row for each step, in which the base model's change from itself is certain."""
    certain = {"change": 0.0, "low": 0.0, "high": 0.0, "p_value": 1.0}
    return {prefix + name: getattr(change, name) if change.to_step else value for name, value in certain.items()}
