"""Run folders that earlier releases wrote: format 1 at commit 118ab3c, 2 at eca335e, and 3 at 0f69931."""

import shutil
from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
import yaml
from commands import snapshot, tf_train
from released import COMMANDS, COMMANDS_3, copy_released

from tf_train import Run, load_outcomes
from tf_train.run_folder.folder import RunFolder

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
        written = pd.read_csv(path)[table.columns]
        measured = {"ship": ["target", "margin"], "phases": ["task", "phase", "before", "after", "lost", "gained"]}
        same = measured.get(path.stem, table.columns)
        pd.testing.assert_frame_equal(written[same], table[same], obj=path.name)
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


MEASURED = {
    "accuracy": ["task", "step", "accuracy"],
    "likelihood": ["task", "step", "bits_per_byte", "log_rank"],
    "drift": ["task", "step", "kl", "first_token_kl"],
    **dict.fromkeys(["problems", "temporal_sampling", "transitions"]),
}


def test_format_3_opens_whole_and_measures_the_same(stored):
    folder = stored(3)
    before, run = snapshot(folder), Run("run")
    assert run.outcomes.groupby("task").size().to_dict() == {"holdout": 20, "sums": 80}
    assert (list(run.checkpoints), len(run.metrics), len(Run("run/runs/low_lr").outcomes)) == ([2, 4, 5], 4, 75)
    assert run.answer and Run("imported").table("accuracy").accuracy.tolist() == [0.8, 0.4]
    assert snapshot(folder) == before
    tables = {name: pd.read_csv(f"run/report/{name}.csv") for name in MEASURED}
    shutil.rmtree("run/report")
    tf_train("report", "out=run")
    for name, table in tables.items():
        columns = MEASURED[name] or table.columns
        pd.testing.assert_frame_equal(pd.read_csv(f"run/report/{name}.csv")[columns], table[columns], obj=name)


@same_engine
def test_format_3_goes_on_with_nothing_computed_again(stored, computed, trained):
    folder = stored(3)
    kept = {path: content for path, content in snapshot(folder).items() if path.suffix in (".safetensors", ".jsonl")}
    responses = load_outcomes("run").response
    for command in [*COMMANDS_3, ["run", "out=run"], ["eval", "out=run"], ["grade", "out=run"], ["status", "out=run"]]:
        tf_train(*command)
    assert (computed, trained) == ([], [])
    assert kept.items() <= snapshot(folder).items()
    assert load_outcomes("run").response.equals(responses)


def test_format_3_resumes_on_the_rows_that_it_began_with(stored, trained):
    folder = stored(3)
    held_out = (folder / "run/holdout/holdout.jsonl").read_text()
    for name in ("checkpoints/step_5", "runs/low_lr/checkpoints", "runs/low_lr/trainer"):
        shutil.rmtree(folder / "run" / name)
    tf_train("train", "out=run")
    assert [(Path(job.out).name, job.resume_step) for job in trained] == [("low_lr", 0)]
    assert (list(Run("run").checkpoints), list(Run("run/runs/low_lr").checkpoints)) == ([2, 4, 5], [2, 4])
    assert [RunFolder(run).state.training.trained[0].rows for run in ("run", "run/runs/low_lr")] == [21, 21]
    assert (folder / "run/holdout/holdout.jsonl").read_text() == held_out


@pytest.mark.parametrize(("version", "keys"), [(1, []), (2, []), (3, []), (3, ["export.run=low_lr"])])
def test_a_checkpoint_is_exported(stored, version, keys):
    stored(version)
    tf_train("export", "out=run", "export.step=4", "export.to=exported", *keys)
    assert {"model.safetensors", "README.md"} <= {path.name for path in Path("exported").iterdir()}


def test_overlap_that_names_no_problems_does_not_read_as_none(stored):
    overlap = RunFolder(stored(1) / "run").state.training.overlap
    assert [(each.task, each.problems, each.problem_ids) for each in overlap] == [("sums", 4, []), ("pick", 0, [])]


def test_a_format_2_import_still_knows_its_source(stored):
    folder = stored(2)
    table = pd.read_csv("results.csv")
    table[table.step != 50].to_csv("results.csv", index=False)
    tf_train(*COMMANDS[2])
    assert set(load_outcomes(folder / "imported").step) == {0, 100}
