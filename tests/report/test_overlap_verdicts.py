"""Problems that overlap the training data are in no verdict."""

import pytest
from stored_outcomes import store_fine_tune

from tf_train import Run


def overlapping(out, task, ids, problems=None, **settings):
    run = store_fine_tune(out, [40], [0.1], **settings)
    count = {"phase": "sft", "task": task, "rows": 99, "of": 99, "problems": problems or len(ids)}
    run.save_settings({"overlap": [count | {"problem_ids": list(map(str, ids))}]})
    return Run(out)


@pytest.mark.parametrize(("trained_on", "gain", "step"), [(10, 0.6, 10), (40, 0, None)])
def test_the_verdict_and_the_advice_use_the_other_problems(tmp_path, trained_on, gain, step):
    run = overlapping(tmp_path, "holdout", range(trained_on))
    (check,) = (each for each in run.verdict["checks"] if each["task"] == "holdout")
    assert (check["change"], check["problems"]) == (pytest.approx(gain), 60 - trained_on)
    assert (run.verdict["advice"]["step"], run.verdict["advice"]["gain"]) == (step, pytest.approx(gain))
    assert run.answer[1].startswith(f"Overlap. The training data overlaps {trained_on} problems of holdout.")
    assert run.table("accuracy").accuracy.tolist() == [0, 40 / 60]


@pytest.mark.parametrize(("ids", "problems"), [(range(60), 60), (range(10), 40)], ids=["all", "not all listed"])
def test_a_memorised_task_is_not_tested(tmp_path, ids, problems):
    run = overlapping(tmp_path, "holdout", ids, problems)
    assert run.table("summary").set_index("task").verdict["holdout"] == "not tested"
    assert (run.verdict["status"], run.verdict["advice"]["step"], run.verdict["advice"]["gain"]) == (
        "inconclusive",
        None,
        None,
    )
    assert "overlap the training data" in run.answer[1]


def test_a_prompt_that_was_trained_on_is_no_general_prompt(tmp_path):
    run = overlapping(tmp_path, "drift", range(12), taken_over=[10], on_prompts=12)
    assert [run.verdict["checks"][0][key] for key in ("measure", "change", "problems")] == ["takeover", 0, 12]
