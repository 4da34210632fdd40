"""The text of `--help`."""

import textwrap
from typing import NamedTuple

from tf_train.config.keys import walk
from tf_train.config.schema import Config
from tf_train.doctor import PASSED_ON
from tf_train.pipeline.commands import KEYS_READ

_TRAIN = """study=sft model=HuggingFaceTB/SmolLM2-135M-Instruct train.data=gsm8k \\
    train.steps=6 train.batch_size=4 train.save_every=2 train.lora_rank=4"""


class Command(NamedTuple):
    summary: str
    examples: list[str]
    keys: set[str]  # or whole sections, that it reads


COMMANDS = {
    "demo": Command(
        "A small real study, in which a skill falls and returns. It takes a few minutes on a CPU",
        ["", "seed=1 out=runs/another"],
        KEYS_READ["demo"],
    ),
    "run": Command(
        "Train, score every checkpoint and report: train, eval and report in one",
        [f"{_TRAIN} \\\n    'tasks=[arc_easy]' eval.limit=40 out=runs/first", "study=three_phase dry_run=true"],
        KEYS_READ["run"],
    ),
    "train": Command(
        "Train on VERL, and save a checkpoint every train.save_every steps",
        [f"{_TRAIN} out=runs/first"],
        KEYS_READ["train"],
    ),
    "eval": Command(
        "Score the base model and every checkpoint on Ray, then report",
        [
            "out=runs/first 'tasks=[gsm8k,mine.jsonl]' eval.samples=8 eval.limit=100",
            "checkpoints=trainer_output model=Qwen/Qwen2.5-7B 'tasks=[aime24]' out=runs/theirs",
            "out=runs/first eval.limit=200    # the last evaluation, on more problems",
        ],
        KEYS_READ["eval"],
    ),
    "grade": Command(
        "Grade stored responses again, by the rules, a judge or a reward model. Nothing is generated",
        [
            "out=runs/first judge.model=Qwen/Qwen2.5-32B-Instruct judge.gpus=2",
            "out=runs/first reward.model=Qwen/Qwen2.5-Math-PRM-7B",
            "out=runs/first eval.grader=mine.py:is_right",
        ],
        KEYS_READ["grade"],
    ),
    "import": Command(
        "Read another tool's results, then report. It needs no model",
        ["source=results.csv out=runs/theirs", "source=lm_eval_output out=runs/theirs"],
        KEYS_READ["import"],
    ),
    "report": Command(
        "Write the report from stored outcomes",
        ["out=runs/first", "out=runs/first report.target=gsm8k 'compare=[runs/second]'"],
        KEYS_READ["report"],
    ),
    "sample": Command(
        "Answer prompts by Temporal Sampling: k responses, drawn in turn from the t newest checkpoints",
        ["out=runs/first sample.prompts=questions.jsonl sample.k=16 sample.t=4"],
        KEYS_READ["sample"],
    ),
    "export": Command(
        "Write the advised checkpoint as one plain model for transformers and vLLM, with a model card",
        ["out=runs/first", "out=runs/first export.run=low_lr export.step=40 export.to=models/mine"],
        KEYS_READ["export"],
    ),
    "status": Command("Show what is done, running, failed and left", ["out=runs/first"], {"out"}),
    "doctor": Command(
        "Check that this machine or cluster can train and sweep, by trying it on a tiny model",
        ["", "dry_run=true    # only the quick checks", "ray_address=auto out=/shared/runs"],
        {"out", "dry_run", *PASSED_ON},
    ),
}
# Where a key means something else to one command.
_OWN_HELP = {
    ("doctor", "out"): "The folder whose disk and sharing are checked, and where the file for a bug report goes. "
    "A run there is left alone. Default: the working folder",
    ("export", "out"): "The run or study to export from",
    ("export", "model"): "Where the run's base model is now, if it has moved",
    ("export", "checkpoints"): "Where another trainer's checkpoints are now, if they have moved",
    ("export", "compare"): "Other runs that the advice covers. Default: those of the report",
    ("doctor", "dry_run"): "Do only the quick checks, and write nothing",
}


def overview() -> str:
    commands = "\n".join(f"  {name:<8}{summary}" for name, (summary, _, _) in COMMANDS.items())
    return f"""\
usage: tf-train COMMAND key=value ...

Train a model, keep its checkpoints, score them all, and see what it forgot.

Commands:
{commands}

Start with:
  tf-train doctor
  tf-train demo
  tf-train run {COMMANDS["run"][1][0]}

Repeating a command continues it: only what is missing runs.
`tf-train COMMAND --help` lists that command's keys."""


def command_help(command: str) -> str:
    summary, examples, sections = COMMANDS[command]
    lines = [f"usage: tf-train {command} key=value ...", "", f"{summary}.", "", "For example:"]
    lines += [*(f"  tf-train {command} {example}".rstrip() for example in examples), "", "Keys, with their defaults:"]
    for key, declared, default in walk(Config()):
        if key in sections or key.partition(".")[0] in sections:
            shown = f"{key}.*" if default == {} else key if default in (None, []) else f"{key}={default}"
            text = _OWN_HELP.get((command, key), declared.metadata["help"])
            lines.append(textwrap.fill(text, 100, initial_indent=f"  {shown:<23} ", subsequent_indent=" " * 26))
    return "\n".join(lines)
