import json

import pandas as pd
import pytest
from tiny import write_rows

from tf_train.config.schema import Eval
from tf_train.errors import UserError
from tf_train.tasks.catalog import load_tasks

CLEAN = [("0", "What is 2, plus 2?", "4"), ("1", "Zoë's code?", "007")]


def read(path, limit=None):
    (task,) = load_tasks([str(path)], None, Eval(limit=limit))
    return task


def saved(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", 'problem,answer\n"What is 2, plus 2?",4\nZoë\'s code?,007\n'),
        ("t.CSV", "\ufeffQuestion;ANSWER\r\nWhat is 2, plus 2?;4\r\nZoë's code?;007\r\n"),
        ("t.tsv", "answer\tproblem\n4\tWhat is 2, plus 2?\n007\tZoë's code?"),
        ("t.csv", "sep=;\nMy answer key;;\n;;\n problem ; answer ;\nWhat is 2, plus 2?; 4;\n;;\n\nZoë's code?;007\n"),
        ("t.csv", ',problem,answer\n0,"What is 2, plus 2?",4\n,problem,answer\n1,Zoë\'s code?,007\n'),
        ("t.jsonl", '{"Problem": "What is 2, plus 2?", "Answer": 4.0}\n\n{"problem": "Zoë\'s code?", "answer": "007"}'),
        ("t.json", json.dumps([{"problem": q, "answer": a} for _, q, a in CLEAN], indent=2)),
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, name, text):
    task = read(saved(tmp_path, name, text))
    assert task.name == "t"
    assert [(p.id, p.question, p.reference) for p in task.problems] == CLEAN


def test_parquet_keeps_ids_and_small_numbers(tmp_path):
    pd.DataFrame({"id": [7, 9], "question": ["a", "b"], "answer": [1e-7, 100.0]}).to_parquet(tmp_path / "t.parquet")
    assert [(p.id, p.reference) for p in read(tmp_path / "t.parquet").problems] == [("7", "0.0000001"), ("9", "100")]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("t.jsonl", "", "has no rows"),
        ("t.jsonl", '{"problem": "a", "answer": 1}\n{"problem": "b", ', "line 2: not valid JSON"),
        ("t.jsonl", "[1, 2]", "1: expected an object"),
        ("t.jsonl", '{"problem": "\\ud800", "answer": 1}', "line 1: cannot be read as text"),
        ("t.jsonl", '{"body": "a", "answer": 1}', "no 'problem' or 'question' column. Its columns are: body, answer"),
        ("t.jsonl", '{"problem": "a", "answer": [1]}', "'answer' must be text or a number"),
        ("t.csv", "problem,answer\na,1\nb,\n", "line 3: 'answer' is empty"),
        ("t.csv", "problem,answer\na, b,1\n", "line 2: 3 cells under 2 columns"),
        ("t.csv", 'problem,answer\n"a,1\nb,2\n', "line 2: not valid CSV"),
        ("t.csv", "problem,answer,Answer\na,1,2\n", "2 columns are named 'answer'"),
        ("t.csv", "problem;answer\nhalf of 3;1,5\n", "could be a decimal"),
        ("t.csv", "id,problem,answer\nx,a,1\nx,b,2\n", "line 3: the id 'x' is already used"),
        ("t.csv", "a,1\nb,2\n", "no header row"),
        ("t.csv", "problem,choices,answer\nq,['x' 'y'],A\n", "'choices' must be a list"),
        ("t.parquet", "not parquet", "not a readable Parquet file"),
        ("t.xlsx", "x", "Save it as .jsonl, .csv or .parquet"),
    ],
)
def test_a_malformed_file_is_refused_with_its_place(tmp_path, name, text, said):
    with pytest.raises(UserError, match=said):
        read(saved(tmp_path, name, text))


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("problem,answer\nZoë,1\n", encoding="cp1252")
    with pytest.raises(UserError, match="not UTF-8"):
        read(tmp_path / "t.csv")


def choice_file(tmp_path, answers, choices=("red", "green", "blue")):
    return write_rows(tmp_path / "t.jsonl", [{"question": "q", "choices": choices, "answer": a} for a in answers])


@pytest.mark.parametrize("answers", [["A", "C"], ["(a)", "c"], [0, 2], ["1", "3"], ["red", "Blue"]])
def test_the_right_choice_may_be_a_letter_a_number_or_its_text(tmp_path, answers):
    assert [p.reference for p in read(choice_file(tmp_path, answers)).problems] == ["A", "C"]


@pytest.mark.parametrize(
    ("answers", "choices", "said"),
    [
        ([1, 2], ["x", "y", "z"], "could be a number from 0 or a number from 1"),
        ([0, 2], ["2", "1", "0"], "could be the choice's text or a number from 0"),
        (["A", "E"], ["x", "y", "z"], "line 2: the answer 'E' is none of its 3 choices"),
        (["A"], ["x"], "two choices or more"),
    ],
)
def test_an_unclear_choice_is_refused(tmp_path, answers, choices, said):
    with pytest.raises(UserError, match=said):
        read(choice_file(tmp_path, answers, choices))


def test_the_limit_does_not_change_how_answers_are_read(tmp_path):
    assert [p.reference for p in read(choice_file(tmp_path, [1, 2, 3]), limit=2).problems] == ["A", "B"]


@pytest.mark.parametrize(
    "text",
    [
        'question,choices,answer\nq,"[""x"", ""y""]",B\n',
        "question,choices,answer\nq,\"['x', 'y']\",B\n",
        'question,options,answer\nq,"[""x"", ""y""]",B\n',
        "question,answer_a,answer_b,answer\nq,x,y,B\n",
        "question,A,B,C,answer\nq,x,y,,B\n",
        "question,option 1,option 2,answer\nq,x,y,y\n",
    ],
)
def test_choices_in_csv(tmp_path, text):
    (problem,) = read(saved(tmp_path, "t.csv", text)).problems
    assert ([choice.text for choice in problem.choices], problem.reference) == (["x", "y"], "B")


def test_columns_that_the_model_will_not_see_are_named(tmp_path, capsys):
    read(saved(tmp_path, "t.csv", "passage,question,first,second,answer\np,q,x,y,B\n"))
    warnings = capsys.readouterr().err
    assert "will not see 'passage'" in warnings
    assert "will see no options" in warnings


def test_a_question_is_asked_with_its_context_once(tmp_path):
    text = "context,question,answer\nAnn is 5.,How old?,5\nBo is 6.,Bo is 6. How old?,6\n,1+1?,2\n"
    asked = [problem.question for problem in read(saved(tmp_path, "t.csv", text)).problems]
    assert asked == ["How old?\n\nAnn is 5.", "Bo is 6. How old?", "1+1?"]


def test_operands_are_not_choices(tmp_path):
    assert not read(saved(tmp_path, "t.csv", "a,b,problem,answer\n1,2,1+2?,3\n")).multiple_choice


def test_a_file_of_arc_rows_is_the_arc_task(real_data):
    named, from_file = load_tasks(["arc_easy", str(real_data / "arc_easy/test.jsonl")], str(real_data), Eval(limit=200))
    assert [(p.choices, p.reference) for p in named.problems] == [(p.choices, p.reference) for p in from_file.problems]


@pytest.mark.parametrize(
    ("tasks", "said"),
    [
        (["arc_eazy"], "Did you mean arc_easy"),
        (["a/t.csv", "b/t.jsonl"], "both be named t"),
        (["absent.jsonl"], "absent.jsonl: no such file"),
        (["hellaswag"], "has no validation.jsonl"),
        (["arc_easy"], "test.jsonl, line 2: not in the form of arc_easy's data"),
    ],
)
def test_tasks_that_cannot_be_loaded(tmp_path, tasks, said):
    row = {"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "A"}
    write_rows(tmp_path / "arc_easy/test.jsonl", [row, row | {"answerKey": "Z"}])
    with pytest.raises(UserError, match=said):
        load_tasks(tasks, str(tmp_path), Eval())


@pytest.mark.parametrize("grader", ["brief_grader:is_brief", "brief_grader.is_brief", "brief_grader.py:is_brief"])
def test_a_function_needs_no_answers_however_it_is_named(tmp_path, monkeypatch, grader):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    saved(tmp_path, "brief_grader.py", "def is_brief(response):\n    return len(response) < 10\n")
    (task,) = load_tasks([str(saved(tmp_path, "t.jsonl", '{"question": "Hello?"}'))], None, Eval(grader=grader))
    assert task.grader
    assert [(p.question, p.reference) for p in task.problems] == [("Hello?", "")]
