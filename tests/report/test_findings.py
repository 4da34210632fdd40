"""A sentence or a figure says no more than the numbers do."""

import re

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from simulated import outcomes

from tf_train import Run
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.config.schema import Eval, Report
from tf_train.report.comparison_notes import comparison_notes
from tf_train.report.notes import notes
from tf_train.report.page.problems import gallery
from tf_train.report.report_text import report_text
from tf_train.run_folder.folder import RunFolder

PHASES = ["base", "math", "recovery"]


@pytest.fixture
def imported(tmp_path, computed):
    """A run from each task's number of right problems in 100, by step."""

    def make(name, right, *keys, phases=None, first_step=0, samples=1, **record):
        solved = {task: np.arange(100)[:, None, None] < np.array(each)[:, None] for task, each in right.items()}
        table = pd.concat(outcomes(each.repeat(samples, 2), phases, task) for task, each in solved.items())
        table.assign(step=table.step + first_step).to_csv(tmp_path / f"{name}.csv", index=False)
        tf_train("import", f"source={tmp_path / name}.csv", f"out={tmp_path / name}", *keys)
        RunFolder(tmp_path / name).save_settings(record)
        return RunAnalysis(RunFolder(tmp_path / name), Report())

    return make


def said(tables):
    text = report_text(Comparison({".": tables}), [], lambda _: Eval())
    return " ".join(f"{each.kind}: {each.text}" for each in text.findings)


def test_thinned_checkpoints_are_named_beside_the_number(imported):
    tables = imported("long", {"t": [30] * 16 + [90, 30]}, samples=2)
    assert said(tables).count("among 8 evenly spaced checkpoints alone: report.checkpoints=17") == 2


@pytest.mark.parametrize(
    ("data", "trained_on", "known"),
    [
        ("openai/gsm8k:main", ["gsm8k"], True),
        ("allenai/ai2_arc:ARC-Easy:train", ["arc_easy"], True),
        ("/data/gsm8k_train.csv", ["gsm8k"], True),
        ("deepscaler", [], True),
        ("/data/mine.csv", [], False),
    ],
)
def test_what_a_phase_trained_on_is_known_only_from_a_name_that_says_it(imported, data, trained_on, known):
    trained = [{"name": "tune", "method": "sft", "start": 0, "steps": 1, "data": {data: 1}}]
    table = imported("a", {"gsm8k": [50, 50], "arc_easy": [60, 20]}, phases=["base", "tune"], trained=trained).phases
    assert (table.task[table.trained_on].tolist(), set(table.training_known)) == (trained_on, {known})


def test_a_lost_gain_and_a_mistyped_phase(imported, capsys):
    tables = imported("a", {"gsm": [20, 60, 10]}, "report.trained_on.maths=gsm", phases=PHASES)
    assert "rise undone: gsm rose from 20.0% to 60.0% in phase math, and is at 10.0% after" in said(tables)
    assert "report.trained_on has no effect for maths" in (out := capsys.readouterr().out)
    assert re.search(r"gsm +fail +20.0% to 10.0% .*on the way: 60.0% at step 1", out)
    assert Run(tables.run.path).answer[1].endswith("It was at 60.0% at step 1.")


@pytest.mark.parametrize(
    ("models", "result", "evidence"),
    [(("a", "b"), "supported", "2 agree$"), (("a", "a"), "not tested", "second"), ((None, None), "supported", ", if")],
)
def test_models_behave_alike_only_if_there_are_two(imported, models, result, evidence):
    runs = {str(n): imported(str(n), {"t": [60, 20, 60]}, phases=PHASES, model=each) for n, each in enumerate(models)}
    claim = Comparison(runs).claims.iloc[3]
    assert claim.result == result
    assert re.search(evidence, claim.evidence)


def test_gain_against_retention_names_the_runs_that_it_cannot_place(imported):
    both = {"gsm": [20, 60], "arc": [60, 30]}
    runs = {"a": imported("a", both), "late": imported("late", both, first_step=5)}
    comparison = Comparison(runs | {"narrow": imported("narrow", {"gsm": [20, 30]})})
    assert comparison.trade_off[["run", "retention"]].values.tolist() == [["a", 1], ["a", 0.5]]
    assert any("leaves out late and narrow" in note for note in comparison_notes(comparison))


def test_a_problem_is_back_only_if_it_regained_half_of_its_fall(tmp_path, computed):
    right = np.array([[8, 0, 1], [16, 8, 9], [16, 2, 14]])
    outcomes(np.arange(16) < right[..., None]).to_csv(tmp_path / "a.csv", index=False)
    tf_train("import", f"source={tmp_path}/a.csv", f"out={tmp_path}/a")
    (task,) = gallery(RunAnalysis(RunFolder(tmp_path / "a"), Report())).tasks
    assert {each["id"]: each["story"] for each in task["problems"]} == {
        "0": "sometimes",
        "1": "sometimes",
        "2": "returned",
    }


@pytest.mark.parametrize(("tasks", "shown", "counted"), [(7, 7, []), (8, 6, ["2"])])
def test_a_count_never_stands_for_a_single_finding(imported, tasks, shown, counted):
    text = said(imported("a", {f"t{number}": [20, 60] for number in range(tasks)}))
    assert (text.count(" rose from "), re.findall(r"(\d+) more like these", text)) == (shown, counted)


def test_a_comparison_says_whose_findings_it_opens_with(imported):
    runs = {name: imported(name, {"gsm": [20, 60]}) for name in ("small", "large")}
    assert any("about small alone" in note for note in comparison_notes(Comparison(runs)))
    assert not list(comparison_notes(Comparison({"small": runs["small"]})))


@pytest.mark.parametrize(("phase", "data"), [("tune", "deepscaler"), ("tune", "/data/mine.csv"), ("aime", None)])
def test_a_guess_at_what_a_phase_trained_on_is_called_a_guess(imported, phase, data):
    trained = [{"name": phase, "method": "sft", "start": 0, "steps": 1, "data": {data: 1}}] if data else []
    analysis = imported("a", {"aime": [10, 60], "arc_easy": [60, 20]}, phases=["base", phase], trained=trained)
    table = analysis.phases
    assert (table.task[table.trained_on].tolist(), set(table.training_known)) == (["aime"], {False})
    assert any(f"phase {phase} trained on aime is a guess" in note for note in notes(analysis, [0, 1])) == bool(data)
