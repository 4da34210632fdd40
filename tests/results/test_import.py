import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import snapshot, tf_train
from importing import imported, saved
from tiny import write_rows

from tf_train import load_outcomes

CLEAN = "step,problem_id,correct,reward\n0,07,1,0.5\n0,b,0,1\n10,07,0,2\n10,b,1,3\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSTEP;Problem_ID;Correct;Reward\r\n0;07;TRUE;0,5\r\n0;b;FALSE;1\r\n10;07;False;2\r\n10;b;true;3\r\n",
        "My results\n\ncorrect\tstep\tid\treward\nyes\t10.0\tb\t3\n\t\t\t\nno\t10\t07\t2\n1.0\t0\t07\t.5\n0\t0\tb\t1\n",
        CLEAN + "10,b,1,3\n",
    ],
)
def test_a_table_from_a_spreadsheet_equals_a_clean_one(text):
    imported(saved(CLEAN), out="clean")
    imported(saved(text))
    pd.testing.assert_frame_equal(load_outcomes("run"), load_outcomes("clean"))
    assert load_outcomes("run")[["problem_id", "correct", "reward"]].values.tolist()[:2] == [
        ["b", 0, 1],
        ["07", 1, 0.5],
    ]


def test_parquet_and_json_lines_equal_csv():
    table = pd.read_csv(saved(CLEAN), dtype={"problem_id": str, "correct": bool})
    table.to_parquet("t.parquet")
    table.to_json("t.jsonl", orient="records", lines=True)
    for suffix in ("csv", "parquet", "jsonl"):
        imported(f"t.{suffix}", out=suffix)
        pd.testing.assert_frame_equal(load_outcomes(suffix), load_outcomes("csv"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "0,b,1,1\n", "line 6: problem b at step 0 disagrees with line 3. If they are samples"),
        (CLEAN + "20,b,0.5,1\n", "line 6: 'correct' is '0.5'"),
        (CLEAN + "1.000,b,1,1\n", "line 6: 'step' is '1.000'"),
        (CLEAN + "-1,b,1,1\n", "line 6: 'step' is '-1'"),
        (CLEAN + "20,,1,1\n", "line 6: 'problem_id' is empty"),
        ("step,uid,correct\n0,a,1\n", "source_columns.problem_id=NAME"),
        ("step,id,correct,phase\n1,a,1,x\n1,b,1,y\n", "line 3: step 1 is in phase y"),
        ("step,id,correct,protocol\n1,a,1,x\n2,a,1,y\n", "several protocols"),
    ],
)
def test_a_bad_table_is_refused_by_row(refused, text, said):
    assert said in refused("import", f"source={saved(text)}", "out=run")
    assert not list(Path().glob("run/outcomes/*"))


def test_missing_outcomes_are_named_and_never_wrong(capsys):
    assert imported(saved(CLEAN + "0,c,1,\n10,c,,\n0,d,1,\n")).accuracy.tolist() == [0.5, 0.5]
    said = capsys.readouterr().out
    assert "2 problems are left out" in said
    assert "1 rows of t.csv have no 'correct'" in said


def test_importing_again_changes_only_what_changed():
    imported(saved(CLEAN))
    before = snapshot(Path("run/outcomes"))
    imported("t.csv")
    assert snapshot(Path("run/outcomes")) == before
    assert imported(saved(CLEAN.replace("10,07,0", "10,07,1") + "20,07,0,0\n20,b,0,0\n")).accuracy.tolist() == [
        0.5,
        1,
        0,
    ]
    assert len(pd.read_parquet("run/superseded")) == 2


def test_imported_responses_can_be_graded_against_a_task_file():
    rows = [{"step": 1, "problem_id": 0, "sample": n, "correct": False, "response": f"It is {n}."} for n in range(2)]
    imported(write_rows(Path("a/quiz.jsonl"), rows))
    tf_train("grade", "out=run", f"tasks=[{write_rows(Path('quiz.jsonl'), [{'question': 'q', 'answer': 1}])}]")
    assert load_outcomes("run").correct.tolist() == [False, True]


def write_study(folder, verdicts, name="llm_answer_check_result"):
    responses = [
        {"resp_idx": n, "resp_answer": ["1", "2", None][n], "llm_check_result": v} for n, v in enumerate(verdicts)
    ]
    write_rows(folder / "samples_AIME24_2025-05-01T10-00-00.1.jsonl", [{"doc_id": 0, "resps": [["a", "b", "c"]]}])
    (folder / f"{name}_AIME24.json").write_text(
        json.dumps([{"index": 0, "problem": "p", "answer": 1, "responses": responses}], indent=4)
    )
    scores = [{"resp_idx": n, "orm_score": -n, "prm_score": n, "all_step_scores": [3.0 * n, -n]} for n in (2, 0, 1)]
    (folder / "QwenReward7B_AIME24_prm_scored.json").write_text(json.dumps([{"doc_id": 0, "responses": scores}]))


def test_the_published_studys_folders(capsys):
    write_study(Path("study/Qwen__Qwen2.5-7B"), [0, 0, None], "model_final_answer")
    write_study(Path("study/UWNSL__Qwen2.5-7B-deepscaler_4k_step_32"), [1, 0, None])
    write_study(Path("study/UWNSL__Qwen2.5-7B-deepscaler_4k_step_256"), [1, 1, None], "llm_answer_result_check")
    table = imported("study", "report.conventions=paper")
    assert table[["task", "step"]].values.tolist() == [["aime24", 0], ["aime24", 32], ["aime24", 256]]
    assert table.accuracy.tolist() == pytest.approx([0, 1 / 3, 2 / 3])
    last = load_outcomes("run").tail(3)
    assert (last.response.tolist(), last.reward.tolist(), last.correct.tolist()) == (
        ["a", "b", "c"],
        [0, 1, 2],
        [1, 1, 0],
    )


def test_pythias_scores_give_curves_and_say_what_they_cannot(real_data, capsys):
    source = real_data / "checkpoint_runs/pythia_160m_zero_shot"
    table = imported(source).set_index(["task", "step"])
    published = json.loads((source / "160m_step143000.json").read_text())["results"]
    assert table.accuracy["arc_easy", 143000] == pytest.approx(published["arc_easy"]["acc_norm"])
    assert table.accuracy["lambada_openai", 143000] == pytest.approx(published["lambada_openai"]["acc"])
    assert len(table.loc["piqa"]) == 27
    assert "need per-problem results" in capsys.readouterr().out
    assert pd.read_csv("run/report/forgetting.csv").empty


@pytest.mark.parametrize(
    "name", ["gemma3_gsm8k", "mmlu_pro_plus", "olot_gsm8k", "math_perturbed", "llama3.1_8b_leaderboard"]
)
def test_real_lm_eval_folders(real_data, name):
    source = real_data / "lm_eval_outputs" / name
    assert len(imported(source))
    samples = [json.loads(line) for path in source.glob("samples_*") for line in path.read_text().splitlines()]
    outcomes = load_outcomes("run")
    assert (len(outcomes), outcomes.correct.sum()) == (len(samples), sum(each["exact_match"] for each in samples))


def test_lm_eval_steps_come_from_folders_and_protocols_are_not_mixed(real_data, refused):
    for step, time in ((0, "13-42"), (500, "13-31")):
        Path(f"loop/checkpoint-{step}/model").mkdir(parents=True)
        for path in (real_data / "lm_eval_outputs/gemma3_gsm8k").glob(f"*{time}*"):
            shutil.copyfile(path, f"loop/checkpoint-{step}/model/{path.name}")
    assert imported("loop").step.tolist() == [0, 500]
    (results,) = Path("loop/checkpoint-500/model").glob("results*")
    results.write_text(results.read_text().replace('"num_fewshot": 5', '"num_fewshot": 0'))
    assert "another num_fewshot" in refused("import", "source=loop", "out=other")


def test_lm_evals_older_sample_files():
    for step, acc in ((0, 0.0), (5, 1.0)):
        arguments, scores = [["q", " a"], ["q", " b"]], [[-2.0 + 2 * acc, False], [-1.0, False]]
        sample = {"doc_id": 3, "target": 0, "arguments": arguments, "filtered_resps": scores, "acc": acc}
        write_rows(Path(f"old/step{step}/results.json"), [{"results": {"piqa": {"acc,none": acc}}}])
        Path(f"old/step{step}/pretrained__x_piqa.jsonl").write_text(json.dumps([sample], indent=2))
    assert imported("old")[["accuracy", "chance"]].values.tolist() == [[0, 0.5], [1, 0.5]]
    assert load_outcomes("run")[["problem_id", "answer", "reference"]].values.tolist() == [
        ["3", "B", "A"],
        ["3", "A", "A"],
    ]


def test_a_step_that_a_corrected_file_no_longer_has_leaves_the_report():
    assert imported(saved(CLEAN.replace("10,", '"1,000",'))).step.tolist() == [0, 1000]
    assert imported(saved(CLEAN)).step.tolist() == [0, 10]


def write_call(folder, model, shares, samples=True):
    """Two filters, in a sample file that names neither."""
    results = {task: {"exact_match,strict": 0.0, "exact_match,loose": share} for task, share in shares.items()}
    call = {"results": results, "config": {"model_args": f"pretrained={model}"}, "group_subtasks": {"both": ["a", "b"]}}
    write_rows(Path(folder, "results_1.json"), [call])
    for task in {"a", "b"} & shares.keys() if samples else ():
        rows = [
            {"doc_id": n, "exact_match": float(loose and n < 10 * shares[task])} for loose in (0, 1) for n in range(10)
        ]
        write_rows(Path(folder, f"samples_{task}_1.jsonl"), rows)


def test_lm_evals_groups_filters_a_named_base_and_a_guard_with_no_samples(refused):
    write_call("all/x", "/r/sft/checkpoint-500", {"both": 0.2, "a": 0.1, "b": 0.3, "guard": 0.8})
    write_call("all/y", "/r/rl/checkpoint-100", {"both": 0.8, "a": 0.9, "b": 0.7, "guard": 0.2})
    table = imported("all", "model=sft/checkpoint-500", "eval.filter=loose", "report.target=both")
    assert table.query("task == 'both'")[["step", "accuracy", "problems"]].values.tolist() == [
        [0, 0.2, 20],
        [100, 0.8, 20],
    ]
    checks = pd.read_csv("run/report/checks.csv").set_index("task")  # the guard has no number of problems
    assert checks.loc["guard", ["verdict", "status"]].tolist() == ["not tested", "inconclusive"]
    write_call("all/z", "/r/rl/final", {"a": 0.9})
    assert "nothing says the step of /r/rl/final" in refused("import", "source=all", "out=other")
