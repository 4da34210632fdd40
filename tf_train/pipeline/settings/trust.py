"""A run folder may be someone else's. An address or code that it names is used only once this user has named it too.

What they have named is noted in their own configuration folder, as one empty file for each fingerprint.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tf_train.config.arguments import argument
from tf_train.config.compose import Request
from tf_train.config.keys import flatten, variant_keys, within_variant
from tf_train.config.schema import Config, Eval, Judge
from tf_train.data.sources import absolute_if_file
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.grading.built_in import names_a_function
from tf_train.grading.user_function import absolute_function
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.environment import user_folder
from tf_train.tasks.harness.definitions import is_yaml

_REWARD_KEY = re.compile(r"(train|phases\.[^.]+)\.reward")


@dataclass(frozen=True)
class Risk:
    identity: tuple[str, ...]
    effect: str  # completes "the run would ..."
    keys: tuple[str, ...]  # that name it


def judge_risks(judge: Judge) -> Iterator[Risk]:
    if judge.url and judge.model:
        effect = f"send answers, and the value of {judge.key_variable}, to {judge.url}"
        keys = argument("judge.url", judge.url), argument("judge.key_variable", judge.key_variable)
        yield Risk(("judge", judge.url, judge.key_variable), effect, keys)


def task_risks(sources: Iterable[str], settings: Eval) -> Iterator[Risk]:
    """Any lm-eval YAML counts as code: besides its !function tags, its templates run outside Jinja's sandbox."""
    for path in (absolute_if_file(source) for source in sources if is_yaml(source)):
        yield Risk(("task", path), f"run the code in {path}", (argument("trust_tasks", path),))
    if settings.run_code:
        yield Risk(("run_code",), "run the model's code in a sandbox", ("eval.run_code=true",))
    graders = {f"eval.per_task.{name}.grader": own.get("grader") for name, own in settings.per_task.items()}
    graders = {"eval.grader": settings.grader} | graders
    yield from _function_risks({key: name for key, name in graders.items() if names_a_function(name)})


def training_risks(config: Config) -> Iterator[Risk]:
    rewards = {f"phases.{name}.reward": phase.reward for name, phase in config.phases.items()}
    keys: dict[str, Any] = {}
    for name, variant in config.variants.items():
        keys |= {f"variants.{name}.{key}": value for key, value in variant_keys(variant or {}).items()}
    rewards |= {key: str(value) for key, value in keys.items() if value and _REWARD_KEY.fullmatch(within_variant(key))}
    yield from _function_risks({"train.reward": config.train.reward} | rewards)
    # Several of VERL's keys name code to import.
    sections = {"train": config.train} | {f"phases.{name}": phase for name, phase in config.phases.items()}
    for section, settings in sections.items():
        keys |= flatten(asdict(settings.verl), f"{section}.verl.")
    for key, value in keys.items():
        if ".verl." in key:
            identity = "verl", key.partition(".verl.")[2], str(value)
            yield Risk(identity, f"hand VERL {key}", (argument(key, value),))


def note_named(request: Request) -> None:
    """Whatever a command or its study file names is trusted from then on."""
    if request.config.dry_run:
        return
    for note in map(_note_of, _named(request)):
        with suppress(OSError):  # with a read-only home, each command has to name it
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def require_trust(risks: Iterable[Risk], request: Request, run: RunFolder) -> None:
    named = {risk.identity for risk in _named(request)}
    if unnamed := [risk for risk in dict.fromkeys(risks) if risk.identity not in named and not _note_of(risk).exists()]:
        effects = ", and ".join(risk.effect for risk in unnamed)
        keys = [key for risk in unnamed for key in risk.keys if risk.identity[0] != "task"]
        if tasks := [risk.identity[1] for risk in unnamed if risk.identity[0] == "task"]:
            keys.append(argument("trust_tasks", tasks))
        raise UserError(
            f"the settings stored in {run.path} would {effects}, which you have not named yourself. "
            f"If you trust that, add once: {' '.join(keys)}"
        )


def _named(request: Request) -> list[Risk]:
    config = request.config
    judge = Judge("any", config.judge.url, config.judge.key_variable)
    sources = [*config.tasks, *config.guard.tasks, *config.trust_tasks]
    return [*judge_risks(judge), *task_risks(sources, config.eval), *training_risks(config)]


def _function_risks(functions: dict[str, str | None]) -> Iterator[Risk]:
    for key, name in functions.items():
        if name:
            yield Risk(("function", absolute_function(name)), f"run the function {name}", (argument(key, name),))


def _note_of(risk: Risk) -> Path:
    # Two fingerprints, since the other side chooses what is compared with them.
    return user_folder() / "trusted" / (fingerprint(risk.identity) + fingerprint(risk.identity, "second half"))
