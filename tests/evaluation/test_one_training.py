"""Checkpoints that a later command names join a run only if they are of the same training."""

import json
import shutil
from pathlib import Path

import pytest
from commands import tf_train
from tiny import make_adapter, make_model, make_run
from trainers import stored_scores

from tf_train.pipeline.report import swept_path
from tf_train.run_folder.folder import RunFolder


def train(model, name, steps, seed=0, logs=False, **options):
    for step in steps:
        folder = make_adapter(Path(name.format(step)), model, seed + step, **options)
        if logs:
            history = [{"step": each, "loss": seed + 1 / each} for each in range(5, step + 1, 5)]
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))


def kept():
    """All but the record of the failure."""
    files = [Path("out/config.yaml"), *Path("out").rglob("*.parquet"), *Path("out/report").rglob("*.csv")]
    return {path: path.read_bytes() for path in files}


def paths(*steps):
    return [swept_path(RunFolder("out"), step) for step in steps]


@pytest.mark.parametrize(
    ("ours", "theirs", "steps", "options"),
    [
        ("a/checkpoint-{}", "b/checkpoint-{}", (20, 40), {}),
        ("a/checkpoint-{}", "b/checkpoint-{}", (10, 30), {}),
        ("a/checkpoint-{}", "b/checkpoint-{}", (40,), {}),
        ("m/lr1_step_{}", "m/lr2_step_{}", (20, 40), {}),
        ("a/checkpoint-{}", "a/checkpoint-{}", (20, 40), {"r": 2}),
        ("a/checkpoint-{}", "a/checkpoint-{}", (20, 40), {"logs": True}),
        ("a/checkpoint-{}", "a/checkpoint-{}", (10, 20), {}),
    ],
)
def test_another_training_of_the_same_base_is_refused(evaluate, model, ours, theirs, steps, options):
    train(model, ours, (10, 30), logs="logs" in options)
    evaluate(f"checkpoints=[{ours.format(10)},{ours.format(30)}]")
    before = kept()
    train(model, theirs, steps, seed=100, **options)
    listed = ",".join(map(theirs.format, steps))
    assert "outcomes of other checkpoints" in evaluate(f"checkpoints=[{listed}]", status=2)
    assert kept() == before


def test_full_weights_of_another_model_are_refused(evaluate):
    for name, step in [("a", 10), ("a", 30), ("b", 20), ("b", 40)]:
        make_model(Path(f"{name}/checkpoint-{step}"), seed=step)
    evaluate("checkpoints=[a/checkpoint-10,a/checkpoint-30]")
    for entries in ("[b/checkpoint-20,b/checkpoint-40]", "{20:b/checkpoint-20}", "b"):
        assert "outcomes of other checkpoints" in evaluate(f"checkpoints={entries}", status=2)
    assert list(stored_scores("out")) == [10, 30]


def test_more_of_the_same_training_are_added_and_the_earlier_stay_found(evaluate, model, capsys):
    train(model, "a/checkpoint-{}", (10, 20, 30, 40))
    evaluate("checkpoints=[a/checkpoint-10,a/checkpoint-30]")
    evaluate("checkpoints={20:a/checkpoint-20}")
    assert evaluate.steps == [20]
    shutil.move("a", "moved")
    evaluate("checkpoints=moved/checkpoint-40")
    assert evaluate.steps == [40]
    assert paths(10, 20, 30, 40) == [str(Path(f"moved/checkpoint-{step}").absolute()) for step in (10, 20, 30, 40)]

    evaluate("eval.system_prompt=Hello")
    assert sorted(evaluate.steps) == [0, 10, 20, 30, 40]
    tf_train("export", "out=out", "export.step=30", "export.to=shipped")
    assert Path("shipped/model.safetensors").exists()
    capsys.readouterr()
    tf_train("sample", "out=out", "sample.prompts=Hi", "sample.k=4", "sample.t=4", "eval.max_tokens=1")
    assert sorted(each["step"] for each in json.loads(capsys.readouterr().out)["responses"]) == [10, 20, 30, 40]

    shutil.rmtree("moved/checkpoint-10")
    assert "already done" in evaluate("eval.system_prompt=Hello")
    assert (list(stored_scores("out")), paths(10)) == ([0, 10, 20, 30, 40], [""])


def test_the_trainers_log_ties_a_resumed_training_to_checkpoints_that_are_gone(evaluate, model):
    train(model, "first/checkpoint-{}", (10, 20), logs=True)
    evaluate("checkpoints=first")
    shutil.rmtree("first")
    train(model, "resumed/checkpoint-{}", (30,), logs=True)
    evaluate("checkpoints=resumed")
    assert list(stored_scores("out")) == [0, 10, 20, 30]


def test_a_training_that_was_started_over_at_other_steps(evaluate, model):
    train(model, "a/checkpoint-{}", (10, 30), logs=True)
    evaluate("checkpoints=a")
    train(model, "a/checkpoint-{}", (20, 40), seed=100, logs=True)
    assert "are of two trainings" in evaluate(status=2)
    for step in (10, 30):
        shutil.rmtree(f"a/checkpoint-{step}")
    evaluate()
    assert list(stored_scores("out")) == [0, 20, 40]


def test_a_branch_does_not_join_the_run_that_it_left(evaluate, model):
    make_run("first", model, steps=(2, 4))
    make_run("branch", model, steps=(3, 5))
    shutil.copytree("first/checkpoints/step_2", "branch/checkpoints/step_2")
    evaluate("checkpoints=first")
    assert "may be two branches" in evaluate("checkpoints=branch", status=2)
