"""The limit is on the unpacked size. It is lowered here to 1 MiB, and each file is far smaller than that on disk."""

import json
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from importing import read

from tf_train import UserError
from tf_train.data import size_limit
from tf_train.data.folders import stream_data
from tf_train.data.sources import split_files
from tf_train.importers.lighteval import read_details

ROW = {"question": "x" * 1000, "answer": "1", "step": 0, "problem_id": "a", "correct": 1}
PAST = "past the limit of .* unpacked"


@pytest.fixture(autouse=True)
def low_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(size_limit, "MAX_BYTES", 1 << 20)


def write(name, rows):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([ROW] * rows), path, row_group_size=300)
        return path
    as_csv = [",".join(ROW), *[",".join(map(str, ROW.values()))] * rows]
    with pa.output_stream(path) as file:
        file.write("\n".join(as_csv if ".csv" in name else [json.dumps(ROW)] * rows).encode())
    return path


def count(path, **options):
    return len(list(stream_data(path, ROW, ["test"], **options)))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.jsonl.gz", "t.jsonl.zst", "t.parquet"])
def test_tasks_and_imports_have_the_limit_and_training_data_has_none(name):
    assert count(write(name, 900)) == 900
    path = write(name, 1100)
    assert path.stat().st_size < 100_000
    with pytest.raises(UserError, match=PAST):
        count(path)
    with pytest.raises(UserError, match=PAST):
        read(path)
    assert count(path, any_size=True) == 1100


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_shards_count_together(suffix):
    for number in range(2):
        write(f"set/test-{number}-of-2.{suffix}", 600)
    with pytest.raises(UserError, match=f"set is {PAST}"):
        count(Path("set"))
    with pytest.raises(UserError, match=f"set is {PAST}"):
        split_files(Path("set"), "test")


def test_nested_texts_count_each_time_that_they_stand():
    rows = [{"doc": {"query": "q", "choices": ["x" * 1000]}, "metric": {"acc": 1}}] * 1100
    pq.write_table(pa.Table.from_pylist(rows), "details.parquet", row_group_size=300)
    with pytest.raises(UserError, match=PAST):
        read_details(Path("details.parquet"), "acc")


def test_an_inspect_log_has_the_limit():
    with zipfile.ZipFile("log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", " " * (2 << 20) + "{}")
    with pytest.raises(UserError, match=f"^log.eval is {PAST}"):
        read("log.eval")
