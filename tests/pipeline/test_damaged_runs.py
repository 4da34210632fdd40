"""Runs as they are after a bad copy, and runs that belong to someone else."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from commands import TF_TRAIN, in_namespace, snapshot, tf_train
from released import SCORING, TRAINING

from tf_train import Run, UserError, load_outcomes
from tf_train.run_folder.folder import RunFolder

OUTCOMES = 4 * (4 * 2 + 4)  # the base, two steps and a blend


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_state_file_that_is_cut_anywhere_is_noticed(run):
    tf_train("report", "out=run", "report.budget=4")
    whole = (run / "config.yaml").read_bytes()
    line_ends = [place + 1 for place, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    for length in [0, *line_ends[::7], line_ends[-1], *range(5, len(whole), 307), len(whole) - 1]:
        (run / "config.yaml").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"config\.yaml is damaged"):
            RunFolder(run).stored_settings()


@pytest.mark.parametrize("damage", [cut, Path.unlink])
def test_a_damaged_state_file_is_named_with_its_backup(run, refused, computed, damage):
    tf_train("report", "out=run", "report.budget=4")
    damage(run / "config.yaml")
    assert len(load_outcomes(run)) == len(Run(run).outcomes) == OUTCOMES
    for command in (["report", "out=run"], ["status", "out=run"], ["eval", "out=run"], ["train", *TRAINING]):
        message = refused(*command)
        assert str(run / "config.yaml") in message
    subprocess.run(shlex.split(message.partition("Restore it: ")[2]), check=True)
    tf_train("eval", "out=run")
    assert computed == []


def test_with_no_backup_the_outcomes_still_report_and_a_sweep_writes_the_state_anew(run, refused, computed, capsys):
    accuracy = pd.read_csv(run / "report/accuracy.csv")
    cut(run / "config.yaml")
    assert "move it away" in refused("report", "out=run")
    (run / "config.yaml").unlink()
    tf_train("report", "out=run")
    assert "config.yaml is missing" in capsys.readouterr().err
    pd.testing.assert_frame_equal(pd.read_csv(run / "report/accuracy.csv"), accuracy)
    for command in ("eval", "grade"):
        assert "config.yaml is missing" in refused(command, "out=run")
    assert "branch_from=" in refused("train", *TRAINING)
    tf_train("eval", "out=run", "model=model", *SCORING, "seed=3")
    assert (len(load_outcomes(run)), computed) == (OUTCOMES, [])


def test_damaged_trainer_state_and_protocols_hide_no_results(run, refused, computed, capsys):
    protocols = snapshot(run / "protocols")
    for path in (run / "trainer/state.json", *protocols):
        cut(path)
    assert "state.json is damaged" in refused("train", *TRAINING)
    for command in ("status", "report"):
        tf_train(command, "out=run")
        assert "state.json is damaged" in capsys.readouterr().err
    tf_train("report", "out=sweep", "compare=[run]")
    tf_train("eval", "out=run")
    rewritten = {path: json.loads(text) for path, text in snapshot(run / "protocols").items()}
    assert rewritten == {path: json.loads(text) | {"engine_version": "5.10"} for path, text in protocols.items()}
    assert computed == []
    (run / "trainer/state.json").unlink()
    tf_train("train", *TRAINING)


@pytest.mark.parametrize("name", ["x (1).parquet", "a copy.parquet", f"step_0-{'0' * 32}.parquet"])
def test_a_copied_file_counts_once(run, name, capsys):
    before = pd.read_csv(run / "report/accuracy.csv")
    shutil.copy(max((run / "outcomes").iterdir(), key=lambda path: path.stat().st_size), run / "outcomes" / name)
    tf_train("report", "out=run")
    assert "count once" in capsys.readouterr().err
    assert len(load_outcomes(run)) == OUTCOMES
    pd.testing.assert_frame_equal(pd.read_csv(run / "report/accuracy.csv")[before.columns], before, check_exact=True)


def test_a_read_only_run(run):
    read_only = in_namespace("--mount", f'mount --bind "{run}" "{run}"; mount -o remount,bind,ro "{run}"')
    keys = ["out=run", "sample.prompts=1+1", "sample.k=2", "eval.max_tokens=2"]
    sampled = subprocess.run([*read_only, *TF_TRAIN, "sample", *keys], capture_output=True, text=True)
    assert (sampled.returncode, len(json.loads(sampled.stdout)["responses"])) == (0, 2)
    reported = subprocess.run([*read_only, *TF_TRAIN, "report", "out=run"], capture_output=True, text=True)
    assert reported.returncode == 1
    assert reported.stdout.strip(), "the summary is shown all the same"
    assert "may be read-only, or another user's" in reported.stderr
    assert "Errno" not in reported.stderr


def test_files_follow_the_umask(run):
    before, previous = snapshot(run), os.umask(0o002)
    try:
        tf_train("run", *TRAINING, "phases.more={method:blend,weights:[0.25]}", *SCORING)
    finally:
        os.umask(previous)
    new = snapshot(run).keys() - before.keys()
    assert run / "checkpoints/step_6/adapter_model.safetensors" in new
    # A blend copies its parent's small files with their modes.
    assert {path.stat().st_mode & 0o777 for path in new if path.name != "adapter_config.json"} == {0o664}
