"""A base model's results are computed once for all of a user's runs."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from commands import tf_train
from tiny import change_tensors, make_adapter, sums, write_rows

from tf_train.evaluation.base_cache import BaseCache
from tf_train.results.schema import OUTCOMES, STORES

KEYS = ["model=base", "checkpoints=saved", "eval.limit=3", "eval.max_tokens=3", "eval.samples=2"]


@pytest.fixture
def base_requests(model, tmp_path, monkeypatch, computed):
    """Runs a sweep, and counts what the base model was asked."""
    monkeypatch.chdir(tmp_path)
    make_adapter(Path("saved/checkpoint-2"), shutil.copytree(model, tmp_path / "base"), seed=2)
    write_rows(Path("sums.jsonl"), sums([(1, 2), (3, 4), (5, 6), (7, 8)]))

    def sweep(out, *keys):
        computed.clear()
        tf_train("eval", *KEYS, "tasks=[sums.jsonl]", f"out={out}", *keys)
        return sum(len(job.requests) for job in computed if job.checkpoint.step == 0)

    return sweep


def cache():
    return Path(os.environ["TF_TRAIN_CACHE"], "base_results")


def stored(out):
    tables = {each.folder: pd.read_parquet(Path(out, each.folder)) for each in STORES}
    return {
        name: own.sort_values(["task", "step", "problem_id", "sample"], ignore_index=True)
        for name, own in tables.items()
    }


def test_another_run_takes_every_kind_of_result_and_is_whole_without_the_cache(base_requests, computed):
    keys = "tasks=[sums.jsonl,drift]", "eval.per_task.sums.likelihood=true"
    assert (base_requests("one", *keys), base_requests("two", *keys)) == (3 * 2 + 3 + 3 * 3, 0)
    assert stat.S_IMODE(cache().stat().st_mode) == 0o700
    shutil.rmtree(cache())
    assert (base_requests("two", *keys), computed) == (0, [])
    for ours, theirs in zip(stored("two").values(), stored("one").values(), strict=True):
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)


def test_only_what_it_lacks_is_computed_and_a_run_has_its_own_grades(base_requests):
    base_requests("one")
    write_rows(Path("renamed.jsonl"), [row | {"answer": "0"} for row in sums([(1, 2), (3, 4), (5, 6), (7, 8)])])
    assert base_requests("two", "tasks=[renamed.jsonl]", "eval.limit=4") == 2
    assert set(pd.read_parquet("two/outcomes")[["task", "reference"]].itertuples(index=False)) == {("renamed", "0")}


@pytest.mark.parametrize("key", ["seed=1", "eval.dtype=bfloat16", "eval.system_prompt=Hi", "eval.cache_gb=0"])
def test_another_protocol_takes_nothing(base_requests, key):
    assert base_requests("one") == base_requests("two", key) == 6


def test_other_weights_at_the_same_path_take_nothing(base_requests):
    base_requests("one")
    change_tensors(Path("base"), lambda own: own | {"model.norm.weight": -own["model.norm.weight"]})
    assert base_requests("two") == 6


def test_a_damaged_file_is_computed_again(base_requests):
    base_requests("one")
    for path in cache().rglob("*.parquet"):
        path.write_bytes(b"cut short")
    assert (base_requests("two"), base_requests("three")) == (6, 0)


def row(protocol, number=0):
    return {"step": 0, "protocol": protocol, "sample": number, "response": os.urandom(20_000).hex()}


def read(own, protocol):
    return [each for rows in own.rows(OUTCOMES, [protocol], ["sample"], lambda _: True) for each in rows]


def test_what_was_used_longest_ago_makes_room(tmp_path):
    own = BaseCache(tmp_path, "model", most_bytes=80_000)
    for age, protocol in enumerate("abc"):
        own.add(OUTCOMES, [row(protocol)])
        os.utime(own._entry(protocol), (age, age))
    read(own, "a")
    (tmp_path / "notes").mkdir()
    own.make_room()
    assert [len(read(own, protocol)) for protocol in "abc"] == [1, 0, 1]
    assert (tmp_path / "notes").exists()


def test_commands_that_write_read_and_make_room_at_once_get_only_whole_rows(tmp_path):
    def command(number):
        own = BaseCache(tmp_path, "model", most_bytes=100_000)
        own.add(OUTCOMES, [row("a", number)])
        found = read(own, "a")
        own.make_room()
        return found

    with ThreadPoolExecutor(4) as threads:
        assert {len(each["response"]) for found in threads.map(command, range(60)) for each in found} == {40_000}
