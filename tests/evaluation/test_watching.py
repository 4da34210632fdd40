import json
import shutil
import threading
import time
from pathlib import Path

import pytest
from tiny import load_plainly, make_adapter, make_model
from trainers import plain_scores, stored_scores, write_shards
from transformers import Trainer, TrainingArguments

from tf_train import load_outcomes
from tf_train.config.schema import Eval
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.evaluation import watch
from tf_train.evaluation.runner import SweepRunner
from tf_train.pipeline.while_training import last_gpus
from tf_train.runtime.machine import Machine


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 0.2)


def beside(trainer):
    thread = threading.Thread(target=trainer, daemon=True)
    thread.start()
    return thread


def wait_for_report_of(step):
    path, deadline = Path("out/report/accuracy.csv"), time.monotonic() + 60
    while not (path.exists() and f"pick,{step}," in path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainers_checkpoints_are_scored_as_they_appear_until_its_last(evaluate, model):
    settings = TrainingArguments("made", max_steps=6, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[])
    Trainer(load_plainly(model, model), settings, train_dataset=[{"input_ids": [1, 9, 8], "labels": [1, 9, 8]}]).train()

    def trainer():
        for step in (2, 4, 6):
            name = f"checkpoint-{step}"
            Path("theirs", name).mkdir(parents=True)
            Path("theirs", name, "model.safetensors").write_bytes(
                Path("made", name, "model.safetensors").read_bytes()[:99]
            )
            time.sleep(0.4)
            shutil.copytree(Path("made", name), Path("theirs", name), dirs_exist_ok=True)
            wait_for_report_of(step)
            shutil.rmtree(f"theirs/checkpoint-{step - 2}", ignore_errors=True)

    thread = beside(trainer)
    assert "Training has finished" in evaluate("checkpoints=theirs", f"model={model}", "eval.watch=true")
    thread.join()
    expected = {
        step: pytest.approx(plain_scores(model, Path(f"made/checkpoint-{step}")), abs=1e-4) for step in (2, 4, 6)
    }
    assert stored_scores("out") == {0: pytest.approx(plain_scores(model, model))} | expected
    assert evaluate.steps == [0, 2, 4, 6]


def test_verls_tracker_decides_and_a_quiet_trainer_ends_the_watch(evaluate, model):
    for step in (1, 2):
        write_shards(Path(f"theirs/global_step_{step}/actor"), load_plainly(model, model), model)
    Path("theirs/global_step_2/actor/model_world_size_3_rank_1.pt").write_bytes(b"")
    Path("theirs/latest_checkpointed_iteration.txt").write_text("1")
    said = evaluate("checkpoints=theirs", "eval.watch=true", "eval.watch_minutes=0.02", status=2)
    assert said.index("No new checkpoint for") < said.index("step 2 is not scored")
    assert list(stored_scores("out")) == [1]


def test_it_waits_for_the_first_checkpoint_and_scores_a_rewritten_one_again(evaluate, model):
    first, second = (make_adapter(Path(name), model, len(name)) for name in ("a", "bb"))
    full = make_model(Path("last"), seed=5)
    (full / "trainer_state.json").write_text(json.dumps({"global_step": 2, "max_steps": 2}))

    def trainer():
        time.sleep(0.3)
        shutil.copytree(first, "theirs/checkpoint-1")
        wait_for_report_of(1)
        shutil.copytree(second, "theirs/checkpoint-1", dirs_exist_ok=True)
        shutil.copytree(full, "theirs/checkpoint-2")

    beside(trainer)
    evaluate("checkpoints=theirs", "eval.watch=true")
    assert stored_scores("out")[1] == pytest.approx(plain_scores(model, second), abs=1e-4)
    assert evaluate.steps == [0, 1, 1, 2]


def test_training_and_scoring_get_different_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,4,5,6,7")
    node = Machine(gpus=6, cores=64)
    concurrent = WorkerResources.of(Eval(workers=1, gpus_per_worker=2, engine="transformers"), node)
    assert (concurrent.left_for_training().gpus, last_gpus(concurrent)) == (4, "6,7")
    with pytest.raises(UserError, match="leaves none for training"):
        WorkerResources.of(Eval(workers=6, engine="transformers"), node).left_for_training()


def test_old_outcomes_do_not_return_while_a_rewritten_checkpoint_waits(evaluate, model, monkeypatch):
    make_adapter(Path("theirs/checkpoint-1"), model, 1)
    evaluate("checkpoints=theirs")
    make_adapter(Path("theirs/checkpoint-1"), model, 5)
    make_adapter(Path("theirs/checkpoint-2"), model, 2)

    def one_at_a_time(runner, checkpoints, *rest, take_in=SweepRunner._take_in):
        for each in checkpoints:
            take_in(runner, [each], *rest)

    monkeypatch.setattr(SweepRunner, "_take_in", one_at_a_time)
    evaluate("eval.watch=true", "eval.watch_minutes=0")
    assert load_outcomes("out").step.tolist() == [0, 1, 2]
