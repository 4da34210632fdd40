from pathlib import Path

import pandas as pd
import pytest
from commands import snapshot, tf_train
from importing import imported, saved
from released import copy_released
from tiny import write_rows

from tf_train import load_outcomes
from tf_train.results.store import load_scores
from tf_train.run_folder.folder import RunFolder


def stored(*rows, columns=("correct", "written_answer", "failure")):
    imported(write_rows(Path("t.jsonl"), [{"step": 0, "problem_id": n} | row for n, row in enumerate(rows)]))
    table = load_outcomes("run")[list(columns)].astype(object)
    return table.where(table.notna(), None).values.tolist()


def test_answers_come_from_the_responses_and_verdicts_from_the_source():
    assert stored(
        {"response": r"So \boxed{7}.", "correct": 0},
        {"response": r"So \boxed{8}.", "correct": 1, "reference": "9"},
        {"response": "The answer is 12.", "correct": 0, "reference": "3"},
        {"response": "I cannot say.", "correct": 0, "reference": "3"},
    ) == [[False, "7", "wrong"], [True, "8", None], [False, "12", "wrong"], [False, None, "no_answer"]]


def test_a_right_answer_that_the_source_could_not_read_is_not_called_wrong():
    assert stored(
        {"response": "#### 3", "answer": "3", "correct": 1, "reference": "3"},
        {"response": "The answer is 3.", "answer": "[invalid]", "correct": 0, "reference": "3"},
        {"response": "The answer is 4.", "answer": "[invalid]", "correct": 0, "reference": "3"},
    ) == [[True, "3", None], [False, None, "no_answer"], [False, "4", "wrong"]]


def test_a_task_whose_answers_the_rules_cannot_read_has_no_causes():
    poem = "The sea is wide and grey today, and all the gulls have gone away."
    rows = [{"response": poem, "correct": 1}, {"response": poem, "correct": 0}, {"response": "In 1984.", "correct": 0}]
    assert stored(*rows) == [[True, None, None], [False, None, None], [False, None, None]]


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        ({"response": r"Not 3, but \boxed{4}", "answer": "3"}, ["4", "3"]),
        ({"response": "No idea.", "answer": "3"}, [None, "3"]),
        ({"response": r"\boxed{4}", "answer": "3", "reference": "3"}, ["4", "3"]),
        ({"response": r"Not 3, but \boxed{4.0}", "answer": "4"}, ["4", None]),
        ({"answer": "4"}, ["4", None]),
    ],
)
def test_the_answer_column_may_hold_the_reference_though_no_verdict_changes(wrong, expected):
    assert stored(wrong | {"correct": 0}, columns=["written_answer", "reference"]) == [expected]


def test_references_are_found_across_a_file_for_each_step():
    for name, correct in (("a.csv", 1), ("b.csv", 0)):
        Path(name).write_text(f"problem_id,answer,correct\n0,5,{correct}\n")
    tf_train("import", "source={0:a.csv,10:b.csv}", "out=run")
    outcomes = load_outcomes("run")
    assert (outcomes.reference.tolist(), outcomes.answer.count()) == (["5", "5"], 0)


def test_tulu_gives_wrong_answers(real_data):
    path = real_data / "checkpoint_runs/tulu3_8b_rlvr_math.jsonl"
    imported(path)
    theirs = pd.read_json(path, lines=True, dtype={"answer": str}).rename(columns={"unique_id": "problem_id"})
    both = load_outcomes("run").merge(theirs, on=["step", "problem_id"], suffixes=("", "_theirs"))
    assert len(both) == 200 and both.correct.equals(both.correct_theirs) and both.reference.equals(both.answer_theirs)
    assert set(both.failure[~both.correct & both.response.str.contains(r"\\boxed\{")]) == {"wrong"}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("step,Phase,task,accuracy\n0,,x,.9\n1,a,x,.8\n1,,y,.7\n2,b,x,.6\n2,B,y,.5\n", []),
        ("step,stage,x,y\n0,,.9,\n1,a,.8,.7\n2,b,.6,.5\n", ["source_columns={accuracy:[x,y],phase:stage}"]),
    ],
)
def test_whole_scores_keep_their_phases(text, keys):
    tf_train("import", f"source={saved(text)}", "out=run", *keys)
    scores = load_scores(RunFolder("run")).sort_values(["step", "task"])
    assert scores.phase.fillna("").tolist() == ["", "a", "a", "b", "b"]


def test_scores_always_have_the_column_phase(tmp_path):
    assert load_scores(RunFolder(copy_released(3, tmp_path) / "imported")).phase.isna().tolist() == [True, True]
    assert load_scores(RunFolder("run")).phase.tolist() == []


def test_a_step_in_two_phases_is_refused(refused):
    head = "step,phase,task,accuracy\n"
    path = saved(head + "1,a,x,.8\n1,b,y,.7\n")
    assert "line 3: step 1" in refused("import", f"source={path}", "out=run")
    imported(saved(head + "1,a,x,.8\n"))
    before = snapshot(Path("run"))
    for text in (head + "1,b,y,.7\n", "step,phase,problem_id,correct\n1,b,0,1\n"):
        Path("other.csv").write_text(text)
        assert "both phase a and phase b" in refused("import", "source=other.csv", "out=run")
    assert snapshot(Path("run")) == before


@pytest.mark.parametrize("name", ["long_olora", "long_seqlora", "order1_olora", "order1_seqft", "order1_seqlora"])
def test_published_sequences_of_tasks_import_with_their_phases(real_data, name):
    tf_train("import", f"source={(path := real_data / f'checkpoint_runs/olora_t5_sequential/{name}.csv')}", "out=run")
    theirs = pd.read_csv(path)
    pd.testing.assert_frame_equal(load_scores(RunFolder("run"))[theirs.columns], theirs)
