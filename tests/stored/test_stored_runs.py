"""Run folders that earlier releases wrote: format 1 at commit 118ab3c, and format 2 at commit eca335e."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from commands import snapshot, tf_train
from released import COMMANDS, copy_released

from tf_train import load_outcomes


@pytest.fixture
def stored(tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
    return lambda version: copy_released(version, tmp_path)


@pytest.mark.parametrize(
    ("version", "name", "outcomes"),
    [
        (1, "run", {"pick": 12, "sums": 24}),
        (2, "run", {"pick": 16, "sums": 32}),
        (2, "sweep", {"pick": 12}),
        (2, "imported", {"quiz": 60}),
    ],
)
def test_it_opens_whole_and_reports_the_same(stored, capsys, version, name, outcomes):
    run = stored(version) / name
    tables = {path: pd.read_csv(path) for path in run.glob("report/*.csv")}
    assert load_outcomes(run).groupby("task").size().to_dict() == outcomes
    for path in tables:
        path.unlink()
    tf_train("report", f"out={name}")
    for path, table in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(path)[table.columns], table, obj=path.name)
    capsys.readouterr()
    tf_train("status", f"out={name}")
    assert ("Imported from" if name == "imported" else "Evaluation: done") in capsys.readouterr().out


def test_format_1_goes_on_with_nothing_computed_again(stored, computed):
    run = stored(1) / "run"
    before = load_outcomes(run)
    assert before.written_answer.equals(before.answer)
    tf_train("train", "out=run")
    tf_train("eval", "out=run")
    same = ["step", "response", "seed", "weights"]
    pd.testing.assert_frame_equal(load_outcomes(run)[same], before[same])
    for folder in ("outcomes", "superseded"):
        assert {tuple(pd.read_parquet(path)) for path in (run / folder).iterdir()} == {tuple(before)}
    tf_train("eval", "out=run", "eval.samples=3")
    assert sum(len(job.requests) for job in computed) == 3 * 4


def test_format_2_goes_on_with_nothing_computed_again(stored, computed):
    folder = stored(2)
    # Newer rules grade the generated answers again, which rewrites the files of "run" alone.
    before = load_outcomes(folder / "run").drop(columns=["grader", "answer"])
    files = {path: content for path, content in snapshot(folder).items() if folder / "run" not in path.parents}
    responses = {path: content for path, content in files.items() if path.parent.name == "outcomes"}
    keys = {path: yaml.safe_load(path.read_text()).keys() for path in folder.glob("*/config.yaml")}
    for command in [*COMMANDS, ["eval", "out=run"], ["eval", "out=sweep"], ["grade", "out=run"]]:
        tf_train(*command)
    assert computed == []
    pd.testing.assert_frame_equal(load_outcomes(folder / "run")[before.columns], before)
    assert [path for path, content in responses.items() if path.read_bytes() != content] == []
    assert [path for path, had in keys.items() if had - yaml.safe_load(path.read_text()).keys()] == []
    tf_train("eval", "out=run", "eval.samples=3")
    assert sum(len(job.requests) for job in computed) == 4 * 4


def test_a_new_run_has_every_key_of_the_released_state_file(stored):
    stored(2)
    tf_train(*COMMANDS[1], "out=new")
    old, new = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("sweep", "new"))
    for part in (lambda each: each, lambda each: each["eval"], lambda each: each["sweep"]):
        assert part(old).keys() <= part(new).keys()
    assert (new["evaluated"], new["base"]) == (old["evaluated"], old["base"])
