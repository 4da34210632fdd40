"""Run folders that earlier releases wrote. `format_1` is from commit 118ab3c, without its logs and optimiser state."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import tf_train

from tf_train import load_outcomes
from tf_train.evaluation.history import default_engine
from tf_train.run_folder.folder import RunFolder


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def test_it_opens_whole_and_reports_the_same(stored, capsys):
    tables = {name: pd.read_csv(stored / "report" / name) for name in ("accuracy.csv", "forgetting.csv")}
    assert load_outcomes(stored).groupby("task").size().to_dict() == {"pick": 12, "sums": 24}
    assert load_outcomes(stored).written_answer.equals(load_outcomes(stored).answer)
    tf_train("report", "out=run")
    for name, table in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(stored / "report" / name)[table.columns], table)
    tf_train("status", "out=run")
    assert capsys.readouterr().out.count(": done") == 3


def test_it_goes_on_with_nothing_computed_again(stored, computed):
    before, keys = load_outcomes(stored), ["out=run", "model=model", "tasks=[sums.jsonl,pick.jsonl]"]
    keys += ["eval.top_p=0.9", "eval.max_tokens=6"]
    tf_train("eval", *keys, "eval.samples=2")
    same = ["step", "response", "seed", "weights"]
    pd.testing.assert_frame_equal(load_outcomes(stored)[same], before[same])
    for folder in ("outcomes", "superseded"):
        assert {tuple(pd.read_parquet(path)) for path in (stored / folder).iterdir()} == {tuple(before)}
    tf_train("eval", *keys, "eval.samples=3")
    assert sum(len(job.requests) for job in computed) == 3 * 4
    assert default_engine(RunFolder(stored).record()) == "transformers", "on GPUs too"
