"""`train.replay`: whose responses they are, what share of the loss they get, and what they must not overlap."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import metrics, tf_train
from tiny import load_plainly, log_likelihood, make_model, sums, write_rows

from tf_train.tasks.drift_prompts import drift_task
from tf_train.training.data.schedule import ScheduledRows


@pytest.fixture
def keys(model, tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(6, 12)))
    small = ["train.batch_size=4", "train.replay_tokens=24", "train.lora_rank=4"]
    return ["study=sft", f"model={model}", "train.data=sums.jsonl", *small, "out=out"]


def stored(out="out"):
    (path,) = Path(out, "replay").iterdir()
    return [json.loads(line) for line in path.read_text().splitlines()]


def scheduled(out, phase="sft"):
    rows = ScheduledRows(Path(out, "trainer", phase))
    return [rows[place].tokens for place in range(len(rows))]


def test_variants_share_one_draw_and_the_tasks_rows(keys, trained, computed):
    variants = ["variants.a.train.replay=0.25", "variants.b.train.replay=0.5"]
    tf_train("train", *keys, "train.epochs=1", *variants)
    assert [job.plan.steps for job in trained] == [2, 2, 3], "an epoch is one pass over the task's rows"
    replayed = [row["prompt_tokens"] + row["response_tokens"] for row in stored()]
    assert len(replayed) == 6 == len({row["prompt"] for row in stored()})
    plain, quarter, half = map(scheduled, ["out", "out/runs/a", "out/runs/b"])
    assert quarter == [*plain[:3], replayed[0], *plain[3:6], replayed[1]]
    assert half == [row for at in (0, 2, 4) for row in (*plain[at : at + 2], *replayed[at : at + 2])]
    assert {
        (job.checkpoint.step, job.decoding.temperature, job.decoding.top_p, job.decoding.top_k) for job in computed
    } == {(0, 1, 1, 0)}
    opening = computed[0].requests[0].tokens
    assert opening[:2] == [1, 5], "<s><user>: the model writes the user's turn"

    before, drawn = stored(), len(computed)
    tf_train("train", "out=out/runs/a", "train.epochs=2")
    assert (len(computed), scheduled("out/runs/a")[:8]) == (drawn, quarter)
    tf_train("train", "out=out/runs/b", "train.epochs=2")
    assert (stored()[:6], len(stored())) == (before, 12)


def test_a_users_prompts_never_include_those_that_measure_drift(keys, trained, capsys, refused):
    asked = drift_task().problems[3].question
    Path("prompts.txt").write_text(
        "\n".join([asked.upper().replace("\n", " "), "Name a bird.", "7+1=", "Name a fish."])
    )
    keys += ["train.steps=2", "train.replay=0.5", "train.replay_prompts=prompts.txt"]
    write_rows(Path("test.jsonl"), sums([(7, 1)]))
    tf_train("train", *keys, "tasks=[test.jsonl]")
    assert "self-replay leaves out 2 of the prompts in prompts.txt" in capsys.readouterr().err
    assert sorted(row["prompt"] for row in stored()) == ["Name a bird."] * 2 + ["Name a fish."] * 2
    assert len({row["response"] for row in stored()}) == 4

    write_rows(Path("mine.jsonl"), [{"question": "name a fish"}])
    tf_train("eval", "out=out", "tasks=[mine.jsonl]", status=2)
    assert "It would show too little drift" in capsys.readouterr().err
    write_rows(Path("quiz.jsonl"), [{"question": "name a fish", "answer": "cod"}])
    assert "too little loss" in refused("eval", "out=out", "tasks=[quiz.jsonl]")
    Path("prompts.txt").write_text("Name a tree.")
    assert "train.replay_prompts does not give the prompts" in refused("train", *keys)
    Path("prompts.txt").write_text(asked.replace("\n", " "))
    tf_train("train", *keys, "out=other", status=2)
    assert "has no usable prompt" in capsys.readouterr().err


def test_a_recovery_phase_needs_no_data_and_a_base_model_no_template(keys, trained, tmp_path):
    plain = make_model(tmp_path / "plain", template=None)
    tf_train("train", *keys, f"model={plain}", "train.steps=1", "phases.back={method:sft,replay:1,steps:2}")
    assert scheduled("out", "back") == [[1, *row["response_tokens"]] for row in stored()]
    assert len(stored()) == 8


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["study=grpo", "train.replay=0.2"], "kl_loss_coef"),
        (["train.replay=1"], "train.data would go unused"),
        (["train.replay=0.01", "train.steps=2"], "leaves no row for one of its two parts"),
        (["train.replay=0.5", "train.replay_prompts=absent.txt"], "no such file"),
        ([], "has no effect without self-replay"),
    ],
)
def test_refusals(keys, refused, more, message):
    assert message in refused("train", *keys, *more)


@pytest.mark.trainer
def test_the_share_of_the_rows_is_the_share_of_the_loss(keys, model):
    """The first step's loss is the base model's."""
    tf_train("train", *keys, "train.steps=1", "train.replay=0.5")
    rows, base, nats, counts = ScheduledRows(Path("out/trainer/sft")), load_plainly(model, model), [], []
    for row in map(rows.__getitem__, range(4)):
        start = row.learn.index(True)
        nats.append(-log_likelihood(base, row.tokens[:start], row.tokens[start:]))
        counts.append(len(row.tokens) - start)
    assert sum(counts[2:]) > 4 * sum(counts[:2]), "a mean over tokens would drown the task"
    task, replay = sum(nats[:2]) / sum(counts[:2]), np.mean(np.divide(nats[2:], counts[2:]))
    assert metrics(Path("out"))[0]["loss"] == pytest.approx((task + replay) / 2, rel=1e-4)
    assert sum(nats) / sum(counts) != pytest.approx((task + replay) / 2, rel=1e-3)
