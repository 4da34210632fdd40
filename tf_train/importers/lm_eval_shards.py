"""Several of lm-eval's logs of one task and step. Other problems add up, and a problem scored again is replaced."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.errors import UserError
from tf_train.importers.task_results import added_up, is_whole, score_of


@dataclass(frozen=True)
class Log:
    path: Path  # of the results file
    settings: Mapping[str, Any]
    score: dict[str, Any]
    samples: pd.DataFrame | None = None
    doubt: str | None = None  # why the samples cannot stand for the score

    @property
    def whole_samples(self) -> pd.DataFrame | None:
        """With --samples, some versions give the whole task's size as the number scored, so that says nothing."""
        is_usable = self.samples is not None and not self.doubt and is_whole(self.samples, self.score["accuracy"], None)
        return self.samples if is_usable else None

    def check_alike(self, other: "Log") -> None:
        ours, theirs = self.settings, other.settings
        if differing := sorted(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)):
            raise UserError(
                f"{self.path} and {other.path} ask {self.score['task']} with another {' and '.join(differing)}, "
                "and results under different protocols are never mixed. Import them into separate runs."
            )


Logs = dict[tuple[str, int], list[Log]]  # by task and step, oldest first


def add_up_shards(logs: Logs, groups: Collection[str], notes: list[str]) -> dict[tuple[str, int], Log]:
    renumbered = {task for (task, _), own in logs.items() if any(_reuse_ids(*pair) for pair in combinations(own, 2))}
    merged, repeated, unlogged = {}, [], list[tuple[str, int]]()
    for (task, step), own in sorted(logs.items()):
        log, *later = map(_with_hashes_as_ids, own) if task in renumbered else own
        for newer in later:
            ours, theirs = log.whole_samples, newer.whole_samples
            if ours is None or theirs is None:
                unlogged += [] if task in groups else [(task, step)]
                log = newer
                continue
            if is_rerun := ours["problem_id"].isin(theirs["problem_id"]).any():
                repeated.append((task, step))
            else:
                newer.check_alike(log)
            samples = added_up(ours, theirs)
            is_superseded = is_rerun and (log.settings != newer.settings or _data_changed(ours, theirs))
            if len(samples) > len(theirs) and not is_superseded:
                log = replace(newer, samples=samples, score=newer.score | score_of(samples))
            else:
                log = newer
        merged[task, step] = log
    for task, step in (unlogged or repeated)[:1]:
        shards = " Shards of a task add up only where --log_samples has listed their problems." if unlogged else ""
        notes.append(f"{task} is scored twice at step {step}. Wherever that is so, the newer counts.{shards}")
    return merged


def pool_sharded_groups(
    scores: Sequence[dict[str, Any]], groups: Mapping[str, list[str]], logs: Logs
) -> list[dict[str, Any]]:
    """lm-eval's score of a group is that of one shard."""
    by_key = {(each["task"], each["step"]): each for each in scores}
    for (group, step), score in by_key.items():
        members = [by_key[task, step] for task in groups.get(group, ()) if (task, step) in by_key]
        has_shards = any(each is not logs[each["task"], step][-1].score for each in members)
        if has_shards and all(each["problems"] for each in members):
            right = sum(each["accuracy"] * each["problems"] for each in members)
            by_key[group, step] = score | {"accuracy": right / sum(e["problems"] for e in members), "stderr": None}
    return list(by_key.values())


def _reuse_ids(one: Log, other: Log) -> bool:
    """Shards that were cut from the data set's file each number their problems from 0."""
    ours, theirs = one.whole_samples, other.whole_samples
    if ours is None or theirs is None or one.settings != other.settings:
        return False
    if ours["doc_hash"].isna().any() or theirs["doc_hash"].isna().any():
        return False
    pairs = ours.merge(theirs, on="problem_id")
    differ = (pairs["doc_hash_x"] != pairs["doc_hash_y"]) & (pairs["question_x"] != pairs["question_y"])
    return bool(differ.mean() > 0.5)  # with fewer, the data was corrected


def _with_hashes_as_ids(log: Log) -> Log:
    if log.samples is None or log.samples.empty or log.samples["doc_hash"].isna().any():
        return log
    hashes = log.samples["doc_hash"].str[:16]
    copies = hashes.groupby(hashes).cumcount()
    ids = hashes.mask(copies > 0, hashes + "#" + (copies + 1).astype(str))
    return replace(log, samples=log.samples.assign(problem_id=ids))


def _data_changed(older: pd.DataFrame, newer: pd.DataFrame) -> bool:
    return bool((pd.concat([older, newer]).groupby("problem_id")["doc_hash"].nunique() > 1).any())
