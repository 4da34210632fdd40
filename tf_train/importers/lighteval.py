"""lighteval's output: results/MODEL/results_DATE.json, and with --save-details a Parquet file for each task."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.config.per_task import settings_for
from tf_train.config.stages import ImportConfig
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.json_files import json_objects
from tf_train.importers.lighteval_details import read_details
from tf_train.importers.steps import ScoredModel
from tf_train.importers.task_results import ROUNDING, TaskResult, combine, in_layout_of, is_share

LAYOUT = "lighteval's results"

_AVERAGE = ":_average"
# Those that are a share of right answers, the best first.
_METRICS = (
    *(r"acc_norm(_nospace)?", r"(loglikelihood_)?acc", r"prompt_level_strict_acc", r"extractive_match"),
    *(r"(.*_)?pass@(1(?!\d)|k.*k=1(?!\d)).*", r"avg@.*", r"em|exact_match", r"qem|pem|pqem|em_with.*", r"mc1|.*_mc1"),
)
_TASK_SETTINGS = ("prompt_function", "hf_repo", "hf_subset", "evaluation_splits", "generation_size", "stop_sequence")


def _results_files(source: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path, content in json_objects(source, lambda path: path.name.startswith("results_")):
        if isinstance(content.get("config_general"), dict) and isinstance(content.get("results"), dict):
            yield path, content


def recognises(path: Path) -> bool:
    return any(_results_files(path))


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    files = [(path, content, source) for source in sources for path, content in _results_files(source)]
    results, unusable = [], []
    for path, content, source in sorted(files, key=lambda file: (file[0].name, file[0])):
        with in_layout_of("lighteval", path):
            model = str(content["config_general"].get("model_name") or "the model")
            origin = ScoredModel(source, sources[source], _output_folder(path, model), path.stem, model)
            for key, task in _task_names(content["results"]).items():
                if metric := _metric(content["results"][key], settings_for(config.eval, task).metric):
                    results.append(_result(path, content, origin, key, task, metric))
                else:
                    unusable.append(f"{task}, with {', '.join(content['results'][key])}")
    notes = []
    if unusable:
        notes.append(
            f"{len(set(unusable))} tasks have no share of right answers that we know, and are left out (first: "
            f"{unusable[0]}). eval.metric names one."
        )
    imported = combine(results, "lighteval", config.model, notes)
    imported.groups = _groups({result.task for result in results}, set(imported.outcomes.get("task", ())))
    return imported


def _output_folder(path: Path, model: str) -> Path:
    """lighteval's --output-dir, if the file still lies where it was written."""
    within = ("results", *Path(model.strip("/")).parts)
    return path.parents[len(within)] if path.parent.parts[-len(within) :] == within else path.parent


def _task_names(results: Mapping[str, Any]) -> dict[str, str]:
    """By keys such as custom|aime24|0, which end with the number of examples. "all" is the mean of whatever ran."""
    names = {key: key.split("|")[-2] if "|" in key else key for key in results if key != "all"}
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else key for key, name in names.items()}


def _metric(values: Mapping[str, Any], asked: str | None) -> str | None:
    offered = [name for name, value in values.items() if is_share(value) and not name.endswith("_stderr")]
    patterns = [re.escape(asked)] if asked else _METRICS
    return next((name for pattern in patterns for name in offered if re.fullmatch(pattern, name)), None)


def _result(path: Path, content: dict[str, Any], origin: ScoredModel, key: str, task: str, metric: str) -> TaskResult:
    general, values, configs = content["config_general"], content["results"][key], content.get("config_tasks") or {}
    own = configs.get(key) or configs.get(key.rpartition("|")[0]) or {}
    model_config = general.get("model_config") or general
    decoding = model_config.get("generation_parameters") or {}
    settings = {name: own.get(name) for name in _TASK_SETTINGS}
    settings |= {name: value for name, value in decoding.items() if name != "seed"}
    settings |= {"few_shot": key.rpartition("|")[2], "system_prompt": model_config.get("system_prompt")}
    details = _details_file(path, origin, key)
    outcomes = read_details(details, metric) if details else pd.DataFrame()
    problems = None
    if (listed := own.get("effective_num_docs") or 0) > 0:  # newer releases write -1
        problems = min(listed, general.get("max_samples") or listed)
    elif len(outcomes) and abs(outcomes["correct"].mean() - values[metric]) < ROUNDING:
        problems = outcomes["problem_id"].nunique()
    stderr = values.get(f"{metric}_stderr")
    stderr = float(stderr) if is_share(stderr) else None
    return TaskResult(path, origin, task, metric, float(values[metric]), stderr, problems, settings, outcomes)


def _details_file(results: Path, origin: ScoredModel, key: str) -> Path | None:
    date = results.stem.removeprefix("results_")
    folders = (origin.folder / "details" / origin.model.strip("/") / date, results.parent / date, results.parent)
    return next((path for each in folders if (path := each / f"details_{key}_{date}.parquet").exists()), None)


def _groups(tasks: set[str], with_outcomes: set[str]) -> dict[str, list[str]]:
    """lighteval averages over subtasks, and we pool their problems. So a pooled group has a name of its own."""
    groups = {}
    for average in (task for task in sorted(tasks) if task.endswith(_AVERAGE)):
        name = average.removesuffix(_AVERAGE)
        members = sorted(task for task in tasks - {average} if task.startswith(f"{name}:"))
        groups[name if set(members) <= with_outcomes else average] = members
    return {name: members for name, members in groups.items() if members}
