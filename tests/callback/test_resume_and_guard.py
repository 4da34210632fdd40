"""Deleted checkpoints, resumes, the guard, several processes, and what is refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import able
import pytest
import with_trainer
from commands import in_namespace, tf_train
from tiny import make_model
from trainers import plain_scores, stored_scores, write_task
from transformers import TrainerCallback
from with_trainer import (
    SMALL,
    Damage,
    assert_same_results,
    load,
    make_trainer,
    measures,
    stored,
    stored_steps,
    write_known,
    write_sums,
)

from tf_train import ForgettingCallback, Run, RunError, UserError
from tf_train.config.compose import compose_config
from tf_train.config.schema import ABILITY_TASKS
from tf_train.pipeline.commands import run_command
from tf_train.pipeline.report import swept_path
from tf_train.run_folder.folder import RunFolder


class EndAt(TrainerCallback):
    def __init__(self, step):
        self._step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self._step


def _train(base, callbacks, lora=None, resume=None, folder="trained", **arguments):
    trainer = make_trainer(load(base, lora), base, folder, callbacks, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def _pick(out="run", **keys):
    return ForgettingCallback(out, [write_task(Path())], **keys)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_resumed_run_with_one_checkpoint_left_is_whole(base, lora, computed):
    arguments = {"max_steps": 6, "save_total_limit": 1}
    whole = _train(base, [ForgettingCallback("whole", "drift", SMALL)], lora, folder="once", **arguments)
    _train(base, [ForgettingCallback("run", "drift", SMALL), EndAt(4)], lora, **arguments)
    computed.clear()
    resumed = _train(base, [ForgettingCallback("run", "drift", SMALL)], lora, resume=True, **arguments)

    assert ({job.checkpoint.step for job in computed}, stored_steps("run")) == ({6}, [0, 2, 4, 6])
    assert measures(resumed.state.log_history) == measures(whole.state.log_history)
    tf_train("eval", "out=run")
    assert_same_results("run", "whole")
    tf_train("export", "out=run", "export.step=6")
    assert Path("run/export/model.safetensors").exists()


def test_advice_says_that_its_checkpoint_is_deleted(base):
    """Step 2 is the model that knows every answer, and step 4 is ruined."""
    knowing = make_model(Path("knowing").absolute(), seed=1)

    class Learn(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.load_state_dict(load(knowing).state_dict())

    callback = ForgettingCallback("run", write_known(Path("known.jsonl"), knowing))
    _train(base, [Learn(), Damage(4), callback], save_total_limit=1)
    assert Run("run").table("ship").loc[0, ["step", "deleted"]].tolist() == [2, True]
    assert "Its weights are no longer found." in Path("run/report/findings.md").read_text()
    with pytest.raises(UserError, match=r"the checkpoint of step 2 is gone\. .* there: 0, 4"):
        run_command("export", compose_config(["out=run"]), print)


def test_a_resume_from_an_earlier_checkpoint_leaves_no_stale_score(base):
    quiet = {"max_steps": 6, "logging_steps": 100}  # so no logged loss tells the two trainings apart
    _train(base, [_pick()], **quiet)
    first = stored_scores("run")
    _train(base, [Damage(3), _pick(), EndAt(4)], resume="trained/checkpoint-2", **quiet)

    expected = {0: first[0], 2: first[2], 4: pytest.approx(plain_scores(base, Path("trained/checkpoint-4")), abs=1e-4)}
    assert (stored_scores("run"), expected[4] != first[4]) == (expected, True)
    assert Path("trained/checkpoint-6").exists()
    tf_train("check", "out=run", status=4)
    assert (stored_steps("run"), Run("run").verdict["step"]) == ([0, 2, 4], 4)

    _train(base, [], resume="trained/checkpoint-4", **quiet)
    tf_train("eval", "out=run")
    assert stored_scores("run")[6] == pytest.approx(plain_scores(base, Path("trained/checkpoint-6")), abs=1e-4)


def test_a_training_that_starts_over_replaces_the_first_and_one_elsewhere_is_refused(base):
    _train(base, [_pick()])
    _train(base, [_pick()], max_steps=3, save_steps=3)
    assert stored_steps("run") == [0, 3]
    with pytest.raises(UserError, match="holds the results of another training"):
        _train(base, [_pick()], folder="other")
    _train(base, [_pick()], resume="trained/checkpoint-3", folder="continued", max_steps=6, save_steps=3)
    folders = [str(Path(each).absolute()) for each in ("trained/checkpoint-3", "continued/checkpoint-6")]
    assert [swept_path(RunFolder("run"), step) for step in (3, 6)] == folders
    assert stored_steps("run") == [0, 3, 6]


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_callback_that_is_added_on_a_resume_scores_the_true_base(base, lora):
    _train(base, [EndAt(2)], lora)
    _train(base, [_pick()], lora, resume=True)
    folders = {0: base, 2: Path("trained/checkpoint-2"), 4: Path("trained/checkpoint-4")}
    assert stored_scores("run") == {n: pytest.approx(plain_scores(base, each), abs=1e-4) for n, each in folders.items()}


def test_a_model_that_was_loaded_from_its_checkpoint_needs_its_base_named(base):
    _train(base, [EndAt(2)])
    with pytest.raises(UserError, match=r"Name that model: ForgettingCallback\(model="):
        _train(Path("trained/checkpoint-2"), [_pick()], resume=True)
    _train(Path("trained/checkpoint-2"), [_pick(model=base)], resume=True)
    assert stored_scores("run")[0] == pytest.approx(plain_scores(base, base), abs=1e-4)


def test_the_guard_stops_at_the_first_loss_and_can_be_overruled(base, capsys):
    known, gentle = write_known(Path("known.jsonl"), base), {"max_steps": 10, "learning_rate": 1e-6}
    assert _train(base, [ForgettingCallback("held", known, stop=True)], folder="a", **gentle).state.global_step == 10

    assert _train(base, [Damage(5), ForgettingCallback("run", known, stop=True)], **gentle).state.global_step == 6
    stop = RunFolder("run").state.guard
    assert (stop.step, stop.last_step, stop.keep, stop.evidence) == (6, 6, 4, "it falls past the margin on known")
    assert f"Keep step 4: {Path('trained/checkpoint-4').absolute()}" in capsys.readouterr().err
    tf_train("status", "out=run")
    assert "Training: ended by the guard" in capsys.readouterr().out
    tf_train("check", "out=run", status=3)

    _train(base, [ForgettingCallback("run", known, stop=True)], resume=True, **gentle)
    assert (stored_steps("run"), RunFolder("run").state.guard) == ([0, 2, 4, 6], stop)
    assert _train(base, [ForgettingCallback("run", known)], resume=True, **gentle).state.global_step == 10
    assert RunFolder("run").state.guard is None


def test_the_guard_watches_the_abilities_that_the_base_has(tmp_path, capsys):
    untaught, taught = able.make_untaught(tmp_path / "untaught", width=32, vocabulary=800), ["abilities_stopping"]
    base = able.fine_tune(untaught, tmp_path / "base", able.lessons(untaught, taught, limit=60), 12, 1e-2)
    unasked = {name: {"limit": 2, "max_tokens": 2} for name in ABILITY_TASKS if name not in taught}
    settings = {"limit": 60, "per_task": unasked | {"abilities_stopping": {"max_tokens": 24}}}
    trainer = make_trainer(load(base), base, "trained", max_steps=8, learning_rate=1e-6, per_device_train_batch_size=1)
    trainer.processing_class.pad_token = "<end>"
    for callback in Damage(3), ForgettingCallback("run", ["abilities"], settings, stop=True):
        trainer.add_callback(callback)
    trainer.train()

    logged = measures(trainer.state.log_history)
    assert [round(logged[step]["forgetting/accuracy/abilities_stopping"]) for step in logged] == [1, 1, 0]
    stop, outcomes = RunFolder("run").state.guard, Run("run").outcomes
    assert (stop.step, stop.keep, stop.task) == (4, 2, "abilities_stopping")
    assert "abilities_refusals is not guarded, since the base model gets only 0 of" in capsys.readouterr().err
    assert set(outcomes.query("task == 'abilities_refusals'")["step"]) == {0}
    tf_train("check", "out=run", status=3)
    assert Run("run").outcomes.equals(outcomes)


def test_a_diverged_checkpoint_ends_training_only_under_the_guard(base):
    assert _train(base, [Damage(3, float("nan")), _pick()], max_steps=6).state.global_step == 6
    assert (stored_steps("run"), [*RunFolder("run").state.evaluation.sweep.failed]) == ([0, 2], [4, 6])
    with pytest.raises(RunError, match=r"step 4 is saved, but the guard cannot judge it: .* not a number"):
        _train(base, [Damage(3, float("nan")), _pick("guarded", stop=True)], folder="other", max_steps=6)


def test_only_the_steps_that_are_asked_for_are_scored(base):
    _train(base, [_pick(eval={"every": 4})], max_steps=10)
    assert stored_steps("run") == [0, 4, 8, 10]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval": {"limt": 4}}, "Did you mean eval.limit"),
        ({"eval": {"limit": 0}}, "eval.limit"),
        ({"eval": {"engine": "vllm"}}, "its own copy of the weights"),
        ({"eval": {"workers": 2}}, "does not read eval.workers"),
        ({"eval": {"until_decided": True}}, "the trainer has moved on"),
        ({"judge": {"model": "a/b"}}, "does not read judge.model"),
        ({"stop": "yes"}, "True or False"),
        ({"tasks": []}, "tasks is empty"),
        ({"out": ""}, "out"),
    ],
)
def test_bad_keys_are_refused_at_once(keys, message):
    with pytest.raises(UserError, match=message):
        ForgettingCallback(**{"out": "run"} | keys)


def _sharded(trainer):
    trainer.model.lm_head.weight.ds_id = 0  # as ZeRO-3 marks it


@pytest.mark.parametrize(
    ("keys", "arguments", "change", "message"),
    [
        ({"tasks": ["nope.jsonl"]}, {}, None, "nope.jsonl"),
        ({"out": "trained"}, {}, None, "would write the same files"),
        ({"eval": {"steps": [3]}}, {}, None, "step 3 is not saved"),
        ({}, {"save_strategy": "no"}, None, "save_strategy"),
        ({}, {}, _sharded, "needs the whole model in one process"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(base, keys, arguments, change, message):
    callback = ForgettingCallback(**{"out": "run", "tasks": "drift"} | keys)
    trainer = make_trainer(load(base), base, "trained", [callback], **arguments)
    if change:
        change(trainer)
    with pytest.raises(UserError, match=message):
        trainer.train()
    assert (trainer.state.global_step, RunFolder("run").is_scored) == (0, False)


def test_two_processes_score_once_and_stop_together(base, tmp_path):
    write_known(tmp_path / "known.jsonl", base), write_sums(tmp_path)
    (tmp_path / "grader.py").write_text("def always(response, reference):\n    return True\n")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*in_namespace("--net", "ip link set lo up"), *torchrun, with_trainer.__file__, base, tmp_path]
    subprocess.run(command, check=True, timeout=900, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    first, second = (json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert (first["same"], [*first["measures"]], first["stopped_at"]) == (True, ["0", "2", "4"], 4)
    assert "no_such_task.jsonl" in first["refusal"]
    assert stored("run")["outcomes"]["correct"].tolist() == [True] * 12
