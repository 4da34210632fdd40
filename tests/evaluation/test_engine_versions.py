"""No curve mixes two versions of an engine, and what an earlier release may have spoiled is scored again."""

import json
import shutil
from pathlib import Path

import pytest
from commands import snapshot, tf_train
from stored_outcomes import store_responses
from templates import model_with_template
from tiny import make_model, make_run, sums, write_rows
from transformers import AutoConfig, AutoModelForSequenceClassification

from tf_train import Run, load_outcomes
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.config.schema import Report
from tf_train.evaluation import engine_versions
from tf_train.evaluation.grades import rewarding
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks import protocol


@pytest.fixture
def install(monkeypatch):
    return lambda version: monkeypatch.setattr(engine_versions, "_installed_version", lambda _: version)


def versions(out="out"):
    """For each task, those of its outcomes."""
    outcomes = load_outcomes(out)
    of = {name: json.loads(Path(out, f"protocols/{name}.json").read_text()) for name in set(outcomes.protocol)}
    return {task: {of[name]["engine_version"] for name in own.protocol} for task, own in outcomes.groupby("task")}


def test_the_protocol_names_the_installed_version(evaluate, model):
    import transformers

    evaluate(f"model={model}")
    assert versions() == {"pick": {transformers.__version__.rpartition(".")[0]}}


def test_the_report_allows_for_the_rounding_of_the_dtype_that_scored(evaluate, model):
    write_rows(Path("texts.jsonl"), [{"text": "One text."}, {"text": "And another one."}])
    for dtype, rounding in (("float32", 0), ("bfloat16", 0.01)):
        evaluate(f"model={model}", "tasks=[texts.jsonl]", f"eval.dtype={dtype}")
        assert [each.rounding for each in RunAnalysis(RunFolder("out"), Report()).texts] == [rounding]


def test_an_upgrade_scores_a_task_anew_only_once_it_needs_more_work(evaluate, model, install):
    make_run("out", model)
    write_rows(Path("sums.jsonl"), sums([(1, 2), (3, 4)]))
    keys = ["tasks=[pick.jsonl,sums.jsonl]", "eval.max_tokens=4", "eval.samples=2"]
    install("5.10")
    evaluate(*keys, "eval.limit=1")
    before = load_outcomes("out").query("task == 'sums'").seed.tolist()
    install("9.1")
    evaluate(*keys, "eval.limit=1")
    assert (evaluate.steps, versions()) == ([], {"pick": {"5.10"}, "sums": {"5.10"}})
    assert "Scoring sums anew with transformers 9.1. The stored results are from 5.10" in evaluate(
        *keys, "eval.limit=2"
    )
    assert (sorted(evaluate.steps), versions()) == ([0, 2, 4], {"pick": {"5.10"}, "sums": {"9.1"}})
    assert set(before) < set(load_outcomes("out").seed)


def test_an_upgrade_never_costs_the_results_of_a_deleted_checkpoint(evaluate, model, install):
    run = make_run("out", model)
    install("9.1")
    evaluate()
    shutil.rmtree(run.checkpoints / "step_2")
    shutil.copytree(make_run("later", model, steps=[6]).checkpoints, run.checkpoints, dirs_exist_ok=True)
    before = snapshot(run.path)
    install("9.2")
    assert "Step 2 cannot be scored again" in (said := evaluate(status=2))
    assert "pip install 'transformers==9.1.*'" in said
    assert snapshot(run.path) == before
    install("9.1")
    evaluate()
    assert evaluate.steps == [6]


def test_the_runs_of_a_study_move_to_a_new_version_together(evaluate, model, install):
    make_run("out", model)
    inside = make_run("out/runs/other", model, steps=[2])
    install("9.1")
    evaluate()
    shutil.copytree("out/checkpoints/step_4", inside.checkpoints / "step_4")
    install("9.2")
    evaluate()
    assert versions() == versions(inside.path) == {"pick": {"9.2"}}


def test_responses_that_were_decoded_with_rounded_scores_are_drawn_again(evaluate, model, monkeypatch, computed):
    write_rows(Path("sums.jsonl"), sums([(1, 2)]))
    keys = [f"model={model}", "tasks=[pick.jsonl,sums.jsonl]", "eval.max_tokens=4", "eval.dtype=bfloat16"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(engine_versions, "known_fault", lambda *_: None)
        evaluate(*keys)
    tf_train("report", "out=out")
    assert [note.partition(":")[0] for note in Run("out").notes if "rely" in note] == [
        "do not rely on the results of sums"
    ]
    assert "Scoring sums again: an earlier tf-train rounded attention scores" in evaluate(*keys)
    assert [bool(job.decoding) for job in computed] == [True]
    assert not [note for note in Run("out").notes if "rely" in note]
    assert "Scoring sums again" not in evaluate(*keys)
    assert computed == []


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "mistral_medium_3_5"])
def test_responses_that_lost_their_marks_are_drawn_again(evaluate, monkeypatch, computed, name):
    keys = [f"model={model_with_template(Path('base').absolute(), name)}", "eval.max_tokens=4"]
    keys.append(f"tasks=[{write_rows(Path('sums.jsonl'), sums([(1, 2)]))}]")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(engine_versions, "known_fault", lambda *_: None)
        earlier_release.setattr(protocol, "lost_its_marks", lambda _: False)
        earlier_release.setattr(Renderer, "own_marks", lambda *_: None)
        evaluate(*keys)
    tf_train("report", "out=out")
    assert [note for note in Run("out").notes if "do not rely" in note and "dropped the marks" in note]
    assert "Scoring sums again: an earlier tf-train dropped the marks" in evaluate(*keys)
    assert len(computed) == 1
    assert "Scoring sums again" not in evaluate(*keys)


def test_a_deleted_checkpoint_with_spoiled_results_is_named_as_it_leaves_the_report(evaluate, model, monkeypatch):
    run = make_run("out", model)
    keys = [f"tasks=[{write_rows(Path('sums.jsonl'), sums([(1, 2)]))}]", "eval.max_tokens=4", "eval.dtype=bfloat16"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(engine_versions, "known_fault", lambda *_: None)
        evaluate(*keys)
    shutil.rmtree(run.checkpoints / "step_4")
    assert "warning: step 4 is gone" in evaluate(*keys)
    assert (set(load_outcomes("out").step), sum("step 4 is gone" in each for each in Run("out").notes)) == ({0, 2}, 1)


def test_a_recheck_is_no_reason_to_score_a_complete_task_anew(evaluate, model, install):
    install("9.1")
    evaluate(f"model={model}", "eval.recheck=true")
    install("9.2")
    evaluate(f"model={model}", "eval.recheck=true")
    assert (evaluate.steps, versions()) == ([], {"pick": {"9.1"}})


def test_a_gemma_2_reward_model_does_not_inherit_the_rewards_that_it_gave_uncapped(tmp_path, computed, monkeypatch):
    scorer = make_model(tmp_path / "scorer", kind="gemma2", head_dim=8)
    config = AutoConfig.from_pretrained(scorer, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(scorer)
    command = ["grade", f"out={store_responses(tmp_path / 'run', ['It is 4.']).path}", f"reward.model={scorer}"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(rewarding, "mended_identity", lambda fingerprint, _: fingerprint)
        tf_train(*command)
    for _ in range(2):
        tf_train(*command)
    assert len(computed) == 2
