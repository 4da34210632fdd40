"""The config as a run folder keeps it, and what a later `eval` takes from there."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.locations import is_path
from tf_train.config.checks import check
from tf_train.config.schema import Config, Eval
from tf_train.data.sources import absolute_if_file


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def absolute_function(name: str) -> str:
    """A function in the working folder, by a name that holds in any other."""
    where, _, function = name.rpartition(":" if ":" in name else ".")
    path = Path(where if where.endswith(".py") else f"{where}.py").expanduser()
    return f"{path.absolute()}:{function}" if path.is_file() else name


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
    for settings in (record["eval"], *record["eval"]["per_task"].values()):
        settings |= {"grader": absolute_function(settings["grader"])} if settings.get("grader") else {}
    record["checkpoints"] = absolute_entries(config.checkpoints)
    for key in ("out", "data_dir", "model"):
        if record[key] and Path(record[key]).expanduser().exists():
            record[key] = _absolute(record[key])
    return record


def continue_from(record: dict[str, Any], config: Config, given: set[str], same_settings: bool = False) -> Config:
    """Fill in what the command leaves out.

    A command that names its tasks says all about their evaluation, so it means the same whatever ran before it.
    One that names none goes on with the run's last evaluation, and so does one with `same_settings`.
    """
    if not record:
        return with_stored_scorers(record, config, given)
    inherited: dict[str, Any] = {key: record.get(key) for key in ("model", "checkpoints", "data_dir")}
    if same_settings or not given & {"tasks", "study"} or not config.tasks:
        kept = {f.name for f in fields(Eval) if f.name in record.get("eval", {}) and f"eval.{f.name}" not in given}
        kept -= {"watch"}
        inherited |= {key: record[key] for key in ("tasks", "seed") if key in record}
        stored = {name: _merged(record["eval"][name], getattr(config.eval, name)) for name in kept}
        config = replace(config, eval=replace(config.eval, **stored))
    elif record.get("trained"):
        inherited["seed"] = next((phase["seed"] for phase in record["trained"] if "seed" in phase), config.seed)
    config = replace(config, **{key: value for key, value in inherited.items() if key not in given})
    check(config := with_stored_scorers(record, config, given))
    return config


def with_stored_scorers(record: dict[str, Any], config: Config, given: set[str]) -> Config:
    """A judge or a reward model stays with its run, or some steps would be graded unlike the others."""
    for section in ("judge", "reward"):
        own, stored = getattr(config, section), record.get(section) or {}
        named = {key.partition(".")[2] for key in given if key.startswith(f"{section}.")}
        chosen = bool(named & {"model", "url"}) or section in given
        if stored.get("model") and "model" not in named and section not in given:
            own = replace(own, **{f.name: stored[f.name] for f in fields(own) if f.name in stored.keys() - named})
        if chosen and own.optional and "optional" not in named:  # those settings were for a preset's own model
            own = replace(own, optional=False, gpus=own.gpus if "gpus" in named else None)
        config = replace(config, **{section: own})
    return config


def _merged(stored: Any, given: Any) -> Any:
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return stored
    both = {key: _merged(stored[key], given[key]) for key in given if isinstance(stored.get(key), dict)}
    return stored | given | both
