"""Which model and which training the checkpoints descend from, and whether each belongs with them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import MANIFEST
from tf_train.checkpoints.conversion import check_same_weights, read_pieces
from tf_train.checkpoints.hub import HubName
from tf_train.checkpoints.layouts import Layout
from tf_train.checkpoints.locations import Location, is_path, trainer_state
from tf_train.checkpoints.tensor_names import has_vision_variant
from tf_train.checkpoints.tokenizer_files import vocabulary
from tf_train.checkpoints.weights import fingerprint_weights, weight_files
from tf_train.data.json_file import read_json, read_json_if_present
from tf_train.errors import UserError
from tf_train.run_folder.migration import check_format
from tf_train.run_folder.state import BaseRecord

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "n_embd", "n_layer")


def manifest_of(layout: Layout) -> dict[str, Any]:
    """Empty for another trainer's checkpoint."""
    path = layout.folder / MANIFEST
    manifest = read_json_if_present(path)
    if "format_version" not in manifest:
        return {}
    check_format(manifest["format_version"], path)
    return manifest


def readable_layouts(locations: Iterable[Location], allow_pickle: bool) -> Iterator[Layout]:
    """One that cannot be read is skipped. Its error is reported when it is to be scored."""
    for location in locations:
        with suppress(UserError):
            yield location.layout(allow_pickle)


def named_base(layout: Layout) -> BaseRecord | None:
    """The name and revision of the model that a checkpoint says it started from. Full weights do not say."""
    if manifest := manifest_of(layout):
        return BaseRecord(**manifest["base"])
    if layout.rank and (name := layout.config.get("base_model_name_or_path")):
        return BaseRecord(name, layout.config.get("revision"))
    return BaseRecord(str(layout.frozen)) if layout.frozen else None


def check_descent(layout: Layout, base: BaseModel | None) -> None:
    if base is None:
        if layout.rank:
            named = named_base(layout)
            cause = f"of {named.name}, and this run has no base model" if named else "that does not name its base"
            raise UserError(f"{layout.name} is an adapter {cause}. Set model=.")
    elif (manifest := manifest_of(layout)) and manifest["base"]["fingerprint"] != base.fingerprint:
        raise UserError(f"{layout.name} descends from {manifest['base']['name']}, not from this run's {base.name}.")
    elif layout.frozen:
        check_same_weights(read_pieces(weight_files(layout.frozen)), base.folder, layout.name)


def check_same_kind(layout: Layout, reference: Path) -> None:
    """One tokenizer serves the whole trajectory, so a token must mean the same at every checkpoint."""
    ours, theirs = _text_model(read_json(reference / "config.json")), _text_model(layout.config)
    if key := next((key for key in _SHAPE if key in ours and theirs.get(key, ours[key]) != ours[key]), None):
        raise UserError(f"{layout.name} is another model: its {key} is {theirs[key]}, not {ours[key]}.")
    known, own = vocabulary(reference), vocabulary(layout.tokenizer)
    if (token := next((t for t, number in known.items() if own.get(t, number) != number), None)) is not None:
        raise UserError(f"{layout.name} has another tokenizer: {token!r} is token {own[token]}, not {known[token]}.")


def _text_model(config: dict[str, Any]) -> dict[str, Any]:
    if not has_vision_variant(config):
        return config
    text = config | (config.get("text_config") or {})
    return text | {"model_type": str(text.get("model_type")).removesuffix("_text")}


def other_base(layout: Layout, base: BaseModel) -> str | None:
    """The base that another trainer's adapter names, unless that is `base` or seems a copy of it."""
    named = named_base(layout) if layout.rank and not layout.frozen and not manifest_of(layout) else None
    if not named:
        return None
    folder, ours = Path(named.name).expanduser(), HubName.of(base.name)
    if folder.is_dir():
        return None if _holds(folder, base) else named.name
    if base.revision and not is_path(named.name):
        same_commit = not named.revision or named.revision in (base.revision, ours.revision or "main")
        is_same = named.name.lower() == ours.repo.lower() and same_commit
        return None if is_same else str(HubName(named.name, named.revision))
    return None if folder.name in (Path(ours.repo).name, base.revision) else named.name


def _holds(folder: Path, base: BaseModel) -> bool:
    with suppress(UserError, OSError):
        return folder.resolve() == base.folder.resolve() or fingerprint_weights(folder) == base.fingerprint
    return False


def logged_losses(location: Location) -> dict[int, str]:
    """Trainer and TRL keep them in each checkpoint, and two checkpoints of one training agree on them."""
    return losses_in(trainer_state(location.place).get("log_history") if isinstance(location.place, Path) else None)


def losses_in(history: object) -> dict[int, str]:
    """By step, in order. As texts, so that a loss that is not a number equals itself."""
    lines = (line for line in history if isinstance(line, dict)) if isinstance(history, list) else ()
    losses = {line["step"]: str(line["loss"]) for line in lines if "loss" in line and isinstance(line.get("step"), int)}
    return dict(sorted(losses.items()))


def longest_log(locations: Mapping[int, Location]) -> dict[int, str]:
    return next(filter(None, (logged_losses(locations[step]) for step in sorted(locations, reverse=True))), {})


def thinned(losses: Mapping[int, str]) -> dict[int, str]:
    """The first, second, fourth and so on, and the last: enough to know the training by."""
    numbered = enumerate(losses.items(), 1)
    return {step: loss for n, (step, loss) in numbered if n.bit_count() == 1 or n == len(losses)}


def first_difference(ours: Mapping[int, str], theirs: Mapping[int, str]) -> int | None:
    return min((step for step in ours.keys() & theirs.keys() if ours[step] != theirs[step]), default=None)
