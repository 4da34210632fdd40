"""The schema as a flat list of dotted keys, and those that each command reads. Any other would change nothing."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any, get_args, get_origin

from tf_train.config.schema import PER_TASK, Config, Eval, Phase, Train
from tf_train.errors import UserError, did_you_mean

# A task is named after its file, so the name may hold dots.
OF_ONE_TASK = re.compile(rf"(?P<section>eval\.per_task)\.(?P<name>.+?)\.(?P<own>(?:{'|'.join(PER_TASK)})(?:\.[^=]+)?)")
TRAINING_SECTIONS = ("model", "seed", "train", "phases")  # what a variant may change
_SAME_FOR_ALL_RUNS = ("train.holdout", "train.side_by_side")


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted name, the declaration and the value of each documented key under a config section."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{declared.name}.")
        elif "help" in declared.metadata:
            yield prefix + declared.name, declared, value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def within_variant(key: str) -> str:
    """train.lr, for variants.low_lr.train.lr. Any other key stays as it is."""
    return re.sub(r"^variants\.[^.]+\.", "", key)


def holds_a_mixture(key: str) -> bool:
    """The entries of such a mapping are data sets, which may have dots in their names, and not keys."""
    return bool(re.fullmatch(r"(train|phases\.[^.]+)\.data", key))


def variant_keys(variant: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """What a variant sets, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in variant.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and not holds_a_mixture(key)
        flat |= variant_keys(value, f"{key}.") if is_section else {key: value}
    return flat


def declared_type(key: str) -> Any:
    """Any, for an entry of a mapping that has no schema."""
    parts = within_variant(key).split(".")
    declared: Any = Config
    if len(parts) > 2 and parts[0] == "phases":
        declared, parts = Phase, parts[2:]
    elif of_one_task := OF_ONE_TASK.fullmatch(key):
        declared, parts = Eval, of_one_task["own"].split(".")
    for part in parts:
        declared = declared.__annotations__.get(part, Any) if is_dataclass(declared) else Any
    return declared


def is_a_list(key: str) -> bool:
    declared = declared_type(key)
    return any(get_origin(each) is list for each in (declared, *get_args(declared)))


def takes_a_list(key: str) -> bool:
    return declared_type(key) is Any or is_a_list(key)


def check_known(key: str, where: str = "") -> None:
    """Accept a key, a section, or anything under a key that holds a mapping."""
    if key.startswith("variants."):
        return _check_variant_key(key, where)
    known = [name for name, _, _ in walk(Config()) if name != "phases"]
    if key.partition(".")[0] == "phases":
        phase = ".".join(key.split(".")[:2])
        settings = [each.name for each in fields(Phase) if each.name != "verl"] + ["verl.sft", "verl.grpo"]
        known = [f"{phase}.{setting}" for setting in settings]
        if key.split(".")[2:3] in (["lora_rank"], ["lora_alpha"]):
            raise UserError(f"{where}{key}: all phases train one adapter. Set train.{key.split('.')[2]}.")
    mappings = tuple(f"{name}." for name in known if get_origin(declared_type(name)) is dict or holds_a_mixture(name))
    if not key.startswith(mappings) and not any(f"{name}.".startswith(f"{key}.") for name in known):
        raise UserError(f"{where}unknown key {key}.{did_you_mean(key, known)} See --help for all keys.")
    return None


def _check_variant_key(key: str, where: str) -> None:
    if (own := within_variant(key)) == key:
        return
    variant = key.removesuffix(f".{own}")
    if own in vars(Train()):
        raise UserError(f"{where}unknown key {key}. Did you mean {variant}.train.{own}?")
    check_known(own, f"{where}{variant}: ")
    if own.partition(".")[0] not in TRAINING_SECTIONS or own in _SAME_FOR_ALL_RUNS:
        raise UserError(
            f"{where}{key}: a variant changes how the model trains, with train.*, phases.*, model or seed. All runs "
            f"share {own}, so that they can be compared. Set it for the whole study."
        )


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
