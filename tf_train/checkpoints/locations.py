"""From what the user wrote in `checkpoints=` to a place and a step for each checkpoint."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tf_train.checkpoints.checkpoint import MANIFEST, saved_steps, step_folder
from tf_train.checkpoints.hub import HubName, revisions
from tf_train.checkpoints.weights import ADAPTER_CONFIG
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder

Entries = str | Sequence[str] | Mapping[int, str] | None

# VERL puts a checkpoint's parts in these, under the folder that names its step.
_PARTS = ("actor", "huggingface", "lora_adapter")
_MARKS = ("config.json", ADAPTER_CONFIG, "fsdp_config.json", *_PARTS)
_STEP = re.compile(
    r"(?<![a-z\d])(?:checkpoint|ckpt|(?:global)?step|steps|iter)[-_=]?(\d{1,15})(?![a-z\d.])|^(\d{1,15})$",
    re.IGNORECASE,
)
_UNFINISHED = re.compile(r"^\.|^tmp[-_]|[._-](?:tmp|partial)$")
_MOST = 10_000


@dataclass(frozen=True)
class Location:
    step: int | None
    place: Path | HubName

    def __str__(self) -> str:
        return str(self.place)


def is_path(entry: str) -> bool:
    """Whatever is not a path is a hub id. A folder may be yet to come, or gone."""
    has_hub_form = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", entry)
    return not has_hub_form or Path(entry).exists() or (not has_hub_form[1] and Path(entry).parent.is_dir())


def source_run(entries: Entries, out: RunFolder) -> RunFolder | None:
    """The run of ours whose checkpoints are meant, if it is one."""
    if not entries:
        return out
    if not isinstance(only := entries[0] if isinstance(entries, list) and len(entries) == 1 else entries, str):
        return None
    path = Path(only).expanduser().resolve()
    for run in map(RunFolder, [path, path.parent] if path.name == "checkpoints" else [path]):
        if run.holds_results:  # so a damaged state is named, and the folder not taken for another trainer's
            return run
        with suppress(UserError):
            if run.state.versions:
                return run
    return None


def locate(entries: Entries, out: RunFolder, may_be_empty: bool = False) -> dict[int, Location]:
    """By step, in order."""
    if run := source_run(entries, out):
        found = [Location(step, step_folder(run, step)) for step in saved_steps(run)]
    elif isinstance(entries, Mapping):
        found = [Location(step, _place(entry)) for step, entry in entries.items()]
    else:
        listed = [entries] if isinstance(entries, str) else list(entries or ())
        found = list(dict.fromkeys(each for entry in listed for each in _expand(entry, may_be_empty, not listed[1:])))
        if all(each.step is None for each in found):
            found = [replace(each, step=number) for number, each in enumerate(found, 1)]
    if entries and not found and not may_be_empty:
        raise UserError(f"checkpoints={entries} holds no checkpoint: no checkpoint-N, global_step_N or step_N folder.")
    if len(found) > _MOST:
        raise UserError(f"checkpoints= names {len(found):,} checkpoints, past the limit of {_MOST:,}.")
    by_step: dict[int, Location] = {}
    for each in found:
        if each.step is None:
            raise UserError(
                f"{each}: its name gives no step, as the others' do. Say each: 'checkpoints={{10:a,20:b}}'."
            )
        if (other := by_step.setdefault(each.step, each)) != each:
            raise UserError(
                f"{other} and {each} are both step {each.step}, and a run is one line of steps. "
                "Leave one out, or say each step: 'checkpoints={10:a,20:b}'."
            )
    return dict(sorted(by_step.items()))


def left_out(entries: Entries) -> list[Path]:
    """Models in the trainer's folder that no step can be found for, such as `final`."""
    folders = [
        Path(e).expanduser() for e in ([entries] if isinstance(entries, str) else entries or ()) if type(e) is str
    ]
    inside = (path for folder in folders if _numbered_inside(folder) for path in _subfolders(folder))
    return [path for path in inside if _is_checkpoint(path) and _folder_step(path) is None]


def trainer_state(folder: Path) -> dict:
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / "trainer_state.json").read_bytes()))
    return {}


def _place(entry: str) -> Path | HubName:
    return Path(entry).expanduser().absolute() if is_path(entry) else HubName.of(entry)


def _expand(entry: str, may_be_empty: bool, alone: bool) -> list[Location]:
    if isinstance(place := _place(entry), HubName):
        return _on_the_hub(place, alone)
    if place.is_file():
        raise UserError(f"checkpoints: {entry} is a file. Name the folder that holds the checkpoint.")
    if inside := _numbered_inside(place):
        # Trainer's last save may lie beside its numbered ones.
        last = trainer_state(place).get("global_step") if _is_checkpoint(place) else None
        return inside + [Location(last, place)] * (last is not None and last > max(each.step or 0 for each in inside))
    if _is_checkpoint(place) or not alone:  # in a list, a folder that has gone is one bad checkpoint
        return [Location(_folder_step(place), place)]
    if not place.exists() and not may_be_empty:
        raise UserError(f"checkpoints={entry}: no such folder.")
    return []


def _on_the_hub(hub: HubName, alone: bool) -> list[Location]:
    if hub.revision and set(hub.revision) & set("*?["):
        names = [name for name in revisions(hub.repo) if fnmatchcase(name, hub.revision) and step_in(name) is not None]
        if not names:
            raise UserError(f"checkpoints: no revision of {hub.repo} matches {hub.revision} and names a step.")
    elif alone and not hub.revision and step_in(hub.repo) is None:
        names = [name for name in revisions(hub.repo) if step_in(name) is not None]
    else:
        names = []
    step = step_in(hub.revision or "")
    one = Location(step_in(hub.repo) if step is None else step, hub)
    return [Location(step_in(name), HubName(hub.repo, name)) for name in names] or [one]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir() and not _UNFINISHED.search(path.name))


def _numbered_inside(folder: Path) -> list[Location]:
    inside = [path for path in _subfolders(folder) if path.name not in _PARTS and not _is_no_model(path)]
    named = {step_in(path.name) for path in inside}
    found = (Location(_folder_step(path), path) for path in inside)
    # `best` and `latest` are links to a numbered folder, or copies of one.
    return [e for e in found if e.step is not None and (step_in(Path(str(e)).name) is not None or e.step not in named)]


def _is_no_model(folder: Path) -> bool:
    """What VERL leaves of a checkpoint that it pruned, or DeepSpeed's optimiser state within a checkpoint."""
    leftovers = ("data*.pt", "*optim_states.pt", "*model_states.pt")
    return not _is_checkpoint(folder) and any(any(folder.glob(pattern)) for pattern in leftovers)


def _is_checkpoint(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _MARKS)


def _folder_step(folder: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / MANIFEST).read_bytes())["step"])
    if (step := step_in(folder.name)) is not None:
        return step
    return _folder_step(folder.parent) if folder.name in _PARTS else trainer_state(folder).get("global_step")


def step_in(name: str) -> int | None:
    numbers = _STEP.findall(name.rpartition("/")[2])
    return int("".join(numbers[-1])) if numbers else None


def absolute_entries(entries: Any) -> Any:
    """The value of `checkpoints=` or `source=`, as it holds from any working folder."""
    if isinstance(entries, dict):
        return {step: absolute_entries(entry) for step, entry in entries.items()}
    if isinstance(entries, list):
        return [absolute_entries(entry) for entry in entries]
    return str(Path(entries).expanduser().absolute()) if entries and is_path(entries) else entries
