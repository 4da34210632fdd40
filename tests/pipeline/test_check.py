"""`check`, from a command to its exit status."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from commands import snapshot, tf_train
from tiny import change_tensors, write_rows

import tf_train as package

PASS, FAIL, INCONCLUSIVE = 0, 3, 4
TEXTS = "tasks=[texts.jsonl]"


def verdict(out="out"):
    record = json.loads(Path(out, "report/verdict.json").read_text())
    return record["status"], record["step"]


def save(step, factor):
    """The base, with its logits times `factor`. Below 0, it prefers what the base thinks least likely."""
    folder = shutil.copytree("base", Path(f"saved/checkpoint-{step}"), dirs_exist_ok=True)
    change_tensors(folder, lambda tensors: tensors | {"model.norm.weight": factor * tensors["model.norm.weight"]})


@pytest.fixture
def keys(model, tmp_path, monkeypatch, computed):
    """Step 1 is far from the base, and steps 2 and 3 are the base itself."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "base")
    for step, factor in ((1, -1), (2, 1), (3, 1)):
        save(step, factor)
    write_rows(Path("texts.jsonl"), [{"text": f"Text {n} says {n * n} and more."} for n in range(200)])
    return ["checkpoints=saved", "model=base", "out=out"]


def test_an_unchanged_checkpoint_passes_and_a_broken_one_fails(keys, computed):
    tf_train("check", *keys, TEXTS, status=PASS)
    assert verdict() == ("pass", 3)
    computed.clear()
    tf_train("check", "out=out", "check.step=1", status=FAIL)
    assert (verdict(), computed) == (("fail", 1), [])
    assert "check" not in yaml.safe_load(Path("out/config.yaml").read_text())


def test_without_tasks_it_scores_drift_and_a_few_prompts_decide_nothing(keys):
    tf_train("check", *keys, "eval.limit=3", "eval.max_tokens=2", status=INCONCLUSIVE)
    assert verdict() == ("inconclusive", 3)
    assert set(pd.read_csv("out/report/drift.csv").task) == {"drift"}


@pytest.mark.parametrize(("more", "steps", "status"), [([], {0, 2, 3}, PASS), (["check.step=1"], {0, 1}, FAIL)])
def test_the_checked_step_is_scored_whatever_eval_steps_says(keys, computed, more, steps, status):
    tf_train("check", *keys, TEXTS, "eval.steps=[2]", *more, status=status)
    assert set(pd.read_csv("out/report/likelihood.csv").step) == steps
    assert yaml.safe_load(Path("out/config.yaml").read_text())["eval"]["steps"] == [2]


@pytest.mark.parametrize("dry_run", ["dry_run=false", "dry_run=true"])
def test_what_cannot_be_checked_is_refused_before_any_work(keys, refused, computed, dry_run):
    assert "there is no step 7" in refused("check", *keys, "check.step=7", dry_run)
    assert "no checkpoint to check" in refused("check", "model=base", "out=out", dry_run)
    assert (computed, Path("out").exists()) == ([], False)


def test_full_weights_need_their_base(keys, refused):
    assert "Set model=" in refused("check", "checkpoints=saved", TEXTS, "out=out")


def test_a_dry_run_names_the_step_and_writes_nothing(keys, capsys):
    tf_train("check", *keys, "eval.steps=[1]", "dry_run=true")
    printed = capsys.readouterr().out
    assert "Would check step 3" in printed
    assert "at each of 3 checkpoints" in printed
    assert not Path("out").exists()


@pytest.mark.parametrize("step", [2, 3])
def test_a_checkpoint_that_cannot_be_scored_never_passes(keys, step):
    Path(f"saved/checkpoint-{step}/model.safetensors").write_bytes(b"cut short")
    tf_train("check", *keys, TEXTS, status=1)
    tf_train("check", "out=out", status=1)


@pytest.mark.parametrize("gone", [["saved"], ["base"], ["saved/checkpoint-3"], ["saved", "base"]], ids=str)
def test_stored_results_are_judged_once_the_weights_are_gone(keys, gone):
    tf_train("eval", *keys, TEXTS)
    for folder in gone:
        shutil.rmtree(folder)
    tf_train("check", "out=out", status=PASS)
    assert verdict() == ("pass", 3)
    tf_train("check", "out=out", "check.step=1", status=FAIL)


def test_a_step_that_is_gone_and_lacks_a_task_never_passes(keys):
    tf_train("eval", *keys, TEXTS)
    shutil.rmtree("saved/checkpoint-3")
    shutil.copy("texts.jsonl", "others.jsonl")
    tf_train("check", "out=out", "tasks=[others.jsonl]", status=1)
    tf_train("check", "out=out", status=1)


def test_a_named_checkpoint_does_not_pass_for_a_later_one_that_the_run_holds(keys, refused):
    tf_train("check", *keys, TEXTS, status=PASS)
    assert "check.step=1" in refused("check", *keys, "checkpoints=saved/checkpoint-1")
    tf_train("check", *keys, "checkpoints=saved/checkpoint-1", "check.step=1", status=FAIL)


def test_weights_that_have_changed_are_scored_again(keys):
    tf_train("check", *keys, TEXTS, status=PASS)
    save(3, -1)
    tf_train("check", "out=out", status=FAIL)


def test_the_last_trained_step_is_no_blend_and_is_not_passed_over(run, capsys):
    """The run has trained steps 2 and 4, and step 5 is a blend."""
    tf_train("check", "out=run", "dry_run=true")
    assert "Would check step 4" in capsys.readouterr().out
    shutil.rmtree(run / "checkpoints/step_4")
    for path in run.glob("outcomes/step_4-*"):
        path.unlink()
    tf_train("check", "out=run", status=1)


def test_imported_results_from_the_command_line_and_from_python(tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    right = {0: 800, 10: 400, 20: 775, 30: 800}
    rows = [
        {"task": "quiz", "step": step, "problem_id": n, "correct": n < count}
        for step, count in right.items()
        for n in range(1000)
    ]
    pd.DataFrame(rows).to_csv("results.csv", index=False)
    tf_train("import", "source=results.csv", "out=out")
    before = snapshot(tmp_path)
    tf_train("check", "out=out", "check.step=10", "dry_run=true")
    assert snapshot(tmp_path) == before
    for step, status in ((10, FAIL), (20, INCONCLUSIVE), (30, PASS)):
        tf_train("check", "out=out", f"check.step={step}", status=status)
    assert "check.step" in refused("check", "out=out", "check.step=7")
    assert "imported results" in refused("check", "out=out", "tasks=[drift]")
    assert package.check(out="out", check={"step": 10}).verdict["status"] == "fail"
    assert verdict() == ("fail", 10)
    assert package.check(out="out").verdict["status"] == "pass"
