"""An install without the [train] extra, and the quickstart's choice between the two installs."""

import subprocess
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import without_verl
from commands import CHECKOUT, TF_TRAIN, tf_train
from tiny import sums, write_rows
from trainers import stored_scores, write_task


@pytest.fixture
def no_verl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "verl", None)


@pytest.mark.parametrize("command", ["demo", "train study=sft", "run study=grpo", "run study=sft dry_run=true"])
def test_training_is_refused_before_any_download(no_verl, refused, command):
    keys = [] if command == "demo" else ["model=org/absent", "train.data=gsm8k", "tasks=[arc_easy]"]
    assert "run `pip install '.[train]'`" in refused(*command.split(), *keys, "out=out")
    assert not list(Path().iterdir())


def test_a_finished_run_is_scored_and_blended_but_not_trained_further(no_verl, model, computed, refused):
    write_rows(Path("sums.jsonl"), sums([(1, 1), (1, 2)]))
    keys = ["study=sft", f"model={model}", "train.data=sums.jsonl", "train.batch_size=2", "train.lora_rank=4"]
    keys += ["train.save_every=1", "train.verl.sft.optim.weight_decay=0.1", "out=out"]
    with pytest.MonkeyPatch.context() as patch:
        without_verl.install(patch)
        tf_train("train", *keys, "train.steps=2")
    assert "pip install '.[train]'" in refused("train", *keys, "train.steps=3")
    blend = "phases.mix={method:blend,toward:base,weights:[0.5]}"
    tf_train("run", *keys, "train.steps=2", blend, f"tasks=[{write_task(Path())}]")
    assert list(stored_scores("out")) == [0, 1, 2, 3]


@pytest.mark.skipif(bool(find_spec("verl")), reason="needs an install without VERL")
def test_the_doctor_tries_only_a_sweep(tmp_path):
    done = subprocess.run([*TF_TRAIN, "doctor", f"out={tmp_path}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "not tried, since VERL is not installed" in done.stdout
    assert "2 models score differently" in done.stdout


@pytest.mark.parametrize(
    ("installed", "command", "expected"),
    [
        ("", "demo", ".venv"),
        ("", "test -q", ".venv"),
        ("", "doctor", ".venv"),
        ("", "status out=theirs", ".venv-score"),
        (".venv-score", "run study=sft", ".venv"),
        (".venv-score", "doctor", ".venv-score"),
        (".venv-score", "eval out=ours", ".venv-score"),
        (".venv", "eval checkpoints=x out=theirs", ".venv-score"),
        (".venv", "report out=theirs", ".venv"),
        (".venv", "--help", ".venv"),
        (".venv .venv-score", "eval out=ours", ".venv"),
    ],
)
def test_the_quickstart_installs_only_what_a_command_needs(tmp_path, monkeypatch, installed, command, expected):
    spec = spec_from_file_location("quickstart", CHECKOUT / "launch/quickstart.py")
    spec.loader.exec_module(quickstart := module_from_spec(spec))
    monkeypatch.setattr(quickstart, "CHECKOUT", tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("ours/trainer").mkdir(parents=True)
    for name in installed.split():
        Path(name).mkdir()
        Path(name, "installed").touch()
    assert quickstart.environment_for(command.split()) == expected
