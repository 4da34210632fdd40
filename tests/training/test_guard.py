"""`guard.tasks` in a study: a model knows 60 answers by construction, and training destroys them."""

import random
import string
from pathlib import Path

import pytest
import torch
from commands import metrics, tf_train
from tiny import load_plainly, sums, write_rows

from tf_train import load_outcomes
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.pipeline.guard import AlternatingSupervisor
from tf_train.run_folder.folder import RunFolder


@pytest.fixture
def keys(model, renderer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, chance, rows = load_plainly(model, model), random.Random(0), []
    for _ in range(60):
        question, choices = "".join(chance.sample(string.ascii_letters, 6)), chance.sample(string.ascii_lowercase, 8)
        with torch.no_grad():
            logits = base(torch.tensor([renderer.encode(f"Question: {question}\nAnswer: ")])).logits[0, -1]
        best = max(choices, key=lambda choice: logits[renderer.encode_more(choice)])
        rows.append({"question": question, "choices": choices, "answer": "ABCDEFGH"[choices.index(best)]})
    write_rows(Path("known.jsonl"), rows)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(8)))
    small = ["train.steps=6", "train.save_every=1", "train.batch_size=4"]
    return ["study=sft", f"model={model}", "train.data=sums.jsonl", *small, "guard.tasks=[known.jsonl]", "out=out"]


def test_a_stop_is_a_finished_run_and_can_be_overruled(keys, trained, computed, capsys):
    trained.adapter = lambda job, step: {"seed": step, "size": 1e-6 if step < 3 else 1}
    keys += ["train.lora_rank=4"]
    tf_train("train", *keys)
    run, printed = RunFolder("out"), capsys.readouterr()
    stop = run.state.guard
    assert (stop.step, stop.last_step, stop.task, stop.keep, saved_steps(run)) == (3, 3, "known", 2, [1, 2, 3])
    assert stop.evidence == "it falls past the margin on known"
    assert f"Keep step 2: {run.checkpoints / 'step_2'}" in printed.err
    assert "guard stopped" in printed.out
    assert [job.checkpoint.step for job in computed] == [0, 1, 2, 3]

    for command in (["run", *keys], ["run", "out=out"], ["run", "out=out", "report.margin=0.1"], ["status", "out=out"]):
        tf_train(*command)
    assert "Training: ended by the guard" in capsys.readouterr().out
    assert (len(trained), len(computed), run.state.guard.margin) == (1, 4, 0.1)

    tf_train("run", "out=out", "guard.tasks=[]")
    assert (trained[-1].resume_step, run.state.guard, set(load_outcomes("out").step)) == (3, None, set(range(7)))


def test_a_model_that_holds_trains_to_its_end_and_a_branch_is_held_to_its_start(keys, trained, computed):
    trained.adapter = lambda job, step: {"seed": 0, "size": 1}
    tf_train("train", *keys, "guard.tasks=[]", "train.lora_rank=4", "train.steps=1", "out=first")
    tf_train("run", *keys, "branch_from=first/checkpoints/step_1", "train.steps=3")
    assert (RunFolder("out").state.guard, saved_steps(RunFolder("out"))) == (None, [1, 2, 3, 4])


def test_an_unknown_task_is_refused(keys, refused):
    assert "unknown task knwn" in refused("run", *keys, "guard.tasks=[knwn]")


@pytest.mark.trainer
@pytest.mark.parametrize(
    "more",
    [
        pytest.param([], marks=pytest.mark.extended, id="sft"),
        pytest.param(["eval.watch=true"], marks=pytest.mark.extended, id="gpus set aside"),
        pytest.param(["train.processes=2"], id="two processes"),
        pytest.param(
            ["study=grpo", "train.max_tokens=4", "train.reward=reward.py:length"], marks=pytest.mark.extended, id="grpo"
        ),
    ],
)
def test_the_real_trainers_stop(keys, computed, more):
    Path("reward.py").write_text("def length(response, *_, **__):\n    return sum(map(ord, response)) % 7\n")
    tf_train("run", *keys, "train.lr=0.1", *more)
    stop = RunFolder("out").state.guard
    assert (stop.step, stop.keep) == (1, 0)
    assert stop.last_step == len(metrics(Path("out"))) <= (2 if "eval.watch=true" in more else 1)


def test_a_watching_process_stops_a_trainer_that_is_at_most_two_checkpoints_ahead(keys, trained, computed):
    trained.adapter = lambda job, step: {"seed": step, "size": 1}
    tf_train("run", *keys, "train.lora_rank=4", "eval.watch=true")
    run = RunFolder("out")
    assert (run.state.guard.step, run.state.guard.keep) == (1, 0)
    assert run.state.guard.last_step == saved_steps(run)[-1] <= 2


@pytest.fixture
def shared_gpus(monkeypatch):
    start = AlternatingSupervisor.__init__
    monkeypatch.setattr(
        AlternatingSupervisor, "__init__", lambda *given, needs_the_gpus: start(*given, needs_the_gpus=True)
    )


def test_a_trainer_that_shares_its_gpus_ends_at_each_look_and_resumes_there(keys, trained, computed, shared_gpus):
    trained.adapter = lambda job, step: {"seed": step, "size": 1e-6 if step < 3 else 1}
    tf_train("train", *keys, "train.lora_rank=4")
    assert ([job.resume_step for job in trained], RunFolder("out").state.guard.last_step) == ([0, 1, 2], 3)


@pytest.mark.trainer
@pytest.mark.extended
def test_a_trainer_that_gives_up_its_gpus_at_each_look_learns_the_same(keys, computed, shared_gpus):
    keys += ["train.steps=3", "train.lr=1e-5"]
    tf_train("train", *keys, "guard.tasks=[]", "out=plain")
    tf_train("run", *keys)
    assert [line["loss"] for line in metrics(Path("out"))] == [line["loss"] for line in metrics(Path("plain"))]


def test_a_guard_for_a_variant_that_is_added_later_stays(keys, trained, computed):
    trained.adapter = lambda job, step: {"seed": step, "size": 1e-6 if job.plan.lr < 0.01 else 1}
    tf_train("run", *keys, "guard.tasks=[]", "tasks=[known.jsonl]", "train.lora_rank=4", "train.steps=2")
    tf_train("run", "out=out", "variants.hot.train.lr=0.5", "guard.tasks=[known.jsonl]")
    tf_train("run", "out=out")
    assert (saved_steps(hot := RunFolder("out/runs/hot")), hot.state.guard.step) == ([1], 1)
