"""Run folders as earlier releases wrote them, without their logs, figures and optimiser state."""

import shutil
from pathlib import Path

STORED = Path(__file__).with_name("stored")


def copy_released(version, folder):
    """They were written under /srv/example, and now work as if they had been written in `folder`."""
    shutil.copytree(STORED / f"format_{version}", folder, dirs_exist_ok=True)
    for path in folder.rglob("config.yaml"):
        path.write_text(path.read_text().replace("/srv/example", str(folder)))
    return folder


# The commands that wrote format 2.
TRAINING = ["study=sft", "model=model", "train.data=sums.jsonl", "train.steps=4", "train.save_every=2"]
TRAINING += ["train.batch_size=2", "train.lr=0.01", "train.lora_rank=2", "phases.mix={method:blend,weights:[0.5]}"]
TRAINING += ["seed=3", "out=run"]
SCORING = ["tasks=[sums.jsonl,pick.jsonl]", "eval.samples=2", "eval.max_tokens=6", "reward.model=log_prob"]
COMMANDS = [
    ["run", *TRAINING, *SCORING, "report.margin=0.05"],
    ["eval", "checkpoints=trainer_output", "model=model", "tasks=[pick.jsonl]", "out=sweep"],
    ["import", "source=results.csv", "report.target=quiz", "out=imported"],
    ["import", "source=lm_eval_output", "out=imported"],
]

# The commands that wrote format 3.
STUDY = ["study=sft", "model=model", "train.data=chats.jsonl", "train.steps=4", "train.save_every=2"]
STUDY += ["train.batch_size=2", "train.lr=0.01", "train.lora_rank=2", "train.holdout=5", "seed=3", "out=run"]
STUDY += [
    "phases.mix={method:blend,weights:[0.5]}",
    "variants.low_lr.train.lr=0.001",
    "variants.low_lr.phases.mix=null",
]
COMMANDS_3 = [
    ["run", *STUDY, "tasks=[sums.jsonl,holdout,drift]", "eval.max_tokens=6", "eval.per_task.drift.limit=6"],
    ["import", "source=scores.csv", "out=imported"],
]
