import pandas as pd
from commands import tf_train
from matplotlib.image import imread

from tf_train.results.store import OutcomeStore
from tf_train.run_folder import RunFolder


def stored_run(folder, task):
    run = RunFolder(folder)
    run.update_record({})
    for step, marks in {0: "1100", 5: "0110", 40: "0101"}.items():
        fixed = {"task": task, "step": step, "phase": "sft" if step else "base", "sample": 0, "protocol": "p"}
        rows = [fixed | {"problem_id": str(n), "answer": "A", "correct": mark == "1"} for n, mark in enumerate(marks)]
        OutcomeStore(run).append(rows)
    return run


def test_tables_curve_and_summary(tmp_path, capsys):
    run = stored_run(tmp_path, "quiz")
    tf_train("report", f"out={tmp_path}")
    accuracy = pd.read_csv(run.report / "accuracy.csv")
    assert list(accuracy.columns[:6]) == ["task", "step", "phase", "accuracy", "low", "high"]
    assert accuracy[["step", "accuracy"]].values.tolist() == [[0, 0.5], [5, 0.5], [40, 0.5]]
    (row,) = pd.read_csv(run.report / "forgetting.csv").itertuples()
    assert (row.final, row.ever_correct, row.temporal_forgetting, row.lost) == (0.5, 0.75, 0.25, 0.25)
    assert imread(run.report / "accuracy.png").std() > 0
    assert "quiz 4 2 50.0% 50.0% 25.0% 25.0% 75.0% 25.0%" in " ".join(capsys.readouterr().out.split())


def test_a_name_stays_text_everywhere(tmp_path, capsys):
    run = stored_run(tmp_path, "=[/b]$\\x$\x1b[2J")
    tf_train("report", f"out={tmp_path}")
    assert "=[/b]$\\x$\\x1b[2J" in capsys.readouterr().out
    assert pd.read_csv(run.report / "forgetting.csv").task[0].startswith("'=")


def test_nothing_to_report(tmp_path, refused):
    assert "no run here" in refused("report", f"out={tmp_path}")
    RunFolder(tmp_path).update_record({})
    assert "no outcomes yet" in refused("report", f"out={tmp_path}")
