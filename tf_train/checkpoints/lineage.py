"""Which model the checkpoints descend from, and whether each belongs with it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import MANIFEST
from tf_train.checkpoints.conversion import check_same_weights, read_pieces
from tf_train.checkpoints.layouts import Layout, read_layout
from tf_train.checkpoints.locations import Location
from tf_train.checkpoints.weights import weight_files
from tf_train.data.json_file import read_json
from tf_train.errors import UserError
from tf_train.run_folder.state import BaseRecord
from tf_train.run_folder.state_file import check_format

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "n_embd", "n_layer")


def manifest_of(layout: Layout) -> dict[str, Any]:
    """Empty for another trainer's checkpoint."""
    path = layout.folder / MANIFEST
    manifest = read_json(path) if path.exists() else {}
    if "format_version" not in manifest:
        return {}
    check_format(manifest["format_version"], path)
    return manifest


def readable(locations: Iterable[Location], allow_pickle: bool) -> Iterator[Layout]:
    """The others are named later, when they are to be scored."""
    for location in locations:
        with suppress(UserError):
            yield read_layout(location.place, allow_pickle)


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
            raise UserError(f"{layout.name} is an adapter, and does not name its base. Set model=.")
    elif (manifest := manifest_of(layout)) and manifest["base"]["fingerprint"] != base.fingerprint:
        raise UserError(f"{layout.name} descends from {manifest['base']['name']}, not from this run's {base.name}.")
    elif layout.frozen:
        check_same_weights(read_pieces(weight_files(layout.frozen)), base.folder, layout.name)


def check_same_kind(layout: Layout, reference: Path) -> None:
    """One tokenizer serves the whole trajectory, so a token must mean the same at every checkpoint."""
    ours = read_json(reference / "config.json")
    for key in (key for key in _SHAPE if key in ours and layout.config.get(key, ours[key]) != ours[key]):
        raise UserError(f"{layout.name} is another model: its {key} is {layout.config[key]}, not {ours[key]}.")
    known, own = _vocabulary(reference), _vocabulary(layout.folder)
    if (token := next((t for t, number in known.items() if own.get(t, number) != number), None)) is not None:
        raise UserError(f"{layout.name} has another tokenizer: {token!r} is token {own[token]}, not {known[token]}.")


def doubts(layout: Layout, reference: Path, base: BaseModel | None) -> Iterator[str]:
    """What may be meant, but changes what the scores say."""
    source = base.name if base else "the first checkpoint"
    if _template(layout.folder) not in (None, _template(reference)):
        yield f"has another chat template than {source}, whose template is used for every checkpoint"
    if (known := _vocabulary(reference)) and _vocabulary(layout.folder).keys() - known.keys():
        yield f"has tokens that {source} lacks. Its tokenizer is used for every checkpoint, so they are never read"
    named = None if manifest_of(layout) else layout.rank and layout.config.get("base_model_name_or_path")
    if base and named and not {Path(named).name} & {Path(base.name).name.partition("@")[0], base.revision}:
        yield f"names {named} as its base, and is applied to {base.name}"


def _template(folder: Path) -> object:
    if (own_file := folder / "chat_template.jinja").exists():
        return own_file.read_text("utf-8").strip()
    config = folder / "tokenizer_config.json"
    template = read_json(config).get("chat_template") if config.exists() else None
    return template.strip() if isinstance(template, str) else template


def _vocabulary(folder: Path) -> dict[str, int]:
    path = folder / "tokenizer.json"
    try:
        return _tokens_in(path.read_bytes()) if path.exists() else {}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged.") from None


@lru_cache(maxsize=4)
def _tokens_in(content: bytes) -> dict[str, int]:
    tokenizer = json.loads(content)
    listed = tokenizer["model"]["vocab"]
    tokens = listed if isinstance(listed, dict) else {token: number for number, (token, _) in enumerate(listed)}
    return tokens | {each["content"]: each["id"] for each in tokenizer.get("added_tokens", [])}
