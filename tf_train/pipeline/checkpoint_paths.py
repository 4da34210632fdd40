"""Where a step of a sweep over someone else's checkpoints lies, found with no network."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tf_train.checkpoints.hub import HubName
from tf_train.checkpoints.locations import is_path, locate
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder


def swept_path(run: RunFolder, step: int) -> str:
    """A folder, or a hub id at the commit that was scored. Empty where the checkpoint is no longer found."""
    for name, pin in run.state.evaluation.sweep.commits.items():
        if pin.step == step:
            return str(HubName(HubName.of(name).repo, pin.commit))
    if earlier := run.state.evaluation.sweep.earlier_checkpoints.get(step):
        return earlier if Path(earlier).exists() else ""
    entries = run.state.checkpoints
    if not isinstance(entries, Mapping):
        listed = [entries] if isinstance(entries, str) else entries
        on_hub = [entry for entry in listed if not is_path(entry)]
        lists_revisions = len(on_hub) == len(listed) or any(set(entry) & set("*?[") for entry in on_hub)
        if lists_revisions:
            return ""
    with suppress(UserError, OSError):
        return str(locate(entries, run, may_be_empty=True).get(step, ""))
    return ""
