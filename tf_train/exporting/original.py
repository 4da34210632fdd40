"""The model that an export descends from. Self-replay and the anchor learn from that, and not from the fine-tune.

An export is shared, so it names a local base only by its last name and its fingerprint. The path is noted in the
user's own configuration folder.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel, find_model
from tf_train.config.arguments import argument
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.exporting.destination import Destination
from tf_train.run_folder.state import BaseRecord
from tf_train.runtime.environment import user_folder


def note_original(base: BaseModel) -> BaseRecord | None:
    """For the record of an export whose run started from `base`."""
    if earlier := Destination(base.folder).record():
        return earlier.original
    if base.revision:
        return base.record()
    with suppress(OSError):  # the path is then asked for, if it is ever needed
        _note(base.record()).parent.mkdir(parents=True, exist_ok=True)
        _note(base.record()).write_text(base.name)
    return replace(base.record(), name=base.folder.name)


def original_model(base: BaseModel, named: str | None) -> BaseModel:
    if named:
        return find_model(named, "train.original")
    if not (export := Destination(base.folder).record()):
        return base
    if (record := export.original) and (found := _found(record)):
        return found
    which = f"{record.name}, which is not found" if record else "a model that it does not name"
    raise UserError(
        f"model={base.name} is a fine-tune of {which}. Self-replay and the anchor learn from that original, so add "
        f"train.original=MODEL. To hold the model to what it is now, add {argument('train.original', base.name)}."
    )


def _found(record: BaseRecord) -> BaseModel | None:
    with suppress(OSError, UserError):
        name = record.name if record.revision else _note(record).read_text()
        if (model := find_model(name, "train.original", record.revision)).fingerprint == record.fingerprint:
            return model
    return None


def _note(record: BaseRecord) -> Path:
    return user_folder() / "originals" / fingerprint(record.fingerprint)
