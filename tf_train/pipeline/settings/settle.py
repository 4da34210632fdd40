"""From what a command says and what its run remembers to the config that the stages work with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import msgspec

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.locations import source_run
from tf_train.config.arguments import argument
from tf_train.config.checks import check, check_defaults_apply, require
from tf_train.config.compose import Request
from tf_train.config.keys import flatten, variant_keys
from tf_train.config.schema import ABILITIES, HOLDOUT, Config, Eval, Judge, Phase, Report, Reward, Train, VerlKeys
from tf_train.errors import UserError, first_line
from tf_train.pipeline.settings.validation import validated_as_trained
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.tasks.catalog import distinct_sources, name_of
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.tasks.protocol import stored_protocol
from tf_train.terminal import say

Section = TypeVar("Section", Config, Train, Eval, Judge, Reward, Report)

# These say where and how a phase runs, not what it learns. Each command that names its study says them anew.
_PLACEMENT_KEYS = ("device", "processes", "rollout", "side_by_side", "state_minutes", "verl")


@dataclass(frozen=True)
class Settings:
    """All that a command that scores or trains works with. It is settled once, before any stage starts."""

    request: Request
    run: RunFolder
    config: Config
    compared: dict[str, str]

    @classmethod
    def of(cls, request: Request, run: RunFolder, config: Config) -> "Settings":
        """Adds the report's settings to a `config` that is otherwise settled."""
        report, compared = settle_report(request, run)
        return cls(request, run, replace(config, report=report), compared)


def run_folder(config: Config) -> RunFolder:
    """A dry run needs no `out`."""
    return RunFolder((config.out or "OUT") if config.dry_run else require(config.out, "out", "runs/first"))


def stored_config(run: RunFolder) -> Config:
    """The defaults, for a new run."""
    try:
        return msgspec.convert(run.stored_settings(), Config)
    except msgspec.ValidationError as error:
        raise run.state_file.damaged(first_line(error)) from None


def settle_study(request: Request, run: RunFolder, needs_tasks: bool) -> tuple[Config, Config]:
    """The study as it trains, and as it is scored. They differ where it goes on with the run's last evaluation.

    A run that has saved a step keeps how it trains. A command that names no study goes on with the run's.
    """
    stored, has_begun = stored_config(run), bool(saved_steps(run))
    config = replace(request.config, data_dir=_data_dir(request, stored))
    adds_phases = bool(stored.phases and has_begun) and stored.phases.keys().isdisjoint(config.phases)
    has_whole_phases = bool(config.phases) and all(phase.method for phase in config.phases.values())
    names_a_study = bool(config.study) or (has_whole_phases and not adds_phases)
    if run.state.training.trained and (has_begun or not names_a_study):
        config = _continued_training(request, config, run, names_a_study)
    if needs_tasks and not (config.tasks or config.guard.tasks or config.train.holdout or request.names("tasks")):
        config = _with_usual_tasks(request, config, stored, has_begun)
    if config.other_models and request.names("model") and not request.names("other_models") and names_a_study:
        others = argument("other_models", config.other_models)
        say(f"model= replaces all of the study's models. To keep the others, add {others}.")
        config = replace(config, other_models=[])
    study = _with_scorers(request, config, stored)

    # Self-replay is drawn, and blends are rounded, as the run is scored, also by a command that scores nothing.
    if resumes_last_eval := stored.tasks and not study.tasks:
        seed = study.seed if request.names("seed") else stored.seed
        scored = replace(study, tasks=stored.tasks, eval=_continued_evaluation(request, stored.eval), seed=seed)
    else:
        holdout = [HOLDOUT] if study.train.holdout and HOLDOUT not in study.tasks else []
        phases = [replace(study.train, **each.overrides()) for each in study.phases.values() if each.trains]
        scored = _asked_as_trained(replace(study, tasks=[*holdout, *study.tasks]), phases)
    check(scored := _with_guarded_tasks(scored))
    scored = validated_as_trained(request, scored, study, stored)
    return study if resumes_last_eval else scored, scored


def _continued_training(request: Request, config: Config, run: RunFolder, names_a_study: bool) -> Config:
    stored = stored_config(run)
    left_out = ["loggers", *(_PLACEMENT_KEYS if names_a_study else ["verl"])]
    if request.names("train.steps"):
        left_out.append("epochs")
    train = _taking(config.train, stored.train, (key for key in _unchosen(request, "train") if key not in left_out))
    earlier = replace(stored, seed=_training_seed(run, config.seed))
    unchosen = (key for key in ("model", "branch_from", "seeds", "seed") if not request.chooses(key))
    config = _taking(replace(config, train=train), earlier, unchosen)
    if not names_a_study:
        return _continued_study(request, config, stored)
    _announce_training(request.config, config)
    if stored.guard.tasks and not request.chooses("guard.tasks"):
        say(f"This command names no guard, so the run goes on without its guard on {stored.guard.tasks}.")
    return config


def _with_usual_tasks(request: Request, config: Config, stored: Config, has_begun: bool) -> Config:
    """Those of study=finetune, unless the run has others. Rows can be held out only before training begins."""
    usual = [DRIFT, ABILITIES]
    if stored.tasks and (has_begun or stored.tasks != [HOLDOUT, *usual]):
        return config
    has_data = any(each.data or config.train.data for each in config.phases.values() if each.trains)
    holdout = "auto" if has_data and not (has_begun or request.chooses("train.holdout")) else None
    return replace(config, tasks=usual, train=replace(config.train, holdout=holdout))


def _with_guarded_tasks(config: Config) -> Config:
    """A guard's task is scored like any other. It may be named as the report names it, or be part of another."""
    if not config.guard.tasks:
        return config
    scored = {name_of(source) for source in distinct_sources(config.tasks, config.eval)} if config.tasks else set()
    added = [
        source
        for source in config.guard.tasks
        if source not in config.tasks and name_of(source) not in scored and not source.startswith(f"{HOLDOUT}_")
    ]
    return replace(config, tasks=[*config.tasks, *added])


def settle_evaluation(request: Request, run: RunFolder, same_settings: bool = False) -> Config:
    """A command that names its tasks says all about their evaluation, so it means the same whatever ran before it.

    One that names none goes on with the run's last evaluation, and so does one with `same_settings`.
    """
    config, stored = request.config, stored_config(run)
    if run.stored_settings():
        taken: dict[str, Any] = {"model": stored.model, "checkpoints": stored.checkpoints}
        if same_settings or not (request.names("tasks", "study") and config.tasks):
            taken |= {"tasks": stored.tasks, "seed": stored.seed}
            config = replace(config, eval=_continued_evaluation(request, stored.eval))
        else:
            taken["seed"] = _training_seed(run, config.seed)
        taken = {key: value for key, value in taken.items() if key not in request.given}
        config = replace(config, data_dir=_data_dir(request, stored), **taken)
    trained_in = source_run(config.checkpoints, run) or run
    config = _asked_as_trained(config, [each for each in trained_in.state.training.trained if each.method != "blend"])
    study = stored_config(trained_in)
    check(config := _with_scorers(request, config, stored))
    return validated_as_trained(request, config, study, replace(study, report=stored.report))


def _asked_as_trained(config: Config, phases: Sequence[Train | PhaseRecord]) -> Config:
    """By default a model is asked as every phase trained it: without its chat template, or with arguments for that."""
    asked = config.eval
    if asked.chat_template is None and {each.chat_template for each in phases} == {False}:
        asked = replace(asked, chat_template=False)
    is_alike = phases and all(each.template_args == phases[0].template_args for each in phases)
    if is_alike and phases[0].template_args and not asked.template_args and asked.chat_template is not False:
        plain = {k: {"template_args": {}} | v for k, v in asked.per_task.items() if v.get("chat_template") is False}
        asked = replace(asked, template_args=dict(phases[0].template_args), per_task=asked.per_task | plain)
    return replace(config, eval=asked)


def settle_report(request: Request, run: RunFolder) -> tuple[Report, dict[str, str]]:
    """The report's settings, and the folder of each run to compare with, by the name that the user gave it."""
    stored = stored_config(run)
    keys = [name for name in _unchosen(request, "report") if name != "loggers"]  # nothing is sent unasked
    report = _taking(request.config.report, stored.report, keys)
    if request.chooses("compare"):
        return report, {name: str(RunFolder.existing(name).path) for name in request.config.compare}
    folders = run.stored_settings().get("compare_folders") or {}
    return report, {name: str(folders.get(name, name)) for name in stored.compare}


def newly_set_tasks(request: Request, run: RunFolder | None) -> set[str]:
    """The names under eval.per_task that the command itself gives, and that the run does not have yet."""
    stored = stored_config(run).eval.per_task if run else {}
    return {name for name in request.config.eval.per_task.keys() - stored if request.names(f"eval.per_task.{name}")}


def decided_engine_and_dtype(run: RunFolder) -> tuple[str | None, str | None]:
    """What a machine once chose for this run's sweeps. Where the run does not say, its protocols do."""
    evaluation, stored = run.state.evaluation, stored_config(run)
    engine, dtype = evaluation.sweep.default_engine, evaluation.sweep.default_dtype
    if engine and dtype:
        return engine, dtype
    tasks = sorted(evaluation.evaluated.values(), key=lambda task: task.source in stored.tasks)
    # A state file that was lost, or cut short, names no task.
    protocols = [task.protocol for task in tasks] or sorted(
        each for (each,) in OutcomeStore(run).distinct(["protocol"])
    )
    for name in protocols[-1:]:
        protocol = stored_protocol(run, name)
        if not stored.eval.engine and stored.eval.dtype != "float32":
            engine = engine or protocol.get("engine")
        if not stored.eval.dtype:
            dtype = dtype or protocol.get("dtype")
    return engine, dtype


def _unchosen(request: Request, section: str) -> list[str]:
    """The section's keys that neither the command nor its study has set."""
    names = (each.name for each in fields(getattr(request.config, section)))
    return [name for name in names if not request.chooses(f"{section}.{name}")]


def _taking(own: Section, stored: Section, keys: Iterable[str]) -> Section:
    return replace(own, **{key: getattr(stored, key) for key in keys})


def _data_dir(request: Request, stored: Config) -> str | None:
    return request.config.data_dir if request.chooses("data_dir") else stored.data_dir


def _training_seed(run: RunFolder, default: int) -> int:
    """The stored `seed` is that of the last evaluation, which may have had its own. With `seeds`, it always counts."""
    if (stored := stored_config(run)).seeds:
        return stored.seed
    return next((phase.seed for phase in run.state.training.trained if phase.seed is not None), default)


def _announce_training(asked: Config, settled: Config) -> None:
    """Someone who meant to start another training in this folder must learn that it is the same one."""
    before, after = (
        {key: getattr(each, key) for key in ("seed", "seeds", "branch_from")}
        | {f"train.{key}": value for key, value in vars(each.train).items()}
        for each in (asked, settled)
    )
    if taken := [f"{key}={value}" for key, value in after.items() if value != before[key]]:
        say(f"As in the run: {', '.join(taken)}.")


def _continued_study(request: Request, config: Config, stored: Config) -> Config:
    """The run's study, with what the command changes in it."""
    phases = dict(stored.phases)
    for name, own in config.phases.items():
        earlier = phases.get(name, Phase())
        changes: dict[str, Any] = {key: value for key, value in vars(own).items() if value not in (None, {})}
        changes["verl"] = _merged_verl(earlier.verl, own.verl)
        if own.steps or own.epochs:  # the one replaces the other
            changes |= {"steps": own.steps, "epochs": own.epochs}
        phases[name] = replace(earlier, **changes)
    config = _taking(config, stored, (key for key in ("control", "other_models", "guard") if not request.names(key)))
    train = replace(config.train, verl=_merged_verl(stored.train.verl, config.train.verl))
    config = replace(config, study=stored.study, phases=phases, train=train)
    if "variants" not in request.given:
        config = replace(config, variants=_merged_variants(stored.variants, config.variants))
    check_defaults_apply(config, request.given)
    return config


def _merged_variants(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = dict(stored)
    for name, keys in own.items():
        merged[name] = keys and variant_keys(stored.get(name) or {}) | variant_keys(keys)
    return merged


def _merged_verl(stored: VerlKeys, own: VerlKeys) -> VerlKeys:
    return VerlKeys(flatten(stored.sft) | flatten(own.sft), flatten(stored.grpo) | flatten(own.grpo))


def _continued_evaluation(request: Request, stored: Eval) -> Eval:
    own = request.config.eval
    keys = [each.name for each in fields(Eval) if f"eval.{each.name}" not in request.given and each.name != "watch"]
    return replace(own, **{key: _merged(getattr(stored, key), getattr(own, key)) for key in keys})


def _merged(stored: Any, own: Any) -> Any:
    """The command adds to a mapping that the run has, entry by entry. Any other value is the run's."""
    if not (isinstance(stored, dict) and isinstance(own, dict)):
        return stored
    in_both = {key: _merged(stored[key], own[key]) for key in own if isinstance(stored.get(key), dict)}
    return stored | own | in_both


def _with_scorers(request: Request, config: Config, stored: Config) -> Config:
    """A judge or a reward model stays with its run, or some steps would be graded unlike the others."""
    judge = _scorer(request, "judge", config.judge, stored.judge)
    if judge.url and not judge.model and "judge.model" not in request.given:
        raise UserError("judge.url is set, but judge.model is not. Give the name that the server knows it by.")
    return replace(config, judge=judge, reward=_scorer(request, "reward", config.reward, stored.reward))


def _scorer(request: Request, section: str, own: Any, stored: Any) -> Any:
    named = {each.name for each in fields(own) if f"{section}.{each.name}" in request.given}
    if stored.model and "model" not in named:
        own = _taking(own, stored, (each.name for each in fields(own) if each.name not in named))
    if named & {"model", "url"} and own.optional and "optional" not in named:
        # A preset's `optional` and `gpus` are meant for its own model, not for the one that replaces it.
        own = replace(own, optional=False, gpus=own.gpus if "gpus" in named else None)
    return own
