"""What a command takes from its run, and that repeating one changes nothing."""

import random
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import planted
import pytest
import yaml
from commands import snapshot, tf_train
from released import SCORING, TRAINING
from tiny import write_rows

from tf_train import load_outcomes
from tf_train.engines import registry
from tf_train.runtime.machine import Machine
from tf_train.sampling.session import SamplingSession

COMMANDS = [
    ["train", *TRAINING],
    ["train", "out=run"],
    ["train", *TRAINING, "tasks=[pick.jsonl]"],
    ["run", *TRAINING, *SCORING],
    ["eval", "out=run"],
    ["run", "out=run"],
    ["eval", "out=run", "seed=7"],
    ["eval", "out=run", "eval.limit=2"],
    ["eval", "out=run", "eval.steps=[4]"],
    ["eval", "out=run", "tasks=[pick.jsonl]", "data_dir=."],
    ["grade", "out=run", "eval.grader=mine.py:is_short"],
    ["grade", "out=run", "eval.grader=null", "reward.model=log_prob"],
    ["report", "out=run"],
    ["report", "out=run", "report.target=pick", "compare=[sweep]"],
    ["sample", "out=run", "sample.prompts=1+1", "sample.k=2", "eval.max_tokens=2"],
    ["status", "out=run"],
]


@pytest.fixture
def sampled(monkeypatch):
    """The tasks that `sample` drew answers for."""
    tasks, answer = [], SamplingSession.answer
    monkeypatch.setattr(SamplingSession, "answer", lambda session, task: tasks.append(task) or answer(session, task))
    return tasks


@pytest.mark.parametrize("seed", range(3))
def test_repeating_any_command_changes_nothing(run, computed, sampled, seed):
    Path("mine.py").write_text("def is_short(response):\n    return len(response) < 4\n")
    # Between them, the seeds take every command once.
    sequence = random.Random(0).sample(COMMANDS, len(COMMANDS))[seed::3]
    for command in sequence:
        tf_train(*command)
        before = snapshot(run)
        computed.clear()
        sampled.clear()
        tf_train(*command)
        assert (snapshot(run), computed, sampled) == (before, [], []), command
        tf_train("train", *TRAINING)
        assert snapshot(run) == before, ("a finished training, after", command)


def test_a_finished_training_keeps_the_data_folder_and_the_sweeps_seed(run, computed):
    write_rows(Path("d/gsm8k/test.jsonl"), [{"question": "1+1", "answer": "#### 2"}])
    tf_train("eval", "out=run", "tasks=[gsm8k]", "data_dir=d", "seed=7", "eval.samples=2", "eval.max_tokens=2")
    tf_train("train", *TRAINING)
    computed.clear()
    tf_train("eval", "out=run")
    tf_train("run", "out=run")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["seed"], stored["data_dir"], computed) == (7, str(run.parent / "d"), [])


def test_training_takes_what_it_leaves_out_from_the_run_and_says_so(run, capsys, refused):
    tf_train("train", *(key for key in TRAINING if not key.startswith(("seed", "train.lr"))))
    assert "As in the run: seed=3, train.lr=0.01." in capsys.readouterr().err
    assert "train.lr was 0.01" in refused("train", "out=run", "train.lr=0.5").replace("phases.sft", "train")


def test_a_study_file_may_spell_out_a_default_and_a_phase_may_be_named_alone(run, refused, capsys):
    Path("study.yaml").write_text("defaults: [sft]\nseed: 0\n")
    tf_train("train", "study=study.yaml", "out=run", status=2)
    assert "seed was 3, and is now 0" in capsys.readouterr().err
    tf_train("train", "out=run", "phases.sft.lr=0.01", "phases.sft.verl.sft.data.num_workers=0")
    assert "already done" in capsys.readouterr().err
    assert "method must be" in refused("train", "out=run", "phases.other.steps=1")


def test_answers_that_the_release_kept_are_not_drawn_again(run, sampled, capsys):
    (older,) = run.glob("samples/*.jsonl")
    command, answers = ["sample", "out=run", "sample.prompts=1+1", "sample.k=2", "eval.max_tokens=4"], older.read_text()
    (kept := older.with_stem("0a53620dce0f9c62")).write_text(answers)  # as the release names it
    tf_train(*command)
    assert (capsys.readouterr().out, sampled) == (kept.read_text(), [])
    kept.unlink()
    tf_train(*command)
    assert (len(sampled), older.read_text(), set(run.glob("samples/*"))) == (1, answers, {older, kept})


def test_a_run_from_a_gpu_node_on_a_login_node(run, computed, monkeypatch, refused):
    keys = ["out=theirs", "checkpoints=trainer_output", "model=model", "tasks=[pick.jsonl]", "eval.limit=2"]
    with monkeypatch.context() as node:
        # The node decides on vLLM and bfloat16. Its work is done here by the other engine, with no GPU.
        node.setattr(Machine, "here", lambda: Machine(gpus=2, cores=2, planned_gpu_bytes=80 << 30))
        node.setitem(registry.ENGINES, "vllm", registry.ENGINES["transformers"])
        node.setattr(computed, "in_worker", partial(planted.register_engine, "vllm"))
        node.setattr("tf_train.engines.resources.WorkerResources.gpus", 0)
        tf_train("eval", *keys, "eval.gpus_per_worker=2")
    assert Machine.here().gpus == 0
    protocol = (run.parent / f"theirs/protocols/{load_outcomes('theirs').protocol[0]}.json").read_text()
    assert '"vllm"' in protocol and '"bfloat16"' in protocol

    before = snapshot(Path("theirs"))
    computed.clear()
    tf_train("eval", "out=theirs")
    assert "run is scored with vLLM on GPUs, but this machine has no GPU" in refused("eval", *keys, "eval.limit=3")
    assert "needs 2 GPUs" in refused("eval", "out=theirs", "eval.system_prompt=Hello")
    assert (snapshot(Path("theirs")), computed) == (before, [])
    tf_train("eval", *keys, "eval.engine=transformers", "eval.dtype=float32")
    assert len(computed) == 3


def test_a_released_run_keeps_its_engine_and_dtype_on_a_gpu_node(run, capsys):
    keys = ["eval", "out=run", "dry_run=true", "plan.gpus=8"]
    tf_train(*keys, "eval.engine=vllm")
    assert "Scores on 8 GPUs with vllm in bfloat16" in capsys.readouterr().out
    whole = (run / "config.yaml").read_text()
    for state in (whole, whole.partition("\nevaluated:")[0] + "\n"):  # cut where nothing shows it
        (run / "config.yaml").write_text(state)
        tf_train(*keys)
        assert "Scores on 8 GPUs with transformers in float32" in capsys.readouterr().out


def test_a_run_remembers_how_it_is_reported(run, monkeypatch, capsys):
    tf_train("report", "out=run", "report.target=pick", "compare=[sweep]")
    before = snapshot(run / "report")
    assert pd.read_csv(run / "report/runs.csv").run.unique().tolist() == [".", "sweep"]
    assert pd.read_csv(run / "report/ship.csv").target.tolist() == ["pick"]
    tf_train("report", "out=run", "report.target=nothing", status=2)
    monkeypatch.chdir(run)
    tf_train("report", "out=.")
    assert snapshot(run / "report") == before

    shutil.rmtree(run.parent / "sweep")
    tf_train("report", "out=.")
    assert "left out of the comparison" in capsys.readouterr().err
    tf_train("report", "out=.", "compare=[]", "report.target=null")
    tf_train("report", "out=.")
    assert "left out" not in capsys.readouterr().err
    assert pd.read_csv(run / "report/ship.csv").target.tolist() == ["sums"]


def test_a_guard_that_is_added_later_leaves_both_seeds_as_they_were(run, trained):
    tf_train("eval", "out=run", "seed=7")
    tf_train("run", "out=run", "guard.tasks=[pick.jsonl]", "phases.more={method:sft,steps:2}")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["seed"], stored.get("seeds", []), [job.plan.seed for job in trained]) == (7, [], [3])


@pytest.mark.parametrize(
    "command",
    [
        "eval out=imported model=model tasks=[pick.jsonl]",
        "eval out=run checkpoints=trainer_output",
        "eval out=sweep eval.watch=true eval.until_decided=true",
        "eval out=run compare=[absent]",
        "eval out=run judge.model=./absent",
        "run out=run guard.tasks=[holdout_absent]",
        "run out=run eval.grader=absent.py:right",
        "run out=run eval.chat_template=false eval.template_args.enable_thinking=false",
    ],
)
def test_a_dry_run_refuses_as_the_command_does(run, refused, command):
    before = snapshot(run.parent)
    assert refused(*command.split(), "dry_run=true") == refused(*command.split())
    assert snapshot(run.parent) == before
