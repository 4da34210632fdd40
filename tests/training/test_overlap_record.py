"""The record of overlap is complete, however a run comes to be scored."""

import shutil
from pathlib import Path

import pytest
from commands import snapshot, tf_train
from released import copy_released
from tiny import write_rows

from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.drift_prompts import drift_task
from tf_train.training.data.study_data import TrainedRows

SUMS = [{"problem": f"{n}+1=", "answer": str(n + 1)} for n in range(40)]
TRAIN = ["train", "study=sft", "train.data=rows.jsonl", "train.steps=1", "train.batch_size=2", "train.lora_rank=4"]
EVAL = ["eval", "tasks=[sums.jsonl]", "eval.max_tokens=1", "eval.limit=2"]


@pytest.fixture
def train(tmp_path, monkeypatch, model, trained, computed):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), SUMS[8:])
    write_rows(Path("sums.jsonl"), SUMS[:20])
    return lambda *keys: tf_train(*TRAIN, f"model={model}", "out=run", *keys)


@pytest.fixture
def reads(monkeypatch):
    phases, read = [], TrainedRows.read
    monkeypatch.setattr(TrainedRows, "read", lambda self, phase: phases.append(phase.name) or read(self, phase))
    return phases


def record(out="run", task="sums", phase="sft"):
    (found,) = (each for each in RunFolder(out).state.training.overlap if (each.task, each.phase) == (task, phase))
    return found


def ids(*where, **more):
    found = record(*where, **more)
    assert (found.problems, found.unchecked) == (len(found.problem_ids), None)
    return list(map(int, found.problem_ids))


def test_a_later_task_is_compared_whole_and_again_only_when_it_changes(train, reads):
    train()
    tf_train(*EVAL, "out=run")
    assert ids() == list(range(8, 20))
    before = snapshot(Path("run"))
    tf_train("eval", "out=run")
    tf_train("train", "out=run")
    assert snapshot(Path("run")) == before
    tf_train("eval", "out=run", "eval.limit=9")
    assert (ids(), reads) == (list(range(8, 20)), ["sft"])
    write_rows(Path("sums.jsonl"), SUMS[6:12])
    tf_train("eval", "out=run")
    assert ids() == [2, 3, 4, 5]


@pytest.mark.parametrize("checkpoints", ["run", "[run/checkpoints/step_1]"])
def test_a_sweep_into_another_folder_carries_the_counts(train, checkpoints):
    train()
    tf_train(*EVAL, f"checkpoints={checkpoints}", "out=new")
    assert ids("new") == list(range(8, 20))


def test_what_training_compared_needs_no_data_later(train):
    train("tasks=[sums.jsonl]")
    Path("rows.jsonl").unlink()
    tf_train(*EVAL, "out=run")
    tf_train(*EVAL, "checkpoints=run", "out=new")
    assert ids() == ids("new") == list(range(8, 20))


def test_data_that_is_gone_or_changed_is_not_checked_until_it_is_back(train, reads, capsys):
    train()
    Path("rows.jsonl").unlink()
    tf_train(*EVAL, "out=run")
    assert "no such file" in record().unchecked and record().unchecked in capsys.readouterr().err
    write_rows(Path("rows.jsonl"), SUMS)
    for _ in range(2):
        tf_train("eval", "out=run")
    assert ("no longer has" in record().unchecked, record().problem_ids, len(reads)) == (True, [], 2)
    write_rows(Path("rows.jsonl"), SUMS[8:])
    tf_train("eval", "out=run")
    assert ids() == list(range(8, 20))


def test_each_run_of_a_study_has_the_overlap_of_its_own_rows(train, trained):
    write_rows(Path("other.jsonl"), SUMS[:24])
    keys = ["train.holdout=3", "train.max_rows=12", "seeds=[0,1]", "variants.other.train.data=other.jsonl"]
    train(*keys)
    train(*keys, "tasks=[sums.jsonl]", "out=named")
    tf_train(*EVAL, "tasks=[sums.jsonl,holdout]", "out=run")
    found = [[ids(each.path) for each in (run, *run.runs_inside())] for run in map(RunFolder, ["run", "named"])]
    assert found[0] == found[1] and len({tuple(each) for each in found[0]}) == 4
    assert ids(task="holdout") == []


def test_a_branch_has_the_overlap_of_the_phases_that_it_inherited(train):
    train()
    write_rows(Path("more.jsonl"), SUMS[:2])
    train("train.data=more.jsonl", "branch_from=run/checkpoints/step_1", "out=branch")
    shutil.rmtree("run")
    tf_train(*EVAL, "out=branch")
    phases = RunFolder("branch").state.training.all_phases
    assert [ids("branch", phase=each.name) for each in phases] == [list(range(8, 20)), [0, 1]]


def test_a_prompt_that_was_trained_on_is_no_general_prompt(train):
    asked = drift_task().problems[5]
    write_rows(Path("rows.jsonl"), [{"prompt": each, "response": "Yes."} for each in (asked.question, "Other")])
    train()
    tf_train(*EVAL, "tasks=[drift]", "out=run")
    assert record(task="drift").problem_ids == [asked.id]


def test_eval_completes_a_released_folder(tmp_path, monkeypatch, computed):
    monkeypatch.chdir(copy_released(3, tmp_path))
    assert (record().problems, len(record().problem_ids)) == (12, 10)
    tf_train("eval", "out=run")
    assert ids() == ids("run/runs/low_lr") == [4, 5, 6, 7, 8, 10, 11, 14, 15, 16, 17, 18]
    assert ids(task="holdout") == [1]
