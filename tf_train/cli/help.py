"""The text of `--help`."""

import textwrap
from typing import NamedTuple

from tf_train.config.keys import GENERATING, KEYS_READ, is_read, walk
from tf_train.config.schema import Config

_TRAIN = """study=sft model=HuggingFaceTB/SmolLM2-135M-Instruct train.data=gsm8k \\
    train.steps=6 train.batch_size=4 train.save_every=2 train.lora_rank=4"""
_FINETUNE = "study=finetune model=Qwen/Qwen2.5-7B-Instruct train.data=my_chats.jsonl"


class Command(NamedTuple):
    summary: str
    examples: list[str]


COMMANDS = {
    "demo": Command(
        "Run a small real study in which a skill is forgotten and recovers (minutes on a CPU)",
        ["", "seed=1 out=runs/another"],
    ),
    "testbed": Command(
        "Teach two tiny models four reasoning skills, as base models for studies on a CPU",
        ["", "'other_models=[]'    # only the first model"],
    ),
    "run": Command(
        "Fine-tune a model, score every checkpoint and write the report: train, then eval",
        [
            _FINETUNE,
            f"{_TRAIN} \\\n    'tasks=[arc_easy]' eval.limit=40 out=runs/first",
            "study=three_phase dry_run=true",
        ],
    ),
    "train": Command(
        "Fine-tune with SFT or GRPO on VERL, and save a checkpoint every train.save_every steps",
        [f"{_TRAIN} out=runs/first"],
    ),
    "eval": Command(
        "Score the base model and every checkpoint, from any trainer, and write the report",
        [
            "out=runs/first 'tasks=[gsm8k,mine.jsonl]' eval.samples=8 eval.limit=100",
            "checkpoints=trainer_output model=Qwen/Qwen2.5-7B 'tasks=[aime24]' out=runs/theirs",
            "out=runs/first eval.limit=200    # extend the last evaluation to more problems",
        ],
    ),
    "check": Command(
        "Judge one checkpoint against its base, and exit with 0 for pass, 3 for fail or 4 for inconclusive",
        [
            "checkpoints=trainer_output model=Qwen/Qwen2.5-7B 'tasks=[drift,gsm8k]' out=runs/check",
            "out=runs/first check.step=40 report.margin=0.05",
        ],
    ),
    "repair": Command(
        "Cure a checkpoint that has forgotten: blend it with its base, or train on with the anchor",
        [
            "out=runs/first",
            "checkpoints=trainer_output model=Qwen/Qwen2.5-7B-Instruct train.data=my_chats.jsonl out=runs/theirs",
        ],
    ),
    "grade": Command(
        "Grade the stored responses again, with a grader, an LLM judge or a reward model",
        [
            "out=runs/first judge.model=Qwen/Qwen2.5-32B-Instruct judge.gpus=2",
            "out=runs/first reward.model=Qwen/Qwen2.5-Math-PRM-7B",
            "out=runs/first eval.grader=mine.py:is_right",
        ],
    ),
    "import": Command(
        "Report on results from lm-eval, lighteval, Inspect, VERL or a table. Needs no model",
        ["source=results.csv out=runs/theirs", "source=lm_eval_output out=runs/theirs"],
    ),
    "report": Command(
        "Write the report again from stored results, or compare runs",
        ["out=runs/first", "out=runs/first report.target=gsm8k 'compare=[runs/second]'"],
    ),
    "sample": Command(
        "Answer prompts with Temporal Sampling: k responses spread over the t newest checkpoints",
        ["out=runs/first sample.prompts=questions.jsonl sample.k=16 sample.t=4"],
    ),
    "export": Command(
        "Save the advised checkpoint as a standalone model for transformers and vLLM",
        ["out=runs/first", "out=runs/first export.run=low_lr export.step=40 export.to=models/mine"],
    ),
    "status": Command("Show which parts of a run are done, running, failed or still to do", ["out=runs/first"]),
    "doctor": Command(
        "Check that this machine or cluster can train and evaluate, by trying a tiny model",
        ["", "dry_run=true    # only the quick checks", "ray_address=auto out=/shared/runs"],
    ),
}
# Where a key means something else to one command.
_OWN_HELP = {
    ("doctor", "out"): "The folder to check for free space and for access from every node. The file for a bug report "
    "is written there, and a run in it is not touched. Default: the working folder",
    ("export", "out"): "The run or study to export from",
    ("export", "model"): "Where the run's base model is now, if it has moved",
    ("export", "checkpoints"): "Where another trainer's checkpoints are now, if they have moved",
    ("export", "compare"): "Other runs to choose the checkpoint from. Default: those that the report compares",
    ("train", "tasks"): "The tasks to check the training data against. A later `eval` scores them, with the eval.* "
    "keys that are given here",
    ("check", "tasks"): "What to score and judge, as for `eval`. Default: the run's tasks, or else drift and abilities",
    ("repair", "tasks"): "What to score and judge. Default: the run's tasks and drift, or else drift and abilities. "
    "On a CPU, 'tasks=[drift]' is many times faster",
    ("repair", "check.step"): "The step to repair. Default: the last trained one",
    ("repair", "train.data"): "The fine-tune's training rows, or only their prompts. Default: the run's",
    ("repair", "train.anchor"): "The weight of the KL loss. Default: 1",
    ("repair", "train.steps"): "Steps with the anchor. Default: half of the run's own, from 24 to 200, or else 48",
    ("repair", "train.batch_size"): "Rows of the task in a step. Default: as the run's last SFT phase, or else 8",
    ("doctor", "dry_run"): "Do only the quick checks, and write nothing",
    ("export", "dry_run"): "Name the checkpoint and the folder, and write nothing",
    ("import", "model"): "The base model's name in the imported results, if it cannot be recognised as step 0",
    ("import", "dry_run"): "Show what the import would add, replace or remove, and write nothing",
    ("import", "eval.metric"): "The metric, Inspect scorer or VERL reward field that says whether an answer is right",
}


def overview() -> str:
    commands = "\n".join(f"  {name:<8}{summary}" for name, (summary, _) in COMMANDS.items())
    return f"""\
usage: tf-train COMMAND key=value ...

Measure and prevent catastrophic forgetting in LLM fine-tuning: train a model, score every
checkpoint, see what it gained and lost, and export the best one.

Commands:
{commands}

Start with:
  tf-train doctor
  tf-train demo
  tf-train run {_FINETUNE}

To resume a command, repeat it: only the missing work runs.
`tf-train COMMAND --help` lists that command's keys."""


def command_help(command: str) -> str:
    summary, examples = COMMANDS[command]
    shown_keys = {"out", "seed", "dry_run"} if command in GENERATING else KEYS_READ[command]
    lines = [f"usage: tf-train {command} key=value ...", "", f"{summary}.", "", "For example:"]
    lines += [*(f"  tf-train {command} {example}".rstrip() for example in examples), "", "Keys, with their defaults:"]
    for key, declared, default in walk(Config()):
        if is_read(key, shown_keys):
            text = _OWN_HELP.get((command, key), declared.metadata["help"])
            has_default = default not in (None, []) and "Default:" not in _OWN_HELP.get((command, key), "")
            shown = f"{key}.*" if default == {} else f"{key}={default}" if has_default else key
            lines.append(textwrap.fill(text, 100, initial_indent=f"  {shown:<23} ", subsequent_indent=" " * 26))
    return "\n".join(lines)
