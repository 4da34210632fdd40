"""The rows behind an lm-eval definition: from `data_dir` where that is set, else from wherever it says."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_train.data.sources import DATA_SETS, split_files
from tf_train.data.table import format_suffix
from tf_train.errors import UserError

_LOCAL_LOADERS = ("json", "csv", "parquet", "text", "arrow")
_SPLIT_KEYS = ("test_split", "validation_split", "training_split", "fewshot_split")


class NotInDataDir(UserError):
    """A group can do without such a member."""


def splits_used(config: Mapping[str, Any], few_shot: int) -> dict[str, str | None]:
    """The config's split keys, without those that would be loaded and never read."""
    if not (scored := next((key for key in _SPLIT_KEYS[:2] if config.get(key)), None)):
        raise UserError(f"task {config['task']} has neither a test_split nor a validation_split.")
    used, examples = {scored}, config.get("fewshot_config") or {}
    if few_shot and not examples.get("samples") and not examples.get("split"):
        used.add(next(key for key in reversed(_SPLIT_KEYS) if config.get(key)))
    return {key: config[key] if key in used else None for key in _SPLIT_KEYS}


def split_names(config: Mapping[str, Any]) -> set[str]:
    names = [*(config.get(key) for key in _SPLIT_KEYS), (config.get("fewshot_config") or {}).get("split")]
    return set(filter(None, names))


def local_data(config: Mapping[str, Any], data_dir: str | None) -> dict[str, Any] | None:
    """None where lm-eval is to load it."""
    import datasets

    hub_id, subset = str(config.get("dataset_path")), config.get("dataset_name")
    if not data_dir or hub_id in _LOCAL_LOADERS or config.get("custom_dataset") or Path(hub_id).is_dir():
        return None
    short, root = Path(hub_id).name, Path(data_dir).expanduser()
    known = [e.folder for e in DATA_SETS.values() if Path(e.hub_id).name == short and e.config == (subset or e.config)]
    # A folder for the whole data set cannot say which of its subsets it holds.
    whole = [short, short.lower()] if subset in (None, "default", "main") else []
    own = [config["task"], *(name for name in ("humaneval", "mbpp") if config["task"] == f"{name}_instruct")]
    names = [*own, *(f"{each}/{subset}" for each in (short, short.lower()) if subset), *known[:1], *whole]
    if not (folder := next((root / name for name in names if (root / name).is_dir()), None)):
        raise NotInDataDir(
            f"task {config['task']}: data_dir={data_dir} has no folder {' or '.join(dict.fromkeys(names))}. "
            "Add one, or leave data_dir out."
        )
    readers = {".parquet": datasets.Dataset.from_parquet, ".csv": datasets.Dataset.from_csv}
    files = {split: split_files(folder, split) for split in split_names(config)}
    return {
        split: readers.get(format_suffix(paths[0]), datasets.Dataset.from_json)([glob.escape(str(p)) for p in paths])
        for split, paths in files.items()
    }
