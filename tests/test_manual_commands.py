"""Every `tf-train` command in the manual's pages is run: on a tiny model, or as a dry run if it trains."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from commands import CHECKOUT, tf_train
from manual import PAGES, code_blocks, commands_in
from tiny import make_adapter, make_run, sums, write_rows

import tf_train as package
from tf_train.testbed.skills import SKILLS

# test_manual.py follows the README's recipes and the walk-through from start to end.
OTHER_PAGES = [page for page in PAGES if page.stem not in ("walkthrough", "README")]
COMMANDS = {" ".join(command): command for page in OTHER_PAGES for command in commands_in(page.read_text())}
SMALL_SCORING = ["eval.limit=2", "eval.max_tokens=2"]


@pytest.fixture
def workplace(model, real_data, tmp_path, monkeypatch, computed, trained):
    """The files that the manual supposes its reader to have."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for folder in real_data.iterdir():
        Path("data", folder.name).symlink_to(folder)
    Path("data/mmlu").unlink()
    shutil.copytree(real_data / "mmlu/anatomy", "data/mmlu/anatomy")
    write_rows(Path("data/lambada_openai/test.jsonl"), [{"text": "one two three"}])
    write_rows(Path("tickets.jsonl"), [{"prompt": f"Ticket {n}", "response": "BILLING"} for n in range(60)])
    for name in ("mine", "problems"):
        write_rows(Path(f"{name}.jsonl"), sums((n, len(name)) for n in range(40)))
    write_rows(Path("questions.jsonl"), [{"question": "1+1="}])
    task = {"task": "my_task", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "mine.jsonl"}}}
    task |= {"test_split": "test", "doc_to_text": "problem", "doc_to_target": "answer"}
    Path("my_task.yaml").write_text(yaml.safe_dump(task | {"metric_list": [{"metric": "exact_match"}]}))
    make_adapter(Path("trainer_output/checkpoint-3"), model, 3)


def scored(out, model, tasks="[mine.jsonl]", steps=(10, 20, 30, 40)):
    make_run(Path(out), model, steps)
    tf_train("eval", f"out={out}", f"tasks={tasks}", "data_dir=data", *SMALL_SCORING)


def prepare_runs(name, keys, model):
    """Those that the command expects to find."""
    if "branch_from" in keys:
        make_run(Path("runs/mine"), model, [200])
    elif keys.get("study", "").startswith("testbed"):
        for skill in [*SKILLS, "mixed"]:  # the real testbed takes ten minutes, and has test_testbed.py
            for file, first in ((skill, 0), (f"{skill}_train", 100)):
                rows = [each | {"response": "1"} for each in sums((first + n, len(file)) for n in range(40))]
                write_rows(Path(f"runs/testbed/data/{file}.jsonl"), rows)
        for run in ("testbed", "testbed/runs/two_layers"):
            shutil.copytree(model, f"runs/{run}/checkpoints/step_1200")
    elif keys.get("out") == "runs/finetune":
        small = ["train.steps=1", "train.lora_rank=2", "tasks=[holdout,drift]", "data_dir=data", *SMALL_SCORING]
        tf_train("run", "study=finetune", f"model={model}", "train.data=tickets.jsonl", *small)
    elif name == "report":
        for out in re.findall(r"runs/\w+", f"{keys['out']} {keys.get('compare')}"):
            scored(out, model, "[gsm8k,mmlu]", [10])
    elif name in ("eval", "grade", "sample", "export"):
        scored(keys["out"], model)
    if "export.run" in keys:
        scored(f"{keys['out']}/runs/{keys['export.run']}", model)


def at_small_size(name, keys, model):
    if name == "doctor":  # a cluster has tests of its own, in test_launch.py
        return {"dry_run": "true"}
    on_a_cpu = {"model": model, "judge.model": model, "judge.gpus": "null", "reward.model": "log_prob"}
    more = {
        "run": {"dry_run": "true", "data_dir": "data"},
        "repair": {"dry_run": "true"},
        "eval": {"dry_run": "true"},
        "check": {"eval.limit": 2, "eval.max_tokens": 2},
        "export": {"export.step": 40},  # random weights gain nothing, so none is advised
    }
    return {key: on_a_cpu.get(key, value) for key, value in keys.items()} | more.get(name, {})


@pytest.mark.parametrize("command", COMMANDS.values(), ids=list(COMMANDS))
def test_a_command_of_the_manual(command, model, workplace):
    name, keys = command[0], dict(each.split("=", 1) for each in command[1:])
    prepare_runs(name, keys, model)
    small = [f"{key}={value}" for key, value in at_small_size(name, keys, model).items()]
    tf_train(name, *small, status=4 if name == "check" else 0)  # two problems cannot pass a check


def test_the_figure_for_a_paper(model, workplace):
    scored("runs/a", model, "[gsm8k]", [10])
    exec(*code_blocks((CHECKOUT / "docs/results.md").read_text(), "python"), {"tf_train": package})
    assert Path("gsm8k.pdf").read_bytes().startswith(b"%PDF")
