"""Tasks of which only the whole score is known."""

import json

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from scipy.stats import chi2_contingency

from tf_train import Run
from tf_train.analysis.whole_scores import problem_counts, whole_change_table, whole_turn_table


def curves(shares, problems):
    """From an array of tasks by steps. Each task is a family of its own, so that none is corrected for another."""
    task, step = np.indices(np.shape(shares)).reshape(2, -1)
    table = {"task": task, "group": task, "step": step, "accuracy": np.ravel(shares), "problems": problems}
    return pd.DataFrame(table)


def test_a_large_task_is_tested_as_by_chi_squared():
    row = whole_change_table(curves([[0.40, 0.37]], 5000), 0.03).iloc[0]
    expected = chi2_contingency([[2000, 3000], [1850, 3150]], correction=False).pvalue
    assert (row.verdict, row.p_value) == ("degraded", pytest.approx(expected, rel=0.02))


@pytest.mark.parametrize(("problems", "chance"), [(30, 0.05), (30, 0.5), (500, 0.3)])
def test_a_model_that_never_changes_seldom_falls(problems, chance):
    table = curves(np.random.default_rng(0).binomial(problems, chance, (300, 12)) / problems, problems)
    assert whole_change_table(table, 0.03).verdict.isin(["degraded", "improved"]).mean() <= 0.08
    assert whole_turn_table(table).declined.mean() <= 0.05


def test_the_number_of_problems_follows_from_a_standard_error():
    answers = np.arange(270) < np.array([[0], [81], [200]])
    errors = answers.std(1, ddof=1) / 270**0.5
    scores = pd.DataFrame({"task": "t", "accuracy": answers.mean(1), "stderr": errors, "problems": None})
    assert problem_counts(scores) == {"t": 270}


def test_scores_with_no_error_are_not_tested(tmp_path, computed):
    (tmp_path / "scores.csv").write_text("task,step,accuracy\nt,0,0.9\nt,10,0.2\n")
    tf_train("import", f"source={tmp_path}/scores.csv", f"out={tmp_path}/run")
    assert Run(tmp_path / "run").answer[1:] == ["Not tested. t is at 20.0% at step 10, from 90.0% at step 0."]


def test_pythia(real_data, tmp_path, computed):
    """MMLU's test split has 14,042 questions (Hendrycks et al. 2021)."""
    source = real_data / "checkpoint_runs/pythia_160m_zero_shot"
    tf_train("import", f"source={source}", f"out={tmp_path}")
    run = Run(tmp_path)
    fall = "lambada_openai (acc) fell from 39.9% at step 63000 to 31.3% at step 133000, and ends at 32.8%."
    assert f"Fell from a peak. {fall}" in run.answer
    summary = run.table("summary").set_index("task")
    assert (summary.group.isna().sum(), (summary.group == "mmlu").sum(), summary.problems["mmlu"]) == (9, 57, 14042)
    assert summary.metric[["arc_easy", "wsc"]].tolist() == ["acc_norm", "acc"]
    published = json.loads((source / "160m_step143000.json").read_text())["results"]
    right = [summary.problems[task] * own["acc_norm"] for task, own in published.items() if "hendrycks" in task]
    assert right == pytest.approx(np.round(right))
    assert summary.after["mmlu"] == pytest.approx(sum(right) / 14042)
