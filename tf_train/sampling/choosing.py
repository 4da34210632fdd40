"""The checkpoints to sample from: the same that the offline estimates count."""

from pathlib import Path

from tf_train.analysis.pool import thinned
from tf_train.config.schema import Config, Report
from tf_train.errors import UserError
from tf_train.evaluation.subject import Subject
from tf_train.run_folder import RunFolder
from tf_train.terminal import step_list
from tf_train.trajectory.checkpoint import MANIFEST, Checkpoint
from tf_train.trajectory.locations import Location, locate
from tf_train.trajectory.trajectory import Trajectory
from tf_train.trajectory.weights import read_json


def newest_checkpoints(config: Config, scratch: RunFolder) -> tuple[Subject, list[Checkpoint]]:
    """Newest first."""
    subject, locations, asked = Subject.find(config, scratch), locate(config.checkpoints, scratch), config.sample
    has_base = bool(subject.base) or 0 in locations
    trained = thinned(sorted(step for step, location in locations.items() if step and not _is_blend(location)))
    offered = [*trained[::-1], *[0] * (asked.include_base and has_base)]
    if absent := set(asked.steps) - {*locations, *[0] * has_base}:
        raise UserError(f"there is no step {min(absent)} to sample from. The steps are {step_list(sorted(locations))}.")
    if asked.steps and asked.t not in (None, len(set(asked.steps))):
        raise UserError(f"t={asked.t}, but {len(set(asked.steps))} steps are named. Give one or the other.")
    if not asked.steps and len(offered) < (asked.t or 1):
        raise UserError(f"t={asked.t or 1}, and {len(offered)} checkpoints count: {step_list(offered) or 'none'}.")
    steps = sorted(set(asked.steps), reverse=True) or offered[: asked.t or Report.max_t]
    trajectory = Trajectory(subject.base, subject.prompting, config.eval.allow_pickle)
    trajectory.read({step: locations[step] for step in steps if step in locations})
    for cause in trajectory.bad.values():
        raise UserError(cause)
    return subject, [trajectory.checkpoints[step] for step in steps]


def _is_blend(location: Location) -> bool:
    manifest = location.place / MANIFEST if isinstance(location.place, Path) else None
    return bool(manifest and manifest.exists() and read_json(manifest).get("kind") == "blend")
