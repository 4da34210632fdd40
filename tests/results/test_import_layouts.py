"""Scores and shares in tables, partly logged samples, and files that are not understood."""

import json
from pathlib import Path

import pandas as pd
import pytest
from importing import imported, read, saved, stored
from tiny import write_rows

from tf_train import Run, UserError


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("step,task,accuracy\n0,q,0.25\n10,q,0.5\n", {}),
        ("Scores\n\nTask;Accuracy;Step\nq;25%;0\nQ;0,5;10\nq;;20\n", {}),
        ("Step,train/global_step,task,accuracy\n3,0,q,0.25\n4,10,q,0.5\n", {}),
        ("step,task,accuracy,stderr\n0,q,25%,1.2%\n10,\uff51,50%,1.3%\n", {}),
        ("_step,task,acc\n0,q,25\n10,q,50\n10,q,50\n", {}),
        ('"Step","q","q__MIN"\n"0","0.25","0"\n"10","0.5","0"\n', {"source_columns": {"accuracy": ["q"]}}),
    ],
)
def test_a_table_of_scores(text, keys):
    scores = read(saved(text), **keys).scores
    assert scores[["task", "step", "accuracy"]].values.tolist() == [["q", 0, 0.25], ["q", 10, 0.5]]


def test_a_table_of_scores_gives_curves():
    accuracy = imported(saved("step,task,accuracy,problems\n0,a,0.5,100\n10,a,0.25,100\n0,b,1,\n"))
    assert accuracy.accuracy.tolist() == [0.5, 0.25, 1]
    assert accuracy.low[0] == pytest.approx(0.4038, abs=1e-4)  # Wilson's, for 50 of 100


def test_real_shares_keep_each_problems_accuracy(real_data):
    path = real_data / "checkpoint_runs/qwen2.5_math_1.5b_dsr_sub.jsonl"
    problems = [json.loads(line) for line in path.read_text().splitlines()[:100]]
    shares = {(str(each["index"]), n): each["accuracy_history"][n] for each in problems for n in (0, 40)}
    found = read(write_rows(Path("t.jsonl"), [{"id": i, "step": n, "correct": s} for (i, n), s in shares.items()]))
    assert found.outcomes.groupby(["problem_id", "step"], observed=True).correct.mean().to_dict() == shares
    assert len(found.outcomes) == 8 * len(shares)
    assert "fewest that fits: 8" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "right", "samples"),
    [
        ("step,id,correct\n0,a,0.33\n0,b,0.67\n", [1, 2], [3, 3]),
        ("step,id,correct,samples\n0,a,12.5%,16\n0,b,1,4\n", [2, 4], [16, 4]),
    ],
)
def test_shares_become_samples(text, right, samples):
    grades = read(saved(text)).outcomes.groupby("problem_id", observed=True).correct
    assert (grades.sum().tolist(), grades.size().tolist()) == (right, samples)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("t.csv", "step,task,accuracy\n0,a,0.5\n0,a,0.6\n", "line 3: a at step 0 disagrees with line 2"),
        ("t.csv", "step,task,accuracy\n0,a,0.5\n0,b,60\n", "line 3: b has scores above 1"),
        ("t.csv", "step,task,accuracy\n0,a,45%\n1,a,50\n", "line 3: this score has no % sign"),
        ("t.csv", "step,task,accuracy,stderr\n0,a,45%,1.2\n", "line 2: 'stderr' is too large"),
        ("t.csv", "step,id,correct\n0,a,0.71234\n", "line 2: 'correct' is no share"),
        ("t.csv", "step,id,correct,samples\n0,a,0.3,4\n", "line 2: 'correct' is 0.3, which is no share of 4"),
        ("t.csv", "step,id,correct\n0,a,3\n", "line 2: 'correct' is '3'"),
        ("t.json", '{\n"metrics": {"a": 1}\n}', "t.json .*unknown.*Known layouts: .*lighteval"),
        ("t.json", '{"results": {"a": {"f": 0.5}}, "config": {}}', "t.json .*unknown.*Known layouts"),
        ("t.json", '{"results": {"total": 3}}', "t.json .*unknown.*Known layouts"),
        ("t.json", "[1, 2]", "t.json .*unknown.*Known layouts"),
        ("1.jsonl", '{"input": "a", "score": 1}\n', "1.jsonl .*unknown.*Known layouts"),
        ("t.json", '{\n"metrics": {"a"', "not valid JSON"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(name, text, said):
    with pytest.raises(UserError, match=said):
        read(saved(text, name))


def test_a_folder_of_unknown_files_is_refused(real_data):
    with pytest.raises(UserError, match=r"unknown layout, such as bon_at_k.*Known layouts"):
        read(real_data / "temporal_sampling_published")


def test_partly_logged_samples_stand_beside_the_tasks_own_score(real_data):
    source = real_data / "lm_eval_outputs/mmlu_pro_plus"
    stored(source)
    run, task = Run("run"), "mmlu_pro_plus_chemistry"
    own = [json.loads(path.read_text())["results"][task] for path in sorted(source.glob("results_*"))]
    rows = run.table("accuracy").query("task == @task")
    assert rows.accuracy.tolist() == [each["exact_match,custom-extract"] for each in own]
    assert rows[["problems", "logged_problems"]].values.tolist() == [[100, 3]] * 2
    assert rows.logged_accuracy.tolist() == pytest.approx([1 / 3, 2 / 3])
    assert f"{task} (logged part)" in set(run.table("phases").task) - {task}
    assert "33.3" not in " ".join(run.findings)
    assert len(pd.read_parquet("run/outcomes")) == 18


def lm_eval_call(folder, model, score, verdicts=()):
    results = {"results": {"piqa": {"acc,none": score}}, "config": {"model_args": f"pretrained={model}"}}
    write_rows(Path(folder, "results_T.json"), [results | {"n-samples": {"piqa": {"effective": 2}}}])
    if verdicts:
        write_rows(Path(folder, "samples_piqa_T.jsonl"), [{"doc_id": n, "acc": v} for n, v in enumerate(verdicts)])


def test_lm_evals_samples_do_not_replace_a_score_that_they_contradict():
    lm_eval_call("evals/a", "run/checkpoint-0", 0.5, [1, 0])
    lm_eval_call("evals/b", "run/checkpoint-10", 0.5, [0, 0])
    assert imported("evals").accuracy.tolist() == [0.5, 0.5]


def test_lm_evals_results_of_two_trainings_are_not_one_curve():
    lm_eval_call("evals/a", "sft/checkpoint-10", 0.9)
    lm_eval_call("evals/b", "dpo/checkpoint-20", 0.1)
    with pytest.raises(UserError, match="2 training runs"):
        read("evals")
    assert imported("{10:evals/a,20:evals/b}").accuracy.tolist() == [0.9, 0.1]


def test_an_empty_file_of_samples_leaves_the_score_of_the_whole_task():
    lm_eval_call("evals", "run/checkpoint-10", 0.5)
    Path("evals/samples_piqa_T.jsonl").touch()
    found = read("evals")
    assert (len(found.outcomes), found.scores.accuracy.tolist(), len(found.notes)) == (0, [0.5], 1)


def test_a_metric_in_capitals_is_found_in_the_samples():
    write_rows(Path("evals/results_T.json"), [{"results": {"quiz": {"EM,none": 0.5}}}])
    write_rows(Path("evals/samples_quiz_T.jsonl"), [{"doc_id": n, "EM": n} for n in range(2)])
    assert read("evals", eval={"metric": "EM"}).outcomes.correct.tolist() == [0, 1]
