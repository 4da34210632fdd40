"""Is the study that a command describes the one that `out` holds?"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from tf_train.checkpoints.checkpoint import saved_steps, step_folder
from tf_train.config.keys import flatten
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import OriginRecord, PhaseRecord
from tf_train.training import checkpoint_commit
from tf_train.training.algorithms import why_unread
from tf_train.training.origin import Origin
from tf_train.training.verl_config import SECTIONS

# These say where things lie, or follow from other settings. Fingerprints stand for the data and the reward.
_NOT_COMPARED = {
    *("data", "columns", "rows", "dropped_rows", "holdout_by", "holdout_tasks", "data_fingerprint"),
    *("reward", "reward_fingerprint", "reward_columns_fingerprint", "replay_prompts", "replay_fingerprint"),
    *("original", "kl_reference", "start", "parent"),
}
# VERL's keys for logs and for fitting into memory, which a user must be able to change after a crash.
_HARMLESS_VERL_KEYS = (
    *("logger", "project_name", "experiment_name", "rollout_data_dir", "num_workers", "gpu_memory_utilization"),
    "calculate_log_probs",
    *("max_token_len_per_gpu", "param_offload", "optimizer_offload", "enable_gradient_checkpointing"),
)


class DifferentRun(UserError):
    def __init__(self, run: RunFolder, change: str, way_out: str) -> None:
        super().__init__(f"{run.path} holds a different run: {change}. {way_out}")
        self.change = change


def continued_records(phases: Sequence[PhaseRecord], origin: Origin | None, run: RunFolder) -> list[PhaseRecord]:
    """What the run's record becomes, or an error that names the setting that differs.

    Phases may be added. One that has saved nothing yet may still change, and the last that has may be given more steps.
    """
    training, reached = run.state.training, checkpoint_commit.last_step(run)
    started = checkpoint_commit.started_phases(run)
    if reached and not (started or training.origin):
        raise UserError(
            f"{run.state_file.path} does not say how the checkpoints of this run were trained, so training cannot go "
            "on here. Restore that file from a copy, or go on in a new out= with branch_from= set to a checkpoint."
        )
    pairs, several = list(zip(started, phases, strict=False)), sum(phase.method != "blend" for phase in phases) > 1
    changes = (_change(before, now, _key_prefix(now, several)) for before, now in pairs)
    if change := (reached and _origin_change(training.origin, origin)) or next(filter(None, changes), None):
        raise DifferentRun(run, change, "Choose another out=, or repeat its settings.")
    for before, now in pairs:
        if now.steps > before.steps and (obstacle := _obstacle_to_more_steps(before, started, run)):
            last = max((step for step in saved_steps(run) if step <= before.end), default=before.end)
            raise DifferentRun(
                run,
                f"{_key_prefix(now, several)}steps was {before.steps}, and is now {now.steps}. "
                f"It cannot be raised, because {obstacle}",
                f"Choose another out=, where branch_from={step_folder(run, last)} trains on from those weights.",
            )
    return [*phases, *started[len(phases) :]]


def _obstacle_to_more_steps(phase: PhaseRecord, started: Sequence[PhaseRecord], run: RunFolder) -> str | None:
    """More steps must give the run that would have come of asking for them at once."""
    if phase != started[-1]:
        return f"the phase {started[-1].name} has gone on from its end"
    optimiser = f"{SECTIONS[phase.method].optim}."
    own = {key.removeprefix(optimiser): value for key, value in phase.verl.items() if key.startswith(optimiser)}
    schedule = own.get("warmup_style") or own.get("lr_scheduler_type", "constant")
    if schedule != "constant":
        return f"its {schedule} learning-rate schedule was laid out for {phase.steps} steps"
    if own.get("lr_warmup_steps_ratio") and (own.get("lr_warmup_steps") or 0) <= 0:
        return "its learning-rate schedule warms up for a share of all steps (lr_warmup_steps_ratio)"
    if not checkpoint_commit.can_resume(run):
        return f"{run.trainer} no longer has the optimiser's state"
    return None


def _key_prefix(phase: PhaseRecord, several: bool) -> str:
    return f"phases.{phase.name}." if several or phase.method == "blend" else "train."


def _origin_change(before: OriginRecord | None, now: Origin | None) -> str | None:
    if before and (now is None or (before.step, before.weights) != (now.step, now.weights)):
        return f"it has branch_from={before.checkpoint}"
    return "it is not a branch, so branch_from= cannot be set" if now and not before else None


def _change(before: PhaseRecord, now: PhaseRecord, prefix: str) -> str | None:
    if (before.name, before.method) != (now.name, now.method):
        return (
            f"its study has the phase '{before.name}' ({before.method}) where this study= has "
            f"'{now.name}' ({now.method})"
        )
    if now.method != "blend" and now.steps > before.steps:
        before = replace(before, steps=now.steps)
    old, new = _settings(before), _settings(now)
    has_other_data = before.data_fingerprint != now.data_fingerprint
    for key in sorted(old | new, key=lambda key: key == "steps"):  # steps may follow from weights, or from the data
        if old.get(key) != new.get(key) and not (key == "steps" and has_other_data):
            return f"{_full_key(key, prefix)} was {_shown(old.get(key))}, and is now {_shown(new.get(key))}"
    if has_other_data:
        return f"{prefix}data does not give the rows, or the mixture, that it was trained on ({before.data})"
    if before.replay_fingerprint != now.replay_fingerprint:
        prompts = before.replay_prompts or "the model's own"
        return f"{prefix}replay_prompts does not give the prompts that it was trained with ({prompts})"
    if before.original and before.original != now.original:  # where it was found by itself, it may have to be named
        return f"train.original was {before.original}, and is now {_shown(now.original)}"
    if before.reward_fingerprint != now.reward_fingerprint:
        return f"{prefix}reward is not the code that it was trained with ({before.reward or 'the grader'})"
    if before.reward_columns_fingerprint not in (None, now.reward_columns_fingerprint):
        return f"{prefix}data does not give the reward the columns that it was trained with ({before.data})"
    return None


def _full_key(setting: str, prefix: str) -> str:
    """Some settings belong to the whole study, whichever phase records them."""
    if setting == "seed":
        return setting
    return f"train.{setting}" if setting.startswith(("lora", "holdout")) else prefix + setting


def _settings(phase: PhaseRecord) -> dict[str, Any]:
    compared = {key: value for key, value in asdict(phase).items() if key not in _NOT_COMPARED}
    unread = {key for key in phase.verl if phase.method == "grpo" and why_unread(key, phase.verl, phase.algorithm)}
    read = {key: value for key, value in phase.verl.items() if key not in unread}
    flat = flatten(compared | {"verl": {phase.method: read}})
    return {key: value for key, value in flat.items() if not key.endswith(_HARMLESS_VERL_KEYS)}


def _shown(value: object) -> object:
    return "not set" if value is None else value
