"""The config as a run folder keeps it, and what a later `eval` takes from there."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tf_train.config.checks import check
from tf_train.config.schema import Config, Eval
from tf_train.tasks.sources import names_a_file
from tf_train.trajectory.locations import is_path


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def absolute_if_file(source: str) -> str:
    return _absolute(source) if names_a_file(source) else source


def absolute_entries(entries: Any) -> Any:
    """The value of `checkpoints`."""
    if isinstance(entries, dict):
        return {step: absolute_entries(entry) for step, entry in entries.items()}
    if isinstance(entries, list):
        return [absolute_entries(entry) for entry in entries]
    return _absolute(entries) if entries and is_path(entries) else entries


def config_record(config: Config) -> dict[str, Any]:
    """With absolute paths, so that a later command can run from another folder."""
    record = asdict(config)
    record["tasks"] = [absolute_if_file(task) for task in config.tasks]
    record["checkpoints"] = absolute_entries(config.checkpoints)
    for key in ("out", "data_dir", "model"):
        if record[key] and Path(record[key]).expanduser().exists():
            record[key] = _absolute(record[key])
    return record


def continue_from(record: dict[str, Any], config: Config, given: set[str]) -> Config:
    """Fill in what the command leaves out.

    A command that names its tasks says all about their evaluation, so it means the same whatever ran before it.
    One that names none goes on with the run's last evaluation.
    """
    if not record:
        return config
    inherited: dict[str, Any] = {key: record.get(key) for key in ("model", "checkpoints", "data_dir")}
    if not given & {"tasks", "study"} or not config.tasks:
        kept = {f.name for f in fields(Eval) if f.name in record["eval"] and f"eval.{f.name}" not in given}
        kept -= {"watch"} | ({"vllm"} if config.eval.vllm else set())
        inherited |= {"tasks": record["tasks"], "seed": record["seed"]}
        config = replace(config, eval=replace(config.eval, **{name: record["eval"][name] for name in kept}))
    elif record.get("trained"):
        inherited["seed"] = next((phase["seed"] for phase in record["trained"] if "seed" in phase), config.seed)
    config = replace(config, **{key: value for key, value in inherited.items() if key not in given})
    check(config)
    return config
