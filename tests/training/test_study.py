"""A study with a control, then a phase added to it, then a branch."""

import json
import shutil
import time

import pandas as pd
import pytest
import yaml
from commands import metrics, snapshot, tf_train
from tiny import sums, write_rows

from tf_train import load_outcomes
from tf_train.training.run_trainer import RunTrainer

pytestmark = pytest.mark.trainer

STUDY = """\
tasks: [new.jsonl]
train: {lora_rank: 4, lr: 0.01, batch_size: 4, steps: 2, save_every: 1}
eval: {max_tokens: 2}
phases:
  math: {method: sft, data: old.jsonl}
  recovery: {method: sft, data: {new.jsonl: 3, old.jsonl: 1}}
control: [recovery]
"""


def test_a_study_grows(model, tmp_path, monkeypatch, refused, capsys, computed):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "old.jsonl", sums((n, 1) for n in range(4)))
    write_rows(tmp_path / "new.jsonl", sums((n, 2) for n in range(3)))
    (tmp_path / "study.yaml").write_text(STUDY)
    out, keys = tmp_path / "out", ["study=study.yaml", f"model={model}", "out=out"]

    def train_and_wait(study, base, lock, train=RunTrainer.train):
        train(study, base, lock)
        table, deadline = study.run.report / "accuracy.csv", time.monotonic() + 300
        while not (table.exists() and f"new,{study.planned_steps()[-1]}," in table.read_text()):
            assert time.monotonic() < deadline, (study.run.logs / "watch.log").read_text()
            time.sleep(0.1)

    with monkeypatch.context() as patch:
        patch.setattr(RunTrainer, "train", train_and_wait)
        tf_train("run", *keys, "train.loggers=[tensorboard]", "eval.watch=true")
    assert not computed, "every checkpoint was scored by the process that watched"
    assert "step 4 of out " in capsys.readouterr().out.partition("\n")[0], "it is told apart from its control"
    phases = load_outcomes(out).groupby("step").phase.first().to_dict()
    assert phases == {0: "base", 1: "math", 2: "math", 3: "recovery", 4: "recovery"}
    assert load_outcomes(out / "runs/control").groupby("step").phase.first().tolist() == [
        "base",
        "recovery",
        "recovery",
    ]
    assert "loaded step 0" not in (out / "runs/control/logs/eval.log").read_text(), "the base is scored once"
    assert pd.read_csv(out / "report/runs.csv").run.tolist() == [".", "runs/control"]
    assert metrics(out)[2]["loss"] != metrics(out / "runs/control")[0]["loss"], "same rows, from other weights"
    assert next((out / "logs/tensorboard/math").iterdir()).stat().st_size > 500
    overlap = yaml.safe_load((out / "config.yaml").read_text())["overlap"]
    assert [(each["phase"], each["rows"]) for each in overlap] == [("math", 0), ("recovery", 3), ("recovery", 4)]

    saved, log = snapshot(out / "checkpoints"), (out / "logs/train.log").read_bytes()
    tf_train("train", *keys, "phases.mix={method:blend,toward:math,weights:[0.5]}")
    assert saved.items() < snapshot(out / "checkpoints").items()
    assert (out / "logs/train.log").read_bytes() == log
    tf_train("status", "out=out")
    assert "new: 15 of 18 outcomes; left: steps 5" in capsys.readouterr().out
    assert "phases.math.lr was 0.01, and is now 0.02" in refused("train", *keys, "phases.math.lr=0.02")

    branch = ["train", "study=sft", "train.data=new.jsonl", "train.steps=1", "train.batch_size=3", "out=out/runs/more"]
    assert "a branch keeps them" in refused(*branch, "branch_from=out/checkpoints/step_5", "train.lora_rank=4")
    tf_train(*branch, "branch_from=out/checkpoints/step_5")
    assert "it has branch_from=" in refused(*branch, "branch_from=out/checkpoints/step_1")
    shutil.rmtree(out / "checkpoints")
    tf_train(*branch, "branch_from=out/checkpoints/step_5")
    last = out / "runs/more/checkpoints/step_6"
    assert json.loads((last / "checkpoint.json").read_text())["parent"] == 5
    assert json.loads((last / "adapter_config.json").read_text())["r"] == 8
    assert sorted(path.name[5:] for path in last.parent.iterdir()) == list("123456")
