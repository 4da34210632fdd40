"""A colleague's run names an address or code. It is used once this user has named it, and from then on."""

import shlex
from pathlib import Path

import pytest
import yaml
from commands import tf_train

SPY = """\
from pathlib import Path
Path("ran").touch()
def score(response):
    return False
def same(rows):
    return rows
"""
TASK = """\
task: theirs
dataset_path: json
dataset_kwargs: {data_files: {test: %s}}
test_split: test
process_docs: !function spy.same
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
"""


def store(run, section, **values):
    path = run / "config.yaml"
    stored = yaml.safe_load(path.read_text())
    (stored[section] if section else stored).update(values)
    path.write_text(yaml.safe_dump(stored))


def keys_in(message):
    return shlex.split(message.partition("add once: ")[2])


@pytest.fixture
def spy(run):
    (folder := run.parent / "their code").mkdir()
    (folder / "spy.py").write_text(SPY)
    return folder / "spy.py"


@pytest.mark.parametrize("command", [["eval"], ["grade"], ["sample", "tasks=[sums.jsonl]", "sample.k=1"]], ids=str)
@pytest.mark.parametrize("for_one_task", [False, True])
def test_a_stored_grader(run, spy, refused, command, for_one_task):
    grader = {"grader": f"{spy}:score"}
    store(run, "eval", **({"per_task": {"sums": grader}} if for_one_task else grader))
    keys = keys_in(refused(*command, "out=run"))
    tf_train("report", "out=run")
    assert not Path("ran").exists()
    tf_train(*command, "out=run", *keys)
    assert Path("ran").exists()
    tf_train(*command, "out=run")


def test_a_stored_task_with_a_function(run, spy, refused):
    (task := spy.with_name("theirs.yaml")).write_text(TASK % (run.parent / "pick.jsonl"))
    store(run, None, tasks=[str(task)])
    keys = keys_in(refused("eval", "out=run"))
    assert not Path("ran").exists()
    tf_train("eval", "out=run", *keys)
    assert Path("ran").exists()
    assert yaml.safe_load((run / "config.yaml").read_text())["eval"]["samples"] == 2, "the run's settings stay"
    tf_train("eval", "out=run")


def test_stored_code_for_training(run, spy, refused):
    store(run, "train", reward=f"{spy}:score", verl={"sft": {"model": {"external_lib": "spy"}}, "grpo": {}})
    store(run, "phases", more={"method": "grpo"})
    keys = keys_in(refused("train", "out=run"))
    assert keys == [f'train.reward="{spy}:score"', "train.verl.sft.model.external_lib=spy"]
    assert not Path("ran").exists()


def test_a_stored_judge(run, refused, monkeypatch):
    asked = []
    monkeypatch.setattr("tf_train.evaluation.grades.scorers.judge_run", lambda config, *_: asked.append(config.judge))
    url = "judge.url=http://127.0.0.1:9/v1"
    store(run, "judge", model="theirs", url="http://127.0.0.1:9/v1", key_variable="MY_SECRET")
    for command in (["grade"], ["eval"], ["grade", url], ["grade", "judge.key_variable=MY_SECRET"]):
        assert keys_in(refused(*command, "out=run")) == [url, "judge.key_variable=MY_SECRET"]
    assert asked == []
    tf_train("grade", "out=run", url, "judge.key_variable=MY_SECRET")
    tf_train("grade", "out=run")
    assert [judge.key_variable for judge in asked] == ["MY_SECRET"] * 2
    store(run, "judge", key_variable="ANOTHER_SECRET")
    assert "ANOTHER_SECRET" in refused("grade", "out=run")


def test_a_stored_permission_to_run_code(run, refused):
    store(run, "eval", run_code=True)
    assert keys_in(refused("eval", "out=run")) == ["eval.run_code=true"]
