"""Run folders that earlier releases wrote: format 1 at commit 118ab3c, and format 2 at commit eca335e."""

from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
import yaml
from commands import tf_train
from released import COMMANDS, copy_released

from tf_train import load_outcomes

same_engine = pytest.mark.skipif(
    not metadata.version("transformers").startswith("5.10."), reason="another version scores a curve again"
)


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
        if (name, path.name) == ("run", "phases.csv"):  # with several samples, a phase's interval is narrower now
            table = table.rename(columns={"low": "widest_low", "high": "widest_high"})
        pd.testing.assert_frame_equal(pd.read_csv(path)[table.columns], table, obj=path.name)
    capsys.readouterr()
    tf_train("status", f"out={name}")
    assert ("Imported from" if name == "imported" else "Evaluation: done") in capsys.readouterr().out


@same_engine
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


@same_engine
def test_format_2_goes_on_with_nothing_computed_again(stored, computed):
    folder = stored(2)
    # Newer rules grade the generated answers again.
    before = {
        name: load_outcomes(folder / name).drop(columns=["grader", "answer"]) for name in ("run", "sweep", "imported")
    }
    keys = {path: yaml.safe_load(path.read_text()).keys() for path in folder.glob("*/config.yaml")}
    for command in [*COMMANDS, ["eval", "out=run"], ["eval", "out=sweep"], ["grade", "out=run"]]:
        tf_train(*command)
    assert computed == []
    for name, outcomes in before.items():
        pd.testing.assert_frame_equal(load_outcomes(folder / name)[outcomes.columns], outcomes)
        assert len({tuple(pd.read_parquet(path)) for path in (folder / name / "outcomes").iterdir()}) == 1
    assert [path for path, had in keys.items() if had - yaml.safe_load(path.read_text()).keys()] == []
    tf_train("eval", "out=run", "eval.samples=3")
    assert sum(len(job.requests) for job in computed) == 4 * 4


@same_engine
def test_a_new_run_has_every_key_of_the_released_state_file(stored):
    stored(2)
    tf_train(*COMMANDS[1], "out=new")
    old, new = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("sweep", "new"))
    for part in (lambda each: each, lambda each: each["eval"], lambda each: each["sweep"]):
        assert part(old).keys() <= part(new).keys()
    assert (new["evaluated"]["pick"] | old["evaluated"]["pick"], new["base"]) == (new["evaluated"]["pick"], old["base"])
