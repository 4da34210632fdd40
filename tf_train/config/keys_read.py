"""The keys that each command reads. It refuses any other, which would change nothing."""

import re
from collections.abc import Collection
from dataclasses import fields

from tf_train.config.schema import PER_TASK, Eval, Train
from tf_train.errors import UserError


def _under(section: str, *names: str) -> set[str]:
    return {f"{section}.{name}" for name in names}


_RUN = {"out", "study"}  # a study may name the folder
_REPORT = {"report", "compare"}
_TASKS = {"tasks", "trust_tasks", "data_dir"} | _under("eval", "per_task", "run_code", "columns")
_TASKS |= _under("eval", "grader", "metric", "filter")
_ENGINE = _under("eval", "engine", "dtype", "gpus_per_worker", "vllm")
_SCORERS = {"description", "judge", "reward", "dry_run", "ray_address"}
_SWEEP = _RUN | _REPORT | _TASKS | _SCORERS | {"model", "seed", "eval", "plan"}
_TRAINING = {"phases", "branch_from", "control", "other_models", "variants", "seeds", "train", "guard"}
_RESPONSES = _under("eval", "chat_template", "system_prompt", "template_args", "few_shot")
_RESPONSES |= _under("eval", "limit", "max_tokens", "stop", "temperature", "top_p", "top_k")
_SAMPLING = {"model", "checkpoints", "seed", "dry_run", "sample", "eval.allow_pickle"}
_SAMPLING |= _under("reward", "model", "aggregate", "max_tokens")
_IMPORTING = {"source", "source_columns", "source_threshold", "model", "dry_run", "reward.aggregate"}
_EXPORTING = {"export", "dry_run", "compare", "model", "checkpoints", "eval.allow_pickle"}
_REPAIRING = _under("eval", *(each.name for each in fields(Eval) if not each.name.startswith("watch")))
_REPAIRING |= _under(
    "train", *(e.name for e in fields(Train) if not e.name.startswith(("lora", "algo", "reward", "rollout", "side")))
)

# They reach the commands of `doctor`'s trial: `train.*` goes to the trainers, and `eval.*` to the sweeps.
PASSED_ON_BY_DOCTOR = {"ray_address"} | _under("train", "device", "processes", "rollout")
PASSED_ON_BY_DOCTOR |= _under("eval", "engine", "workers", "gpus_per_worker", "dtype")

GENERATING = ("demo", "testbed")  # each runs the preset of its name, on data that it generates
# Keys, or whole sections.
KEYS_READ = {
    **dict.fromkeys(GENERATING, _SWEEP | _TRAINING),
    "run": _SWEEP | _TRAINING | {"checkpoints"},
    "train": _SWEEP | _TRAINING,
    "eval": _SWEEP | {"checkpoints"},
    "check": _SWEEP | {"checkpoints", "check"},
    "repair": (_SWEEP - {"eval"}) | {"checkpoints", "check.step"} | _REPAIRING,
    "grade": _RUN | _REPORT | _TASKS | _SCORERS | _under("eval", "engine", "stall_minutes"),
    "import": _RUN | _REPORT | _IMPORTING | _under("eval", "metric", "filter", "per_task"),
    "report": _RUN | _REPORT,
    "sample": _RUN | _TASKS | _ENGINE | _RESPONSES | _SAMPLING,
    "export": _RUN | _EXPORTING | _under("report", "margin", "target", "trained_on"),
    "status": _RUN,
    "doctor": {"out", "dry_run"} | PASSED_ON_BY_DOCTOR,
}
# With no other keys, `check` is content with stored results where it has no weights.
JUDGING_ALONE = _REPORT | {"out", "check", "dry_run", "plan"}
# Without a guard, `train` only keeps `eval.*` with the tasks that it names. With none, these serve self-replay.
TRAINING_WITH_TASKS = KEYS_READ["train"] - _REPORT
TRAINING_ALONE = (TRAINING_WITH_TASKS - {"eval"}) | _ENGINE | _under("eval", "workers", "stall_minutes")


def is_read(key: str, reads: Collection[str]) -> bool:
    """What a task overrides counts as the key of `eval` that it overrides."""
    key = re.sub(rf"^eval\.per_task\..+?\.(?=(?:{'|'.join(PER_TASK)})(?:\.|$))", "eval.", key)
    return any(f"{key}.".startswith(f"{each}.") for each in reads)


def refuse_unread_keys(command: str, given: Collection[str], reads: Collection[str], when: str = "") -> None:
    """`when` says in which case the command reads no more than `reads`."""
    named = (key for key in given if not any(other.startswith(f"{key}.") for other in given))
    if unread := sorted(key for key in named if not is_read(key, reads)):
        readers = [
            name for name, own in KEYS_READ.items() if name not in (command, *GENERATING) and is_read(unread[0], own)
        ]
        raise UserError(
            f"{command} does not read {', '.join(unread)}{f' {when}' if when else ''}. "
            f"Leave {'it' if len(unread) == 1 else 'them'} out. {unread[0]} is for: {', '.join(readers)}."
        )
