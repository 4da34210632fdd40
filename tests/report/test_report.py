import re

import pandas as pd
import pytest
from commands import tf_train
from matplotlib.image import imread
from tiny import make_run, sums, write_rows

from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.training.run_trainer import RunTrainer


def stored_run(folder, task, protocol="p"):
    run = RunFolder(folder)
    run.save_settings({})
    for step, marks in {0: "1100", 5: "0110", 40: "0101"}.items():
        fixed = {"task": task, "step": step, "phase": "sft" if step else "base", "sample": 0, "protocol": protocol}
        rows = [fixed | {"problem_id": str(n), "answer": "A", "correct": mark == "1"} for n, mark in enumerate(marks)]
        OutcomeStore(run).append(rows)
    return run


def test_tables_curve_and_summary(tmp_path):
    run = stored_run(tmp_path, "quiz")
    tf_train("report", f"out={tmp_path}")
    accuracy = pd.read_csv(run.report / "accuracy.csv")
    assert list(accuracy.columns[:6]) == ["task", "step", "phase", "accuracy", "low", "high"]
    assert accuracy[["step", "accuracy"]].values.tolist() == [[0, 0.5], [5, 0.5], [40, 0.5]]
    (row,) = pd.read_csv(run.report / "forgetting.csv").itertuples()
    assert (row.final, row.ever_correct, row.temporal_forgetting, row.lost) == (0.5, 0.75, 0.25, 0.25)
    assert imread(run.report / "accuracy.png").std() > 0
    assert pd.read_csv(run.report / "summary.csv").verdict.tolist() == ["too close to call"]


def test_a_name_stays_text_everywhere(tmp_path, capsys):
    run = stored_run(tmp_path, "=[/b]$\\x$\x1b[2J")
    tf_train("report", f"out={tmp_path}")
    assert "=[/b]$\\x$\\x1b[2J" in capsys.readouterr().out
    assert pd.read_csv(run.report / "forgetting.csv").task[0].startswith("'=")
    assert "=\\[/b\\]\\$" in (run.report / "forgetting.md").read_text()
    assert "=[/b]$\\x$" in (run.report / "accuracy.svg").read_text()


def test_runs_side_by_side_say_where_their_protocols_differ(tmp_path, capsys):
    for name, temperature in (("a", 0.0), ("b", 0.6)):
        for task in ("quiz", "other"):
            run = stored_run(tmp_path / name, task, protocol=name)
        write_rows(run.protocols / f"{name}.json", [{"dtype": "float32", "decoding": {"temperature": temperature}}])
    tf_train("report", f"out={tmp_path}/a", f"compare=[{run.path}]", "report.target=quiz")
    assert "differs from this run's in temperature" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "a/report/trade_off.csv").retention.tolist() == [1] * 6
    assert (tmp_path / "a/report/trade_off.svg").exists()
    assert not run.report.exists()


@pytest.mark.parametrize(
    ("other_model", "labels"),
    [("b/large", ["small", "small, control", "large"]), ("a/small", ["study", "study, control", "other"])],
)
def test_a_run_is_labelled_by_its_model_where_that_tells_it_apart(other_model, labels, tmp_path):
    for folder, model in {".": "a/small", "runs/control": "a/small", "runs/other": other_model}.items():
        stored_run(tmp_path / "study" / folder, "quiz").save_settings({"model": model})
    tf_train("report", f"out={tmp_path}/study")
    assert re.findall(r">([^<>]+)</text>", (tmp_path / "study/report/runs.svg").read_text())[-4:-1] == labels


def test_results_go_to_tensorboard_and_wandb_by_training_step(tmp_path, monkeypatch, computed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = stored_run(tmp_path, "quiz")
    for loggers in ("tensorboard", "[tensorboard,wandb]"):
        tf_train("report", f"out={tmp_path}", f"report.loggers={loggers}")
    events = EventAccumulator(str(run.logs / "tensorboard/eval.results")).Reload().Scalars("accuracy/quiz")
    assert [(each.step, each.value) for each in events] == [(0, 0.5), (5, 0.5), (40, 0.5)]
    assert b"accuracy/quiz" in next(run.logs.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_nothing_to_report(tmp_path, refused):
    assert "no run here" in refused("report", f"out={tmp_path}")
    RunFolder(tmp_path).save_settings({})
    assert "no outcomes yet" in refused("report", f"out={tmp_path}")


def test_a_scored_run_has_a_report_before_the_next_one_trains(model, tmp_path, monkeypatch, computed):
    reported = []

    def train(study, base, lock):
        reported.append((tmp_path / "out/report/accuracy.csv").exists())
        make_run(study.run.path, model, steps=(1,))

    monkeypatch.setattr(RunTrainer, "train", train)
    data = write_rows(tmp_path / "sums.jsonl", sums([(1, 1), (1, 2)]))
    keys = [f"model={model}", f"train.data={data}", f"tasks=[{data}]", "train.steps=1", "eval.max_tokens=1"]
    tf_train("run", "study=sft", *keys, "control=[sft]", f"out={tmp_path}/out")
    assert reported == [False, True]
