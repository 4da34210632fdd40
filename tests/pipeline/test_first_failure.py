"""`check` stops at its first failure, and `drift` once it is decided. A partial run never passes for a whole one."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from commands import tf_train
from tiny import change_tensors, write_rows

PASS, FAIL, INCONCLUSIVE = 0, 3, 4
KEYS = ["model=base", "checkpoints=saved", "out=out", "eval.max_tokens=6"]


@pytest.fixture(autouse=True)
def asked(model, tmp_path, monkeypatch, computed):
    """Step 1 is the base itself. Step 2 gives every token the same logit, and so writes only the first."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "base")
    shutil.copytree(model, "saved/checkpoint-1")
    mute = shutil.copytree(model, Path("saved/checkpoint-2"))
    change_tensors(mute, lambda own: own | {"model.norm.weight": 0 * own["model.norm.weight"]})
    write_rows(Path("texts.jsonl"), [{"text": f"Text {n} says {n * n} and more."} for n in range(100)])
    return lambda: Counter(job.checkpoint.step for job in computed for _ in job.requests)


def verdict():
    return json.loads(Path("out/report/verdict.json").read_text())


def checked():
    return {each["task"]: (each["status"], each["problems"]) for each in verdict()["checks"]}


def test_a_plain_takeover_fails_on_twenty_prompts_and_nothing_is_advised_until_the_rest_is_scored(
    asked, refused, capsys
):
    tf_train("check", *KEYS, "tasks=[texts.jsonl,drift]", "report.target=texts", status=FAIL)
    assert (asked(), checked()) == ({0: 20, 2: 20}, {"drift": ("fail", 20)})
    assert any("texts" in each for each in verdict()["not_checked"])
    assert not (verdict()["advice"] or {}).get("step")
    assert "`tf-train repair " in capsys.readouterr().out.partition("\nNext: ")[2].partition("\n")[0]
    assert "check.everything=true" in refused("export", "out=out")

    tf_train("check", "out=out", "check.everything=true", status=FAIL)
    assert {name: count for name, (_, count) in checked().items()} == {"drift": 200, "texts": 100}
    assert asked() == dict.fromkeys([1, 2], 2 * 200 + 100) | {0: 3 * 200 + 100}, "nothing is computed twice"
    assert pd.read_csv("out/report/drift.csv").kl.notna().all()


def test_a_step_that_does_not_fail_gets_every_prompt_and_so_do_the_others():
    tf_train("check", *KEYS, "tasks=[drift,texts.jsonl]", "check.step=1", status=PASS)
    assert checked() == {"drift": ("pass", 200), "texts": ("pass", 100)}
    assert pd.read_csv("out/report/drift.csv").set_index("step").takeover.to_dict() == {0: False, 1: False, 2: True}


def test_a_check_that_is_interrupted_between_two_tasks_leaves_no_pass(computed):
    def interrupt(job):
        if job.has_passages:
            raise KeyboardInterrupt

    shutil.rmtree("saved/checkpoint-2")
    computed.interfere = interrupt
    tf_train("check", *KEYS, "tasks=[drift,texts.jsonl]", status=130)
    tf_train("report", "out=out")
    assert (verdict()["status"], checked()) == ("inconclusive", {"drift": ("pass", 200)})


def test_the_failure_stands_once_the_weights_are_gone():
    tf_train("check", *KEYS, "tasks=[drift,texts.jsonl]", status=FAIL)
    shutil.rmtree("saved")
    tf_train("check", "out=out", status=FAIL)


@pytest.mark.parametrize(("steps", "prompts"), [([2], 20), ([1, 2], 200)])
def test_a_sweep_of_drift_stops_once_every_checkpoint_is_decided(steps, prompts):
    """However wide the margin, few prompts pass nothing: a rare habit would not show among them."""
    tf_train("eval", *KEYS, "tasks=[drift]", "eval.until_decided=true", "report.margin=0.3", f"eval.steps={steps}")
    table = pd.read_csv("out/report/drift.csv")
    assert (set(table.prompts), table.kl.notna().all()) == ({prompts}, True)


def test_progress_and_status_name_every_checkpoint_while_the_base_draws_its_samples(computed, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    computed.interfere = interrupt
    tf_train("eval", *KEYS, "tasks=[drift]", "eval.limit=10", status=130)
    assert f"{10 + 3 * 2 * 10} outcomes at 3 checkpoints" in capsys.readouterr().err
    tf_train("status", "out=out")
    assert "0 of 30 drift responses; left: steps 0, 1, 2" in capsys.readouterr().out


def test_results_that_a_run_has_in_full_are_not_cut_down_to_a_first_look():
    tf_train("eval", *KEYS, "tasks=[drift]", "eval.steps=[1]")
    for step in (3, 4, 5):
        shutil.copytree("saved/checkpoint-2", f"saved/checkpoint-{step}")
    tf_train("check", *KEYS, "tasks=[drift]", status=FAIL)
    table = pd.read_csv("out/report/drift.csv").set_index("step")
    assert (checked(), table.kl.notna().to_dict()) == ({"drift": ("fail", 200)}, {0: True, 1: True, 5: False})


def test_a_task_whose_results_have_just_been_set_aside_is_missed():
    keys = [*KEYS, "tasks=[drift,texts.jsonl]", "eval.per_task.drift.limit=100"]
    tf_train("eval", *keys)
    tf_train("check", *keys, "eval.dtype=bfloat16", status=FAIL)
    assert "texts and step 1, which check did not reach" in verdict()["not_checked"]


@pytest.mark.parametrize("is_cached", [False, True])
def test_checkpoints_that_were_not_reached_are_not_taken_for_ruled_out(is_cached):
    keys = [*KEYS, "tasks=[drift,texts.jsonl]"] if is_cached else [*KEYS, "tasks=[drift]"]
    if is_cached:
        tf_train("eval", *keys, "eval.limit=20", "out=earlier")
    tf_train("check", *keys, status=FAIL)
    assert (verdict()["advice"], checked()) == (None, {"drift": ("fail", 20)})
    assert f"{'texts and ' * is_cached}step 1, which check did not reach" in verdict()["not_checked"]
