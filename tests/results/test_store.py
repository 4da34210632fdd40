import pandas as pd
import pyarrow.parquet as pq
import pytest

from tf_train import load_outcomes
from tf_train.errors import UserError
from tf_train.results.schema import SCHEMA, STORES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder

ROW = {"step": 0, "task": "t", "problem_id": "0", "sample": 0}


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path)
    run.save_settings({})
    return run


def test_pandas_sees_every_column_whichever_file_comes_first(run):
    OutcomeStore(run).append([ROW | {"choice_log_probs": [-1.0]}])
    OutcomeStore(run).append([ROW | {"step": 5, "reward": 0.5, "seed": 2**53 - 1}])
    frame = pd.read_parquet(run.outcomes)
    assert list(frame.columns) == SCHEMA.names
    assert (frame.reward.iloc[1], int(frame.seed.iloc[1])) == (0.5, 2**53 - 1)


def test_rows_come_in_the_order_of_their_numbers(run):
    for step in (300, 5, 40):
        OutcomeStore(run).append([ROW | {"step": step, "problem_id": name} for name in ("10", "9")])
    outcomes = load_outcomes(run.path)
    assert (outcomes.step.tolist(), outcomes.problem_id.tolist()) == ([5, 5, 40, 40, 300, 300], ["9", "10"] * 3)


def test_a_write_that_fails_leaves_nothing_to_see(run, monkeypatch):
    OutcomeStore(run).append([ROW])

    def half_written(table, path, **_):
        path.write_bytes(b"PAR1")
        assert len(pd.read_parquet(run.outcomes)) == 1
        raise OSError

    monkeypatch.setattr(pq, "write_table", half_written)
    with pytest.raises(OSError):
        OutcomeStore(run).append([ROW])
    assert len(list(run.outcomes.iterdir())) == 1


def test_a_damaged_file_and_a_newer_format_are_named(run):
    OutcomeStore(run).append([ROW])
    (path,) = run.outcomes.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=f"{path.name} cannot be read"):
        load_outcomes(run.path)
    run.state_file.path.write_text("format_version: 99\n")
    with pytest.raises(UserError, match=r"format version is 99.*Upgrade"):
        load_outcomes(run.path)


@pytest.mark.parametrize("layout", STORES, ids=lambda layout: layout.folder)
def test_a_run_is_known_by_any_one_of_its_stores(tmp_path, layout):
    OutcomeStore(run := RunFolder(tmp_path), layout).append([ROW])
    assert run.is_scored
    assert run.has_lost_its_state
