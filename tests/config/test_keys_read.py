"""A key that a command would ignore is refused."""

from pathlib import Path

import pytest
from commands import snapshot, tf_train
from released import TRAINING, copy_released

import tf_train as package
from tf_train.cli.help import COMMANDS
from tf_train.config.keys import KEYS_READ, check_known


@pytest.fixture
def folder(tmp_path, monkeypatch, computed):
    monkeypatch.chdir(copy_released(2, tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("command", "key", "reader"),
    [
        ("eval", "guard.tasks=[drift]", "run"),
        ("eval", "train.lr=0.1", "train"),
        ("eval", "phases.more={method:sft}", "run"),
        ("eval", "sample.k=2", "sample"),
        ("run", "export.step=2", "export"),
        ("run checkpoints=trainer_output", "train.steps=2", "train"),
        ("demo", "source=results.csv", "import"),
        ("train", "report.target=pick", "report"),
        ("train tasks=[pick.jsonl]", "report.margin=0.1", "run"),
        ("train", "eval.limit=2", "eval"),
        ("grade", "eval.samples=4", "eval"),
        ("grade", "eval.per_task.sums.max_tokens=4", "eval"),
        ("import source=results.csv", "eval.per_task={quiz:{limit:4}}", "eval"),
        ("report", "dry_run=true", "eval"),
        ("sample", "eval.until_decided=true", "eval"),
        ("sample", "eval.per_task.sums.samples=4", "eval"),
        ("sample", "reward.gpus=2", "grade"),
        ("export", "eval.dtype=float16", "eval"),
        ("status", "tasks=[drift]", "eval"),
        ("doctor", "model=model", "run"),
    ],
)
def test_it_is_refused_with_the_commands_that_read_it(folder, refused, command, key, reader):
    before = snapshot(folder)
    said = refused(*command.split(), "out=run", key)
    assert f"does not read {key.partition('=')[0]}" in said
    assert reader in said.rstrip(".").rpartition(": ")[2].split(", ")
    assert snapshot(folder) == before


def test_keys_that_count_only_beside_another(folder, refused):
    assert "dry_run=true" in refused("run", "out=run", "plan.gpus=8")
    assert "Give one" in refused("sample", "out=run", "tasks=[sums.jsonl]", "sample.prompts=1+1")
    tf_train("train", *TRAINING, "tasks=[pick.jsonl]", "eval.limit=2")
    tf_train("train", *TRAINING, "guard.tasks=[pick.jsonl]", "report.margin=0.1", "eval.limit=2", "dry_run=true")


@pytest.mark.parametrize("command", ["eval", "run", "grade", "sample sample.prompts=1+1", "eval dry_run=true"])
def test_settings_for_a_task_that_is_not_there(folder, refused, command):
    assert "no such task" in refused(*command.split(), "out=run", "eval.per_task.mmlu.grader=exact")


@pytest.mark.verl
def test_verl_keys_for_a_trainer_that_is_not_used(folder, refused):
    assert "no GRPO phase" in refused("train", "out=run", "train.verl.grpo.algorithm.use_kl_in_reward=true")


def test_a_study_file_may_hold_the_keys_of_every_command(folder):
    Path("study.yaml").write_text("out: run\ntrain: {lr: 0.1}\nguard: {tasks: [drift]}\nsample: {k: 2}\n")
    for command in ("status", "eval"):
        tf_train(command, "study=study.yaml")


def test_from_python(folder):
    with pytest.raises(package.UserError, match=r"does not read guard\.tasks"):
        package.evaluate(out="run", guard={"tasks": ["drift"]})
    with pytest.raises(package.UserError, match=r"does not read eval\.samples"):
        package.TemporalSampler("run", samples=4)


def test_the_table_has_every_command_and_only_real_keys():
    assert KEYS_READ.keys() == COMMANDS.keys()
    for key in set().union(*KEYS_READ.values()):
        check_known(key)
