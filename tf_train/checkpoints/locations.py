"""From what the user wrote in `checkpoints=` to a place and a step for each checkpoint."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tf_train.checkpoints.checkpoint import MANIFEST, saved_steps, step_folder
from tf_train.checkpoints.hub import HubName, revisions
from tf_train.checkpoints.layouts import Layout, awaits_conversion, models_inside, read_layout
from tf_train.checkpoints.shards import fsdp_files, is_zero_tag_folder, zero_conversion_advice, zero_tag
from tf_train.checkpoints.weights import ADAPTER_CONFIG, stamp
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import HubRecord

Entries = str | Sequence[str] | Mapping[int, str] | None

# VERL puts a checkpoint's parts in these, under the folder that names its step.
_VERL_PARTS = ("actor", "huggingface", "lora_adapter")
_MODEL_FILES = ("config.json", ADAPTER_CONFIG, "fsdp_config.json", *_VERL_PARTS)
_STEP = re.compile(
    r"(?<![a-z\d])(?:checkpoint|ckpt|(?:global)?step|steps|iter)[-_=]?(\d{1,15})(?![a-z\d.])|^(\d{1,15})$",
    re.IGNORECASE,
)
_EPOCH = re.compile(r"(?:(?:checkpoint|ckpt)[-_])?epoch[-_=]?(\d{1,9})", re.IGNORECASE)
_UNFINISHED = re.compile(r"^\.|^tmp[-_]|[._-](?:tmp|partial)$")
_MOST_CHECKPOINTS = 10_000
_MOST_PATHS_SHOWN = 5
_WITH_STEPS = "'checkpoints={10:a,20:b}'"


@dataclass(frozen=True)
class Location:
    step: int | None
    place: Path | HubName
    pin: HubRecord | None = field(default=None, compare=False)

    @property
    def pinned_name(self) -> str:
        if self.pin and isinstance(self.place, HubName):
            return str(HubName(self.place.repo, self.pin.commit))
        return str(self)

    @classmethod
    def gone_from(cls, entry: str, step: int) -> "Location":
        """Where a deleted step probably lay. `entry` named that one checkpoint, or the trainer's folder."""
        place = _place(entry)
        is_one = isinstance(place, HubName) or step_in(_outer(place).name) == step
        return cls(step, place if is_one else Path(str(place), f"checkpoint-{step}"))

    @property
    def series(self) -> str:
        """Its place without its step, which the checkpoints of one training share."""
        whole = Path(self.place.repo) if isinstance(self.place, HubName) else _outer(self.place)
        folder = whole.parent.resolve() if whole.is_absolute() else whole.parent
        name = _EPOCH.sub("#", _STEP.sub("#", whole.name))
        return f"{folder}/{name if '#' in name else re.sub(rf'(?<![0-9])0*{self.step}(?![0-9])', '#', name)}"

    def stamp(self) -> str:
        """Changes when a trainer writes this checkpoint again."""
        return stamp([Path(str(self), "trainer_state.json")])

    def layout(self, allow_pickle: bool) -> Layout:
        return read_layout(self.place, allow_pickle, self.pin.commit if self.pin else None)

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
    """By step, in order: those that `entries` name, and those that `out` keeps from earlier commands."""
    earlier = earlier_locations(out) if entries else {}
    kept = {step: each for step, each in earlier.items() if isinstance(each.place, HubName) or each.place.exists()}
    return dict(sorted((kept | locate_named(entries, out, may_be_empty)).items()))


def earlier_locations(out: RunFolder) -> dict[int, Location]:
    earlier = out.state.evaluation.sweep.earlier_checkpoints
    return _pinned({step: Location(step, _place(name)) for step, name in earlier.items()}, _pins(out))


def beside(locations: Iterable[Location], moved: Collection[Location]) -> Iterator[Location]:
    """The checkpoints in the folders that hold `locations`, and where those that `moved` would lie there."""
    for folder in dict.fromkeys(_outer(each.place).parent for each in locations if isinstance(each.place, Path)):
        for each in moved:
            if isinstance(each.place, Path):
                yield Location(each.step, folder / each.place.relative_to(_outer(each.place).parent))
        yield from (Location(step, path) for path, step in _numbered_inside(folder).items())


def _outer(folder: Path) -> Path:
    """`folder`, or the one round it that names the step, as `global_step_20` for `global_step_20/actor`."""
    names_a_step = _STEP.fullmatch(folder.parent.name) and not folder.parent.name.isdigit()  # that may be a job's id
    is_inside = folder.name in _VERL_PARTS or (names_a_step and step_in(folder.name) is None)
    return _outer(folder.parent) if is_inside else folder


def _pins(out: RunFolder) -> dict[HubName, HubRecord]:
    return {HubName.of(name): pin for name, pin in out.state.evaluation.sweep.commits.items()}


def _pinned(by_step: Mapping[int, Location], pins: Mapping[HubName, HubRecord]) -> dict[int, Location]:
    """A checkpoint on the hub stays at the commit where its run first found it."""
    return {
        step: replace(each, pin=pins.get(each.place)) if isinstance(each.place, HubName) else each
        for step, each in sorted(by_step.items())
    }


def locate_named(entries: Entries, out: RunFolder, may_be_empty: bool = False) -> dict[int, Location]:
    """Only those that `entries` name."""
    pins = _pins(out) if entries else {}
    if run := source_run(entries, out):
        found = [Location(step, step_folder(run, step)) for step in saved_steps(run)]
    elif isinstance(entries, Mapping):
        found = [Location(step, _place(entry)) for step, entry in entries.items()]
    else:
        listed = [entries] if isinstance(entries, str) else list(entries or ())
        expanded = (each for entry in listed for each in _expand(entry, may_be_empty, not listed[1:], pins))
        found = list(dict.fromkeys(expanded))
        if isinstance(entries, str) and (left_over := out.state.evaluation.sweep.left_over):
            found = [each for each in found if each.step not in left_over or left_over[each.step] != each.stamp()]
        if all(each.step is None for each in found):
            found = [replace(each, step=number) for number, each in enumerate(found, 1)]
    if entries and not found and not may_be_empty:
        raise UserError(
            f"checkpoints={entries} holds no checkpoint: no checkpoint-N, global_step_N, step_N or epoch_N folder."
            + _what_lies_there(entries)
        )
    if len(found) > _MOST_CHECKPOINTS:
        raise UserError(f"checkpoints= names {len(found):,} checkpoints, past the limit of {_MOST_CHECKPOINTS:,}.")
    by_step: dict[int, Location] = {}
    for each in found:
        if each.step is None:
            raise UserError(f"{each}: its name gives no step, as the others' do. Say each: {_WITH_STEPS}.")
        if (other := by_step.setdefault(each.step, each)) != each:
            raise UserError(
                f"{other} and {each} are both step {each.step}, and a run is one line of steps. "
                f"Leave one out, or say each step: {_WITH_STEPS}."
            )
    return _pinned(by_step, pins)


def remarks_on(entries: Entries) -> Iterator[str]:
    """All that is left out of a trainer's folder, or numbered otherwise than its name says."""
    for folder in _folders(entries):
        numbered, by_step = _numbered_inside(folder), _by_step(folder)
        for path in _subfolders(folder) if numbered else ():
            if path not in numbered and _folder_step(path) is None and _holds_a_model(path):  # such as `final`
                yield f"{path} is left out, because nothing says its step. To add it: {_WITH_STEPS}."
        with suppress(UserError):  # a damaged file is named when it is to be scored
            if zero := list(filter(awaits_conversion, _numbered_inside(folder.absolute()) or [folder.absolute()])):
                yield f"{_some(zero)} cannot be scored as DeepSpeed ZeRO's partitions. {zero_conversion_advice(zero)}"
        for copy, original in _copies(by_step).items():
            yield f"{copy} is left out, because {original} is the same step. To choose: {_WITH_STEPS}."
        if numbered and not by_step:
            first, step = next(iter(numbered.items()))
            yield f"steps count epochs, since nothing says more: {first} is step {step}."
            if _is_checkpoint(folder) and not trainer_state(folder):
                yield f"the model in {folder} itself is left out, because nothing says its step."


def _folders(entries: Entries) -> list[Path]:
    listed = [entries] if isinstance(entries, str) else entries or ()
    return [Path(entry).expanduser() for entry in listed if isinstance(entry, str)]


def _what_lies_there(entries: Entries) -> str:
    inside = [path for folder in _folders(entries) for path in _subfolders(folder)]
    if deeper := [path for path in inside if _numbered_inside(path)]:
        return f" There are some in {_some(deeper)}: name one of those."
    if models := [path for path in inside if _is_checkpoint(path)]:
        return f" It has the models {_some(models)}. Say their steps: {_WITH_STEPS}."
    others = [path for folder in _folders(entries) for path in sorted(folder.glob("*"))]
    return f" It has {_some(others)}." if others else ""


def _some(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - _MOST_PATHS_SHOWN} more" if len(paths) > _MOST_PATHS_SHOWN else ""
    return ", ".join(map(str, paths[:_MOST_PATHS_SHOWN])) + more


def trainer_state(folder: Path) -> dict:
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / "trainer_state.json").read_bytes()))
    return {}


def _place(entry: str) -> Path | HubName:
    return Path(entry).expanduser().absolute() if is_path(entry) else HubName.of(entry)


def _expand(entry: str, may_be_empty: bool, alone: bool, known: Collection[HubName]) -> list[Location]:
    if isinstance(place := _place(entry), HubName):
        return _on_the_hub(place, alone, known)
    if place.is_file():
        raise UserError(f"checkpoints: {entry} is a file. Name the folder that holds the checkpoint.")
    if inside := _numbered_inside(place):
        # Trainer's last save may lie beside its numbered ones.
        last = trainer_state(place).get("global_step") if _is_checkpoint(place) else None
        if last is not None and last > max(inside.values()):
            inside[place] = last
        return [Location(step, path) for path, step in inside.items()]
    has_model_inside = step_in(place.name) is not None and models_inside(place)
    # In a list, a folder that has gone is one bad checkpoint.
    if _is_checkpoint(place) or has_model_inside or not alone:
        return [Location(_folder_step(place), place)]
    if not place.exists() and not may_be_empty:
        raise UserError(f"checkpoints={entry}: no such folder.")
    return []


def _on_the_hub(hub: HubName, alone: bool, known: Collection[HubName]) -> list[Location]:
    if hub.revision and set(hub.revision) & set("*?["):
        matching = (name for name in revisions(hub.repo, known) if fnmatchcase(name, hub.revision))
        names = [name for name in matching if step_in(name) is not None]
        if not names:
            raise UserError(f"checkpoints: no revision of {hub.repo} matches {hub.revision} and names a step.")
    elif alone and not hub.revision and step_in(hub.repo) is None:
        names = [name for name in revisions(hub.repo, known) if step_in(name) is not None]
    else:
        names = []
    step = step_in(hub.revision or "")
    one = Location(step_in(hub.repo) if step is None else step, hub)
    return [Location(step_in(name), HubName(hub.repo, name)) for name in names] or [one]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir() and not _UNFINISHED.search(path.name))


def _numbered_inside(folder: Path) -> dict[Path, int]:
    """The checkpoints in a trainer's folder, with their steps."""
    found = _by_step(folder)
    copies = _copies(found)
    return {path: step for path, step in found.items() if path not in copies} or _by_epoch(folder)


def _copies(steps: Mapping[Path, int]) -> dict[Path, Path]:
    """Each with the folder that is read in its place, as `checkpoint-20-merged` with `checkpoint-20`."""
    by_step: dict[int, list[Path]] = {}
    for path in sorted(steps, key=lambda path: len(path.name)):
        by_step.setdefault(steps[path], []).append(path)
    copies: dict[Path, Path] = {}
    for original, *others in by_step.values():
        named_after_it = re.compile(rf"(.*[-_.])?{re.escape(original.name)}([-_.].*)?")
        derived = [path for path in others if named_after_it.fullmatch(path.name)]
        if derived and _holds_a_model(original):
            copies |= dict.fromkeys(derived, original)
        elif len(derived) == 1:  # it was converted from a format that is not read
            copies[original] = derived[0]
    return copies


def _by_epoch(folder: Path) -> dict[Path, int]:
    """torchtune and Accelerate's scripts count from 0, but their epoch_0 has been trained, and step 0 has not."""
    inside = [path for path in _subfolders(folder) if _is_checkpoint(path) or not _is_checkpoint(folder)]
    epochs = sorted((int(match[1]), path) for path in inside if (match := _EPOCH.fullmatch(path.name)))
    shift = 1 if epochs and epochs[0][0] == 0 else 0
    return {path: number + shift for number, path in epochs}


def _by_step(folder: Path) -> dict[Path, int]:
    inside = [path for path in _subfolders(folder) if path.name not in _VERL_PARTS and not _is_no_model(path)]
    steps = {path: step for path in inside if (step := _folder_step(path)) is not None}
    in_names = {step_in(path.name) for path in inside}
    # `best` and `latest` are links to a numbered folder, or copies of one.
    return {path: step for path, step in steps.items() if step_in(path.name) is not None or step not in in_names}


def _is_no_model(folder: Path) -> bool:
    """What VERL leaves of a checkpoint that it pruned, or DeepSpeed's optimiser state within a checkpoint."""
    if _has_model_files(folder):
        return False
    if is_zero_tag_folder(folder):  # DeepSpeed alone saves each step as one
        is_in_a_step = bool(step_in(folder.parent.name)) and not folder.parent.name.isdigit()
        return is_in_a_step or _has_model_files(folder.parent) or not zero_tag(folder)
    return any(folder.glob("data*.pt"))


def _is_checkpoint(folder: Path) -> bool:
    return _has_model_files(folder) or bool(fsdp_files(folder) or zero_tag(folder))


def _holds_a_model(folder: Path) -> bool:
    return _is_checkpoint(folder) or bool(models_inside(folder))


def _has_model_files(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _MODEL_FILES)


def _folder_step(folder: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / MANIFEST).read_bytes())["step"])
    if (step := step_in(folder.name)) is not None:
        return step
    return _folder_step(folder.parent) if folder.name in _VERL_PARTS else trainer_state(folder).get("global_step")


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
