"""The commands from Python, and `Run`."""

import html
import subprocess
import sys
from pathlib import Path

import hydra
import pandas as pd
import pytest
from commands import snapshot
from matplotlib.figure import Figure

import tf_train
from tf_train.config.compose import compose_keywords
from tf_train.pipeline.api import plain_values

UNGUARDED_SCRIPT = """\
import os, signal, sys
from pathlib import Path
import tf_train
from mine import is_short

assert not {"torch", "pandas", "ray"} & set(sys.modules), "importing tf_train is quick"
with open("started", "a") as file:
    file.write("once")
def surroundings():
    return dict(os.environ), [signal.getsignal(each) for each in signal.valid_signals()]

before = surroundings()
run = tf_train.evaluate(
    out=Path("mine"), checkpoints={7: Path("trainer_output/checkpoint-20")}, model="model", tasks=("sums.jsonl",),
    eval={"limit": 2, "max_tokens": 2, "grader": is_short},
)
assert surroundings() == before and "ray" not in sys.modules
assert run.table("accuracy")[["step", "accuracy"]].values.tolist() == [[0, 1], [7, 1]]
"""


@pytest.mark.trainer
def test_a_sweep_from_an_unguarded_script_leaves_its_caller_as_it_was(run):
    Path("mine.py").write_text("def is_short(response):\n    return len(response) < 100\n")
    Path("script.py").write_text(UNGUARDED_SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    assert Path("started").read_text() == "once"


def test_an_import_returns_its_run_and_raises_where_the_command_would_exit(run, capsys):
    imported = tf_train.import_results(source=Path("results.csv"), out="new", report={"target": "quiz"})
    assert "Read 60 outcomes" in capsys.readouterr().err
    assert imported.table("accuracy").accuracy.tolist() == [15 / 20, 4 / 20, 11 / 20]
    assert imported.table("ship").target.tolist() == ["quiz"]
    with pytest.raises(tf_train.UserError, match="no such file"):
        tf_train.import_results(source="absent.csv", out="new")
    with pytest.raises(tf_train.UserError, match=r"Did you mean eval\.limit"):
        tf_train.evaluate(out="run", eval={"limt": 1})
    with pytest.raises(tf_train.UserError, match="top level of a module"):
        tf_train.evaluate(out="run", eval={"grader": lambda response: True})


def test_a_dry_run_prints_its_plan(run, capsys):
    planned = tf_train.train(study="sft", model="model", train={"data": "sums.jsonl"}, dry_run=True, out="planned")
    assert "4 rows, 800 epochs" in capsys.readouterr().out
    assert not planned.path.exists()


@pytest.mark.parametrize("text", ["${out}", r"a\n \${b} \\${c}", "x=[1,2], 'y'"])
def test_text_is_taken_as_it_is(text):
    request = compose_keywords(plain_values({"eval": {"system_prompt": text, "steps": range(2)}, "seed": 1}))
    assert (request.config.eval.system_prompt, request.config.eval.steps) == (text, [0, 1])
    assert request.given == {"eval.system_prompt", "eval.steps", "seed"}


def test_a_run_gives_the_reports_tables_and_writes_nothing(run):
    before, opened = snapshot(run), tf_train.Run("run")
    written = {path.stem for path in run.glob("report/*.csv") if len(pd.read_csv(path))}
    newer_than_the_run = {"checks", "margins", "summary", "turning_points", "variants"}
    assert set(opened.tables) == written | newer_than_the_run
    assert opened.table("accuracy").accuracy.tolist() == pytest.approx(
        opened.outcomes.groupby(["task", "step"]).correct.mean().tolist()
    )
    assert (list(opened.checkpoints), opened.metrics.step.tolist()) == ([2, 4, 5], [1, 2, 3, 4])
    figure = opened.figure("accuracy")
    assert isinstance(figure, Figure)
    labels = [(axes.get_title("left"), axes.get_ylabel()) for axes in figure.axes]
    assert labels == [("pick", "acc_norm (n = 4)"), ("sums", "accuracy (n = 4)")]
    assert tf_train.Run(opened, compare=["sweep"]).table("runs").run.nunique() == 2
    assert snapshot(run) == before
    with pytest.raises(tf_train.UserError, match="Did you mean accuracy"):
        opened.table("acuracy")
    with pytest.raises(tf_train.UserError, match="no figure runs"):
        opened.figure("runs")
    with pytest.raises(tf_train.UserError, match="no run here"):
        tf_train.Run("model")


def test_a_sampler_reads_its_keys_as_the_command_does(run):
    def texts(**keys):
        with tf_train.TemporalSampler("run", k=4, max_tokens=8, **keys) as sampler:
            return [each.text for each in sampler.sample("1+1")[0].responses]

    assert texts(stop="END") == texts(stop=["END"]) != texts(stop=["E", "N", "D"])
    with pytest.raises(tf_train.UserError, match=r"Did you mean eval\.max_tokens"):
        texts(max_token=2)


def test_the_caller_may_be_a_hydra_program(run):
    with hydra.initialize_config_dir(str(run), version_base="1.3"):
        assert tf_train.Run("run", report={"target": "pick"}).table("ship").target.tolist() == ["pick"]
        assert tf_train.train(study="sft", out="run", dry_run=True).path == run
        assert hydra.compose("config").seed == 3


def test_a_notebook_shows_the_findings_as_text(run):
    table = pd.read_csv("results.csv").assign(task="<img src=x>")
    table.to_csv("odd.csv", index=False)
    imported = tf_train.import_results(source="odd.csv", out="odd")
    shown, about_it = imported._repr_html_(), [each for each in imported.findings if "<img src=x>" in each]
    assert about_it
    assert [each for each in about_it if html.escape(each) not in shown] == []
    assert "<img" not in shown
