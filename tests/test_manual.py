"""The README's recipes and the walk-through at small size, and the manual against the code."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from commands import CHECKOUT, tf_train
from manual import PAGES, SMALL_TRAINING, code_blocks, commands_in
from omegaconf import OmegaConf
from tiny import make_adapter, sums, write_rows

import tf_train as package
from tf_train.cli.help import COMMANDS
from tf_train.config.compose import compose_config, compose_keywords
from tf_train.config.keys import KEYS_READ, refuse_unread_keys, walk
from tf_train.config.schema import Config
from tf_train.pipeline import api
from tf_train.pipeline.commands import run_command
from tf_train.report.terms import MEANINGS


def recipe(question):
    return re.search(f"^### {re.escape(question)}\n(.*?)^##", PAGES[0].read_text(), re.DOTALL | re.MULTILINE)[1]


def write_tickets(count):
    write_rows(Path("tickets.jsonl"), [{"prompt": f"Ticket {n}", "response": "BILLING"} for n in range(count)])


def call_in_this_process(monkeypatch, smaller):
    """The Python functions then use the tests' stand-ins for Ray and VERL. Returns the requests before shrinking."""
    asked = []

    def run_here(command, keys):
        asked.append((command, compose_keywords(keys).config))
        request = compose_keywords(OmegaConf.to_container(OmegaConf.merge(keys, smaller(command, keys))))
        run_command(command, request, lambda text: None)
        return request.config

    monkeypatch.setattr(api, "run_in_process", run_here)
    return asked


@pytest.fixture
def small(model, tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
    choice = {"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "A"}
    for name in ("arc_challenge", "arc_easy"):
        write_rows(Path(f"data/{name}/test.jsonl"), [choice])
    write_rows(Path("data/aime24/test.jsonl"), sums([(1, 1)]))
    for split, first in (("train", 1), ("test", 5)):
        write_rows(
            Path(f"data/gsm8k/{split}.jsonl"), [{"question": f"{first}+{n}", "answer": "#### 2"} for n in (0, 1)]
        )
    return [f"model={model}", "data_dir=data", "eval.max_tokens=2"]


def test_what_did_my_finetune_lose(small, trained, capsys):
    (command,) = commands_in(recipe("What did my fine-tune lose?"))
    write_tickets(320)
    tf_train(*command, *small, "dry_run=true")
    printed = capsys.readouterr().out
    assert "288 rows, 3 epochs. 8 checkpoints: 7, 14," in printed
    assert "holdout: 32 problems, 1 generated for each, and scored by likelihood" in printed
    assert "drift: 200 problems" in printed
    assert not Path("runs").exists()
    tf_train(*command, *small, *SMALL_TRAINING, "train.lora_rank=2", "eval.limit=2")
    run = package.Run("runs/finetune")
    assert list(run.table("accuracy").step) == list(run.table("drift").step) == [0, 1, 2]


def test_how_do_i_cure_it(small, model, trained):
    repair, export = commands_in(recipe("How do I cure it?"))
    make_adapter(Path("trainer_output/checkpoint-3"), model, 3)
    write_tickets(24)
    tf_train(*repair, *small, *SMALL_TRAINING, "train.replay_tokens=2", "eval.limit=2", "tasks=[drift]")
    assert "anchor" in set(package.Run("runs/cured/runs/repair").table("accuracy").phase)
    tf_train(*export, "export.run=repair", "export.step=10")
    assert "Anchor" in Path("runs/cured/export/README.md").read_text()


def test_which_remedy_is_best(small, trained):
    remedies, export = commands_in(recipe("Which remedy is best?"))
    write_tickets(24)
    sizes = ["train.steps=1", "train.batch_size=4", "train.holdout=2", "train.replay_tokens=2", "eval.limit=2"]
    tf_train(*remedies, *small, *sizes, "train.lora_rank=2")
    recipes = set(pd.read_csv("runs/remedies/report/variants.csv").recipe)
    assert recipes == {"plain", "blend", "anchor", "anchor+blend", "replay", "replay+blend", "eaft", "low_lr"}
    tf_train(*export, "export.step=1")
    assert Path("runs/remedies/export/model.safetensors").exists()


def test_can_i_release_this_checkpoint(small, model):
    (command,) = commands_in(recipe("Can I release this checkpoint?"))
    make_adapter(Path("trainer_output/checkpoint-3"), model, 3)
    write_rows(Path("mine.jsonl"), sums([(1, 1), (1, 2)]))
    tf_train(*command, *small, "eval.limit=2", status=4)
    assert {check["task"] for check in package.Run("runs/gate").verdict["checks"]} == {"drift", "mine"}


def test_sweep_my_checkpoints(small, model, capsys, monkeypatch):
    text = recipe("How do I sweep my checkpoints?")
    for step in range(1, 5):
        make_adapter(Path(f"trainer_output/checkpoint-{step}"), model, step)
    write_rows(Path("questions.jsonl"), [{"question": "1+1="}])
    for command in commands_in(text):
        tf_train(*command, *small)
    assert pd.read_csv("runs/mine/report/temporal_sampling.csv").t.max() == 4
    assert capsys.readouterr().out.splitlines()[-1].count('"checkpoint"') in (16, 17)

    call_in_this_process(monkeypatch, lambda *_: {})
    exec(*code_blocks(text, "python"), names := {})
    assert "arc_easy" in set(names["run"].table("accuracy").task)


@pytest.mark.parametrize(
    "trainer", ["stand-in", pytest.param("verl", marks=[pytest.mark.trainer, pytest.mark.extended])]
)
def test_grpo_on_a_node(small, trainer, request):
    """GRPO's trainer and `doctor` take minutes, and have tests of their own."""
    doctor, command = commands_in(recipe("How do I run GRPO on a GPU node?"))
    assert doctor == ["doctor"]
    if trainer == "stand-in":
        request.getfixturevalue("trained")
    tf_train(*command, *small, *SMALL_TRAINING, "train.max_tokens=2")
    assert json.loads(Path("runs/grpo/checkpoints/step_2/checkpoint.json").read_text())["method"] == "grpo"
    assert pd.read_csv("runs/grpo/report/forgetting.csv").checkpoints.tolist() == [2, 2]


def test_analyse_my_logs(small):
    (command,) = commands_in(recipe("How do I analyse the logs that I already have?"))
    for step in (0, 100):
        write_rows(Path(f"lm_eval_output/step_{step}/results.json"), [{"results": {"piqa": {"acc,none": step / 200}}}])
    tf_train(*command)
    assert pd.read_csv("runs/imported/report/accuracy.csv").accuracy.tolist() == [0, 0.5]


def test_the_notebook_runs_and_asks_for_what_the_walkthrough_does(small, model, trained, monkeypatch, capsys):
    def smaller(command, keys):
        if command == "export":
            return {"export": {"run": "repair", "step": 30}}  # random weights gain nothing, so none is advised
        sizes = {
            "model": str(model),
            "train": {"max_rows": 4, "holdout": 2, "lora_rank": 2},
            "eval": {"max_tokens": 2, "per_task": {"drift": {"limit": 2}}},
        }
        if command == "repair":
            return {"train": {"replay_tokens": 2}}
        return {key: size for key, size in sizes.items() if key in keys}

    asked = call_in_this_process(monkeypatch, smaller)
    monkeypatch.syspath_prepend(CHECKOUT / "examples")
    cells = json.loads((CHECKOUT / "examples/walkthrough.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    exec("\n".join(code), names := {})
    assert set(names["run"].table("variants").recipe) >= {"plain", "repair+blend", "repair"}
    assert "What is the capital of France? ->" in capsys.readouterr().out

    page = (CHECKOUT / "docs/walkthrough.md").read_text()
    assert asked == [(command, compose_config(keys).config) for command, *keys in commands_in(page)]
    assert {block.strip() for block in code_blocks(page, "python")} <= set(code)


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
    assert [name for name, command in COMMANDS.items() if f"`{name}` | {command.summary}" not in text] == []
    assert [name for name in package.__all__ if name not in text or not getattr(package, name).__doc__] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name


def test_every_command_in_the_manual_and_the_help_parses(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    examples = [f"tf-train {name} {each}\n" for name, command in COMMANDS.items() for each in command.examples]
    for text in [f"```sh\n{''.join(examples)}```", *(page.read_text() for page in PAGES)]:
        for command, *keys in commands_in(text):
            refuse_unread_keys(command, compose_config(keys).given, KEYS_READ[command])


def test_the_glossary_has_every_term_of_the_report():
    glossary = (CHECKOUT / "docs/methods.md").read_text().partition("\n## Glossary")[2]
    terms = " ".join(re.findall(r"^\| (.*?) \|", glossary, re.MULTILINE))
    assert [term for term in MEANINGS if not re.search(rf"\b{re.escape(term)}", terms, re.IGNORECASE)] == []


def test_the_files_that_the_architecture_names_exist():
    folders = "tf_train", "tests", "benchmarks"
    sources = [path.as_posix() for folder in folders for path in (CHECKOUT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (CHECKOUT / "docs/architecture.md").read_text())
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in sources)] == []
