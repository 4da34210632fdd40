"""Tasks of which only the whole score is known."""

import json

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from scipy.stats import chi2_contingency

from tf_train import Run
from tf_train.analysis.accuracy import problem_counts
from tf_train.analysis.phases import turns
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import Series


def curve(shares, problems):
    steps = list(range(len(shares)))
    series = Series(
        "t",
        "accuracy",
        "accuracy",
        steps,
        np.array([shares]),
        np.ones(1),
        whole_task_sizes=np.full(len(shares), problems, float),
    )
    return RunSeries([series], 0.03)


def whole_run(run):
    return run.whole_run(run.checked[0])


def test_a_large_task_is_tested_as_by_chi_squared():
    change = whole_run(curve([0.40, 0.37], 5000))
    expected = chi2_contingency([[2000, 3000], [1850, 3150]], correction=False).pvalue
    assert (change.verdict, change.p_value) == ("lost", pytest.approx(expected, rel=0.02))


@pytest.mark.parametrize(
    ("before", "after", "problems", "interval"),
    [(231, 0, 277, (-0.873, -0.784)), (0, 10, 10, (0.6075, 1)), (3, 9, 10, (0.1705, 0.8090))],
)
def test_the_interval_is_newcombes(before, after, problems, interval):
    """The last two are from table II of Newcombe 1998, Statistics in Medicine 17, 873."""
    change = whole_run(curve([before / problems, after / problems], problems))
    assert (change.low, change.high) == pytest.approx(interval, abs=0.0006)


@pytest.mark.parametrize(("problems", "chance"), [(30, 0.05), (30, 0.5), (500, 0.3)])
def test_a_model_that_never_changes_seldom_falls(problems, chance):
    runs = [curve(each, problems) for each in np.random.default_rng(0).binomial(problems, chance, (300, 12)) / problems]
    assert np.mean([whole_run(each).verdict in ("lost", "gained") for each in runs]) <= 0.08
    assert np.mean([next(turns(each)).declined for each in runs]) <= 0.05


def test_the_number_of_problems_follows_from_a_standard_error():
    answers = np.arange(270) < np.array([[0], [81], [200]])
    errors = answers.std(1, ddof=1) / 270**0.5
    scores = pd.DataFrame({"task": "t", "accuracy": answers.mean(1), "stderr": errors, "problems": None})
    assert problem_counts(scores).tolist() == [270] * 3


def test_scores_with_no_error_are_not_tested(tmp_path, computed):
    (tmp_path / "scores.csv").write_text("task,step,accuracy\nt,0,0.9\nt,10,0.2\n")
    tf_train("import", f"source={tmp_path}/scores.csv", f"out={tmp_path}/run")
    run = Run(tmp_path / "run")
    (row,) = run.table("summary").itertuples()
    assert (row.verdict, row.before, row.after) == ("not tested", 0.9, 0.2)
    assert run.answer[1] == f"Not tested. t fell from 90.0% to 20.0% (-70.0 points). It is not tested: {row.doubt}."
    assert "a column problems or stderr" in row.doubt
    assert (run.verdict["status"], run.verdict["advice"]["step"]) == ("inconclusive", None)


def test_pythia(real_data, tmp_path, computed):
    """MMLU's test split has 14,042 questions (Hendrycks et al. 2021)."""
    source = real_data / "checkpoint_runs/pythia_160m_zero_shot"
    tf_train("import", f"source={source}", f"out={tmp_path}")
    run = Run(tmp_path)
    summary = run.table("summary").set_index("task")
    fall = summary.loc["lambada_openai", ["on_the_way", "peak_step", "trough_step"]].tolist()
    assert fall == ["fell from a peak", 63000, 133000]
    assert (summary.group.isna().sum(), (summary.group == "mmlu").sum(), summary.problems["mmlu"]) == (9, 57, 14042)
    assert summary.metric[["arc_easy", "wsc"]].tolist() == ["acc_norm", "acc"]
    published = json.loads((source / "160m_step143000.json").read_text())["results"]
    right = [summary.problems[task] * own["acc_norm"] for task, own in published.items() if "hendrycks" in task]
    assert right == pytest.approx(np.round(right))
    assert summary.after["mmlu"] == pytest.approx(sum(right) / 14042)
