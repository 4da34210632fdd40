"""The README's recipes at small size, and the manual against the code."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from commands import CHECKOUT, tf_train
from tiny import make_adapter, sums, write_rows

import tf_train as package
from tf_train.config.keys import walk
from tf_train.config.schema import Config


def recipe(number):
    blocks = re.findall(r"```sh\n(tf-train .*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    return [shlex.split(line)[1:] for line in blocks[number].replace("\\\n", "").splitlines()]


@pytest.fixture
def small(model, tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
    choice = {"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "A"}
    write_rows(Path("data/arc_challenge/test.jsonl"), [choice])
    write_rows(Path("data/aime24/test.jsonl"), sums([(1, 1)]))
    for split, first in (("train", 1), ("test", 5)):
        write_rows(
            Path(f"data/gsm8k/{split}.jsonl"), [{"question": f"{first}+{n}", "answer": "#### 2"} for n in (0, 1)]
        )
    return [f"model={model}", "data_dir=data", "eval.max_tokens=2"]


def test_the_plan_of_a_finetune(small, capsys):
    write_rows(Path("tickets.jsonl"), [{"prompt": f"Ticket {n}", "response": "BILLING"} for n in range(320)])
    tf_train(*recipe(0)[0], *small, "dry_run=true")
    printed = capsys.readouterr().out
    assert "288 rows, 3 epochs. 8 checkpoints: 7, 14," in printed
    assert "holdout: 32 problems, 1 generated for each, and scored by likelihood" in printed
    assert "drift: 200 problems" in printed
    assert not Path("runs").exists()


@pytest.mark.trainer
def test_train_and_sweep(small):
    (command,) = recipe(1)
    tf_train(*command, *small, "train.steps=2", "train.save_every=1", "train.batch_size=2")
    assert pd.read_csv("runs/sft/report/forgetting.csv").checkpoints.tolist() == [2, 2]


def test_sweep_and_sample(small, model, capsys):
    for step in range(1, 5):
        make_adapter(Path(f"trainer_output/checkpoint-{step}"), model, step)
    write_rows(Path("questions.jsonl"), [{"question": "1+1="}])
    for command in recipe(2):
        tf_train(*command, *small)
    assert pd.read_csv("runs/mine/report/temporal_sampling.csv").t.max() == 4
    assert capsys.readouterr().out.splitlines()[-1].count('"checkpoint"') in (16, 17)


def test_import(small):
    for step in (0, 100):
        write_rows(Path(f"lm_eval_output/step_{step}/results.json"), [{"results": {"piqa": {"acc,none": step / 200}}}])
    tf_train(*recipe(3)[0])
    assert pd.read_csv("runs/imported/report/accuracy.csv").accuracy.tolist() == [0, 0.5]


def test_remedies_and_export(small, trained):
    write_rows(Path("tickets.jsonl"), [{"prompt": f"Ticket {n}", "response": "BILLING"} for n in range(24)])
    remedies, export = recipe(4)
    sizes = ["train.steps=1", "train.batch_size=4", "train.holdout=2", "train.replay_tokens=2", "eval.limit=2"]
    tf_train(*remedies, *small, *sizes, "train.lora_rank=2")
    recipes = set(pd.read_csv("runs/remedies/report/variants.csv").recipe)
    assert recipes == {"plain", "blend", "low_lr", "lora", "replay", "replay+blend"}
    tf_train(*export, "export.step=1")
    assert Path("runs/remedies/export/model.safetensors").exists()


def test_the_demo_trains_and_tests_on_different_stories(tmp_path, monkeypatch, capsys):
    from tf_train.pipeline.demo import write_demo_data

    write_demo_data(tmp_path / "data")
    questions = {path.stem: set(pd.read_json(path, lines=True).question) for path in (tmp_path / "data").iterdir()}
    assert not (questions["sums_train"] | questions["reading_train"]) & (questions["sums"] | questions["reading"])
    monkeypatch.chdir(tmp_path)
    tf_train("demo", "dry_run=true")
    assert "at each of 9 checkpoints" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.trainer
def test_the_demo_at_small_size(small, model):
    steps = [f"phases.{name}.{key}=1" for name in ("math", "recovery") for key in ("steps", "save_every")]
    tf_train("demo", f"model={model}", *steps, "eval.limit=3", "eval.samples=2", "eval.max_tokens=2")
    verdicts = pd.read_csv("runs/demo/report/phases.csv")
    assert list(verdicts.task) == ["reading", "reading", "sums", "sums", "words", "words"]
    assert list(verdicts.phase) == ["math", "recovery"] * 3
    trained_on = verdicts[verdicts.trained_on & verdicts.training_known]
    assert dict(zip(trained_on.phase, trained_on.task, strict=True)) == {"math": "sums", "recovery": "reading"}
    assert "bon" in set(pd.read_csv("runs/demo/report/temporal_sampling.csv").metric)
    assert set(pd.read_csv("runs/demo/report/drift.csv").step) == {0, 1, 2}


def test_the_reference_has_every_key_and_public_name():
    text = (CHECKOUT / "docs/reference.md").read_text().replace("\\*", "*")
    assert [
        key for key, own, _ in walk(Config()) if not re.search(f"`{key}` .* {re.escape(own.metadata['help'])}", text)
    ] == []
    assert [name for name in package.__all__ if name not in text or not getattr(package, name).__doc__] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name
