"""Is the study that a command describes the one that `out` holds?"""

from collections.abc import Sequence
from typing import Any

from tf_train.config.keys import flatten
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import OriginRecord, PhaseRecord
from tf_train.training import checkpoint_commit
from tf_train.training.origin import Origin

# These say where things lie, or follow from other settings. Fingerprints stand for the data and the reward.
_NOT_COMPARED = {"data", "reward", "rows", "data_fingerprint", "reward_fingerprint", "kl_reference", "start", "parent"}
# VERL's keys for logs and for fitting into memory, which a user must be able to change after a crash.
_HARMLESS_VERL_KEYS = (
    *("logger", "project_name", "experiment_name", "rollout_data_dir", "num_workers", "gpu_memory_utilization"),
    *("max_token_len_per_gpu", "param_offload", "optimizer_offload", "enable_gradient_checkpointing"),
)


def continued_records(phases: Sequence[PhaseRecord], origin: Origin | None, run: RunFolder) -> list[PhaseRecord]:
    """What the run's record becomes, or an error that names the setting that differs.

    Phases may be added. One that has saved nothing yet may still change.
    """
    training, reached = run.state.training, checkpoint_commit.last_step(run)
    started = [phase for phase in training.trained if phase.start < reached]
    if reached and not (started or training.origin):
        raise UserError(
            f"{run.state_file.path} does not say how the checkpoints of this run were trained, so training cannot go "
            "on here. Restore that file from a copy, or go on in a new out= with branch_from= set to a checkpoint."
        )
    changes = (_change(before, now, len(phases) > 1) for before, now in zip(started, phases, strict=False))
    change = (_origin_change(training.origin, origin) if reached else None) or next(filter(None, changes), None)
    if change:
        raise UserError(f"{run.path} holds a different run: {change}. Choose another out=, or repeat its settings.")
    return [*phases, *started[len(phases) :]]


def _origin_change(before: OriginRecord | None, now: Origin | None) -> str | None:
    if before and (now is None or (before.step, before.weights) != (now.step, now.weights)):
        return f"it has branch_from={before.run}/checkpoints/step_{before.step}"
    return "it is not a branch, so branch_from= cannot be set" if now and not before else None


def _change(before: PhaseRecord, now: PhaseRecord, several: bool) -> str | None:
    if (before.name, before.method) != (now.name, now.method):
        return (
            f"its study has the phase '{before.name}' ({before.method}) where this study= has "
            f"'{now.name}' ({now.method})"
        )
    prefix = f"phases.{now.name}." if several else "train."
    old, new = _settings(before), _settings(now)
    for key in sorted(old | new, key=lambda key: key == "steps"):  # a blend's steps follow from its weights
        if old.get(key) != new.get(key):
            name = key if key == "seed" else f"train.{key}" if key.startswith("lora") else prefix + key
            return f"{name} was {_shown(old.get(key))}, and is now {_shown(new.get(key))}"
    if before.data_fingerprint != now.data_fingerprint:
        return f"{prefix}data does not give the rows, or the mixture, that it was trained on ({before.data})"
    if before.reward_fingerprint != now.reward_fingerprint:
        return f"{prefix}reward is not the code that it was trained with ({before.reward or 'the grader'})"
    return None


def _settings(phase: PhaseRecord) -> dict[str, Any]:
    compared = {key: value for key, value in vars(phase).items() if key not in _NOT_COMPARED}
    flat = flatten(compared | {"verl": {phase.method: phase.verl}})
    return {key: value for key, value in flat.items() if not key.endswith(_HARMLESS_VERL_KEYS)}


def _shown(value: object) -> object:
    return "not set" if value is None else value
