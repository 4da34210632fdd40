"""Continual learning's measures, against hand calculation and published runs."""

import pandas as pd
import pytest
from commands import tf_train
from importing import stored

from tf_train import Run

MEASURES = ["average_accuracy", "backward_transfer", "forgetting"]


@pytest.mark.parametrize("per_problem", [False, True])
def test_by_hand(tmp_path, per_problem):
    """Task a rises after its own phase, so its forgetting counts from there. No phase trains on other."""
    right = {"a": [1, 8, 9, 5], "b": [1, 9, 6, 4], "c": [0, 1, 1, 7], "other": [5, 5, 5, 0]}
    phases = ["base", "first", "second", "third"]
    rows = pd.DataFrame(
        {"task": task, "step": step, "phase": phases[step], "problem_id": n, "correct": n < count}
        for task, own in right.items()
        for step, count in enumerate(own)
        for n in range(10)
    )
    if not per_problem:
        rows = rows.groupby(["task", "step", "phase"], as_index=False).agg(accuracy=("correct", "mean"))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    stored(tmp_path / "rows.csv", tmp_path / "run")
    run = Run(tmp_path / "run", report={"trained_on": {"first": "a", "second": "b", "third": "c"}})
    assert run.table("continual").loc[0, MEASURES].tolist() == pytest.approx([1.6 / 3, -0.25, 0.3])
    assert run.table("phases").phase.unique().tolist() == phases[1:]
    assert run.figure("continual").axes[0].images[0].get_array()[-1].tolist() == [0.5, 0.4, 0.7, 0]


def test_o_lora(real_data, tmp_path, capsys, computed):
    folder = real_data / "checkpoint_runs/olora_t5_sequential"
    names = ["long_seqlora", "long_olora", "order1_seqft", "order1_seqlora"]
    for name in names:
        stored(folder / f"{name}.csv", tmp_path / name)
    tf_train("report", f"out={tmp_path / names[0]}", f"compare=[{','.join(str(tmp_path / n) for n in names[1:])}]")
    table = pd.read_csv(tmp_path / names[0] / "report/continual.csv").set_index("name")
    assert table.average_accuracy[:2].tolist() == pytest.approx([0.320, 0.722], abs=5e-4)
    assert table.backward_transfer[:3].tolist() == pytest.approx([-0.480, -0.007, -0.145], abs=5e-4)
    last = pd.read_csv(folder / "order1_seqlora.csv").query("step == 4").accuracy
    assert table.loc["order1_seqlora", ["average_accuracy", "tasks_without_phase"]].tolist() == [
        pytest.approx(last.mean()),
        "yahoo",
    ]
    said = capsys.readouterr().out
    assert "long_olora has an average accuracy of 72.2% on their tasks, a backward transfer of -0.7 points" in said
    assert "order1_seqft has other tasks than this run" in said
