"""`train.epochs`, more steps for a finished run, `train.drop_overlap`, and what a dry run says of the data."""

import shutil
import tracemalloc
from dataclasses import replace

import pytest
import torch
from commands import metrics, snapshot, tf_train
from released import TRAINING, copy_released
from safetensors.torch import load_file
from tiny import make_adapter, sums, write_rows

from tf_train.config.compose import compose_config
from tf_train.config.stages import TrainingConfig
from tf_train.data.json_file import read_json
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.pipeline.prepared_study import settle_study_command
from tf_train.run_folder.folder import RunFolder
from tf_train.training import run_trainer
from tf_train.training.data.schedule import ScheduledRows
from tf_train.training.data.study_data import StudyData

ROWS = sums((n, 1) for n in range(10))


@pytest.fixture
def keys(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "sums.jsonl", ROWS)
    return ["study=sft", f"model={model}", "train.data=sums.jsonl", "train.batch_size=4", "out=out"]


@pytest.fixture
def trained_rows(monkeypatch, renderer):
    """In the place of VERL, which leaves what a finished phase leaves. Gives the rows of the last phase."""
    rows = []

    def train_phase(job, schedule, lock, supervisor):
        schedule.write(job.folder)
        job.write()
        written = ScheduledRows(job.folder)
        rows[:] = [renderer.tokenizer.decode(written[n].tokens) for n in range(len(written))]
        run_trainer.checkpoint_commit.staging_folder(job, job.plan.end).mkdir(parents=True)
        job.run.metrics.touch()
        run_trainer.checkpoint_commit.commit(job, job.plan.end)

    monkeypatch.setattr(run_trainer, "train_phase", train_phase)
    return rows


def planned(*keys):
    request = compose_config(keys)
    config = TrainingConfig.of(settle_study_command(request, scores=False).study)
    return StudyData(None).plan(config, None, RunFolder("out"))


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        (["train.epochs=2"], [5]),
        (["train.epochs=1"], [3]),
        (["train.epochs=0.4"], [1]),
        (["train.epochs=3", "train.max_rows=4"], [3]),
        (["train.epochs=2", "phases.b={method:sft,steps:7}", "phases.c={method:sft,epochs:4}"], [5, 7, 10]),
    ],
)
def test_epochs_become_steps(keys, more, steps):
    assert [plan.steps for plan in planned(*keys, *more)[0]] == steps


def test_steps_or_epochs(keys, trained_rows, refused, tmp_path):
    assert "Give one of them" in refused("train", *keys, "train.epochs=1", "train.steps=2")
    (tmp_path / "own.yaml").write_text("train: {epochs: 4}\nphases: {a: {method: sft}}")
    assert planned(*keys, "study=own.yaml", "train.steps=2")[0][0].steps == 2
    tf_train("train", *keys, "train.epochs=2")
    assert [trained_rows.count(row) for row in set(trained_rows)] == [2] * 10
    assert [planned(*more)[0][0].steps for more in (["out=out"], ["out=out", "train.steps=9"])] == [5, 9]


def test_more_epochs_go_on_with_the_same_rows(keys, trained_rows):
    tf_train("train", *keys, "train.epochs=1")
    before = list(trained_rows)
    tf_train("train", "out=out", "train.epochs=2")
    assert (trained_rows[:12], len(trained_rows)) == (before, 20)
    assert read_json(RunFolder("out").checkpoints / "step_5/checkpoint.json")["parent"] == 3


@pytest.mark.parametrize(
    ("first", "then", "said"),
    [
        (["train.verl.sft.optim.lr_scheduler_type=cosine"], "train.steps=4", "cosine learning-rate schedule"),
        (["train.verl.sft.optim.lr_warmup_steps_ratio=0.5"], "train.steps=4", "warms up for a share of all steps"),
        (["phases.next={method:sft,steps:1}"], "train.steps=4", "the phase next has gone on from its end"),
        ([], "train.steps=4", "no longer has the optimiser's state"),
        ([], "train.steps=1", "train.steps was 2, and is now 1"),
    ],
)
def test_steps_that_cannot_change(keys, trained_rows, refused, tmp_path, first, then, said):
    tf_train("train", *keys, "train.steps=2", *first)
    if "state" in said:
        shutil.rmtree(tmp_path / "out/trainer")
    before = snapshot(tmp_path / "out")
    for more in ([], ["dry_run=true"]):
        assert said in refused("train", *keys, *first, then, *more)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.trainer
def test_more_steps_give_the_weights_of_one_longer_run(keys, tmp_path):
    """The longer run is a plain AdamW loop over the same rows, with VERL's default settings."""
    from transformers import AutoModelForCausalLM

    tf_train("train", *keys, "train.steps=2", "train.lr=0.01")
    tf_train("train", "out=out", "train.steps=4")
    assert [line["step"] for line in metrics(tmp_path / "out")] == [1, 2, 3, 4]
    model, rows = AutoModelForCausalLM.from_pretrained(keys[1][6:]), ScheduledRows(tmp_path / "out/trainer/sft")
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.01), []
    for start in range(0, 16, 4):
        total, batch = 0, [rows[n] for n in range(start, start + 4)]
        for row in batch:
            tokens, learn = torch.tensor(row.tokens), torch.tensor(row.learn[1:])
            logits = model(tokens[None]).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits[learn], tokens[1:][learn], reduction="sum")
        loss = total / sum(sum(row.learn) for row in batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    assert [line["loss"] for line in metrics(tmp_path / "out")] == pytest.approx(losses, abs=1e-3)
    for name, tensor in load_file(tmp_path / "out/checkpoints/step_4/model.safetensors").items():
        torch.testing.assert_close(tensor, model.state_dict()[name], atol=2e-3, rtol=0)


def test_overlapping_rows_are_left_out_and_stay_so(keys, trained_rows, refused, tmp_path, capsys):
    assert "needs the test problems" in refused("train", *keys, "train.drop_overlap=true")
    held_out = [{"system": "Add.", "instruction": row["problem"], "output": row["answer"]} for row in ROWS[:2]]
    write_rows(tmp_path / "test.jsonl", held_out)
    command = ["train", *keys, "train.drop_overlap=true", "train.epochs=1"]
    tf_train(*command, "tasks=[test.jsonl]")
    assert sorted(row[9:13] for row in trained_rows) == [row["problem"] for row in ROWS[2:]]
    assert "Left out 2 of the 10 rows of sums.jsonl" in capsys.readouterr().err
    assert [(each.rows, each.of) for each in RunFolder("out").state.training.overlap] == [(0, 8)]

    write_rows(tmp_path / "later.jsonl", ROWS[5:6])
    tf_train(*command, "tasks=[later.jsonl]")
    said = capsys.readouterr().err
    assert "already done" in said
    assert "1 of the 8 training rows of phase sft match a test problem of later" in said


def test_the_fingerprint_of_a_mixture_is_the_released_one(keys, tmp_path):
    write_rows(tmp_path / "other.jsonl", [{"prompt": " é ", "response": "b"}])
    (data,) = planned(*keys, "train.data=[sums.jsonl,other.jsonl]")[1].values()
    contents = [
        [0.5, [fingerprint([{"role": "user", "content": q}, {"role": "assistant", "content": a}], "") for q, a in rows]]
        for rows in ([row.values() for row in ROWS], [("é", "b")])
    ]
    assert data.record().data_fingerprint == fingerprint(contents)


def test_a_released_run_is_still_done(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy_released(2, tmp_path))
    before = snapshot(tmp_path / "run")
    tf_train("train", *TRAINING)
    assert "already done" in capsys.readouterr().err
    assert snapshot(tmp_path / "run") == before


def test_memory_does_not_hold_the_rows(keys, tmp_path, monkeypatch):
    monkeypatch.setattr("tf_train.training.data.example._BYTES_IN_MEMORY", 1000)
    path = write_rows(tmp_path / "sums.jsonl", [{"prompt": f"{n} " * 1000, "response": "a"} for n in range(1000)])
    (plan,), _ = planned(*keys)
    tracemalloc.start()
    try:
        examples = StudyData(None).examples("sums.jsonl", replace(plan, max_rows=900))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(examples) == 900
    assert peak < path.stat().st_size / 10


def test_a_dry_run_says_what_the_command_would(keys, model, refused, tmp_path, capsys):
    write_rows(tmp_path / "bad.jsonl", [{"foo": "a"}])
    for key in ("train.data=bad.jsonl", "train.data=[sums.jsonl,bad.jsonl]", "tasks=[bad.jsonl]", "eval.steps=[7]"):
        assert refused("train", *keys, key, "dry_run=true") == refused("train", *keys, key)
    assert "It has: foo" in refused("train", *keys, "train.data=[gsm8k,bad.jsonl]", "dry_run=true")

    tf_train("run", *keys, "tasks=[sums.jsonl]", "train.epochs=2", "dry_run=true")
    printed, said = capsys.readouterr()
    assert "steps 1 to 5" in printed
    assert "10 of the 10 training rows of phase sft match a test problem of sums" in said

    for name in ("checkpoint-1", "final"):
        make_adapter(tmp_path / "theirs" / name, model, 0)
    tf_train("eval", "checkpoints=theirs", f"model={model}", "tasks=[sums.jsonl]", "dry_run=true")
    assert "final is left out" in capsys.readouterr().err


@pytest.mark.parametrize("values", ["1e-5,1e-4", "[1e-5,1e-4]"])
@pytest.mark.parametrize("key", ["train.lr", "phases.sft.lr", "eval.temperature", "eval.per_task.a.top_p"])
def test_several_values_for_a_key_of_one(key, values):
    with pytest.raises(UserError, match=f"{key} takes one value.*its own out=: {key}=1e-05, then {key}=0.0001"):
        compose_config(["study=sft", f"{key}={values}"])


def test_the_advice_for_a_list_or_a_text_can_be_typed():
    for argument, advice, value in [
        ("tasks=a,b", "tasks=[a,b]", ["a", "b"]),
        ("description=[a,b]", 'description="[a,b]"', "[a,b]"),
    ]:
        with pytest.raises(UserError) as error:
            compose_config([argument])
        assert advice in str(error.value)
        assert getattr(compose_config([advice]).config, argument.partition("=")[0]) == value
