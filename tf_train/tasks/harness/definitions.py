"""lm-eval's task definitions, found by name, in a user's YAML file or as the members of a group, and their rows.

The rows come from `data_dir` where that is set, and else from wherever the definition says.
"""

import glob
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from tf_train.data.sources import DATA_SETS, split_files
from tf_train.data.table import format_suffix
from tf_train.errors import UserError, first_line

_GROUP_KEYS = {"group", "group_alias", "task", "aggregate_metric_list", "metadata", "tag"}
_DEEPEST_GROUP = 10
FEW_SHOT_SEED = 1234  # lm-eval's

_LOCAL_LOADERS = ("json", "csv", "parquet", "text", "arrow")
_SPLIT_KEYS = ("test_split", "validation_split", "training_split", "fewshot_split")


@dataclass(frozen=True)
class Definition:
    name: str
    path: Path | None  # None where a group's file spells the task out
    overrides: Mapping[str, Any] = field(default_factory=dict)  # a group's, with each !function still a path

    def read(self, functions: bool) -> dict[str, Any]:
        """With `functions`, the Python files that it names are run."""
        own = _load(self.path, functions) if self.path else {}
        return own | (_resolved(dict(self.overrides)) if functions else dict(self.overrides)) | {"task": self.name}

    def task_config(self) -> dict[str, Any]:
        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it advises on its own command line
        return {k: v for k, v in self.read(functions=True).items() if k not in ("tag", "group", "task_list")}


def build_task(config: Mapping[str, Any], data: Mapping[str, Any] | None) -> Any:
    """lm-eval's task object. It loads its own splits unless `data` has them."""
    import datasets
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.utils import env

    datasets.disable_progress_bars()
    # It compiles a template anew for each row, which is nine tenths of the time that a task takes to load.
    if not hasattr(env.from_string, "cache_info"):
        env.from_string = cache(env.from_string)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    task = ConfigurableTask(config=dict(config) | ({"custom_dataset": lambda **_: data} if data else {}))
    task.set_fewshot_seed(FEW_SHOT_SEED)
    return task


def built_in_folder() -> Path:
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return Path(spec.origin).parent / "tasks"


@cache
def built_in() -> dict[str, Any]:
    """This reads thousands of files, and takes seconds."""
    from lm_eval.tasks._index import TaskIndex

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    return TaskIndex.build([built_in_folder()])


def is_built_in(name: str) -> bool:
    """A misspelt name is in none of the files, which is far quicker to learn than the index is."""
    word = re.compile(rb"(?<![\w-])" + re.escape(name.encode()) + rb"(?![\w-])")
    contents = (path.read_bytes() for path in built_in_folder().rglob("*yaml") if path.is_file())
    return any(name.encode() in each and word.search(each) for each in contents) and name in built_in()


def definitions(source: str) -> list[Definition]:
    """One for a task. For a group or a tag, one for each member."""
    if not is_yaml(source):
        found = _members(source, {}, {}, 0)
    elif "group" not in (config := _load(path := Path(source).expanduser().absolute(), functions=False)):
        return [Definition(path.stem, path)]
    else:
        found = _group(config, {}, _beside(path), 0)
    if not (members := list({each.name: each for each in found}.values())):
        raise UserError(f"the group {source} has no tasks.")
    return members


def is_yaml(source: str) -> bool:
    return Path(source).suffix.lower() in (".yaml", ".yml")


def _members(name: str, overrides: Mapping[str, Any], own: Mapping[str, Any], depth: int) -> Iterator[Definition]:
    if not (entry := own.get(name) or built_in().get(name)):
        if not overrides.keys() & {"dataset_path", "custom_dataset"}:
            raise UserError(f"a group names the task {name}, which is neither lm-eval's nor in a file beside it.")
        yield Definition(name, None, overrides)
    elif entry.kind.name == "TAG":
        for member in sorted(entry.tags):
            yield from _members(member, overrides, own, depth + 1)
    elif entry.kind.name == "GROUP":
        yield from _group(entry.cfg, overrides, own, depth + 1)
    else:
        yield Definition(name, entry.yaml_path, overrides)


def _group(
    config: Mapping[str, Any], overrides: Mapping[str, Any], own: Mapping[str, Any], depth: int
) -> Iterator[Definition]:
    if depth > _DEEPEST_GROUP:
        raise UserError(f"the group {config['group']} contains itself.")
    shared = {key: value for key, value in config.items() if key not in _GROUP_KEYS} | dict(overrides)
    for item in listed if isinstance(listed := config.get("task") or [], list) else [listed]:
        if isinstance(item, str):
            yield from _members(item, shared, own, depth)
        elif isinstance(item, dict) and "group" in item and isinstance(item.get("task"), list):
            yield from _group(item, shared, own, depth + 1)
        elif isinstance(item, dict) and (name := item.get("group") or item.get("task")):
            yield from _members(name, shared | {k: v for k, v in item.items() if k not in _GROUP_KEYS}, own, depth)
        else:
            raise UserError(f"the group {config['group']} has a member with no 'task'.")


def _beside(path: Path) -> dict[str, Any]:
    from lm_eval.tasks._index import TaskIndex

    index: dict[str, Any] = {}
    for other in sorted({*path.parent.glob("*.y*ml"), *path.parent.glob("*/*.y*ml")}):
        try:
            TaskIndex.process_cfg(_load(other, functions=False), other, index)
        except (ValueError, TypeError):  # not a task's file
            continue
    return index


def _load(path: Path, functions: bool) -> dict[str, Any]:
    from lm_eval.tasks._yaml_loader import load_yaml

    try:
        return load_yaml(path, resolve_func=functions)
    except FileNotFoundError as error:
        raise UserError(f"{error.filename}: no such file.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except Exception as error:  # its functions may import anything
        if "antlr4" in str(error):
            raise UserError(
                f"{path} grades with antlr4 4.11, which cannot be installed beside Hydra. For MATH, use math500."
            ) from None
        raise UserError(f"{path} cannot be loaded: {first_line(error).rstrip('.')}.") from None


def _resolved(value: Any) -> Any:
    from lm_eval.tasks._yaml_loader import _import_fun_from_str

    if isinstance(value, dict):
        return {key: _resolved(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_resolved(each) for each in value]
    is_function = isinstance(value, str) and value.startswith("/") and Path(value).with_suffix(".py").is_file()
    return _import_fun_from_str(value) if is_function and not Path(value).exists() else value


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
