"""lighteval's output: results/MODEL/results_DATE.json, and with --save-details a Parquet file for each task."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.config.per_task import settings_for
from tf_train.config.stages import ImportConfig
from tf_train.data.columns import label
from tf_train.data.size_limit import check_files
from tf_train.data.table import open_parquet
from tf_train.digest import fingerprint
from tf_train.grading.choices import pick
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.shares import one_row_a_sample
from tf_train.importers.steps import ScoredModel, given_step
from tf_train.importers.task_results import ROUNDING, TaskResult, combine, is_share
from tf_train.importers.tool_files import in_layout_of, json_objects

LAYOUT = "lighteval's results"

_AVERAGE = ":_average"
# Those that are a share of right answers, the best first.
_METRICS = (
    *(r"acc_norm(_nospace)?", r"(loglikelihood_)?acc", r"prompt_level_strict_acc", r"extractive_match"),
    *(r"(.*_)?pass@(1(?!\d)|k.*k=1(?!\d)).*", r"avg@.*", r"em|exact_match", r"qem|pem|pqem|em_with.*", r"mc1|.*_mc1"),
)
_TASK_SETTINGS = ("prompt_function", "hf_repo", "hf_subset", "evaluation_splits", "generation_size", "stop_sequence")
# Of a details file. The others hold token ids and logits, which are most of the file.
_COLUMNS = ("doc", "metric", "model_response.text", "model_response.logprobs")
_OLDER_COLUMNS = ("example", "metrics", "predictions", "gold", "choices", "gold_index")
_MEAN_OF_SAMPLES = re.compile(r"avg@|pass@(1(?!\d)|k.*k=1(?!\d))")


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
            name = str(content["config_general"].get("model_name") or "the model")
            step = given_step(sources[source], name, config.model)
            model = ScoredModel.found_in(source, _output_folder(path, name), path.stem, name, step)
            for key, task in _task_names(content["results"]).items():
                if metric := _metric(content["results"][key], settings_for(config.eval, task).metric):
                    results.append(_result(path, content, model, key, task, metric))
                else:
                    unusable.append(f"{task}, with {', '.join(content['results'][key])}")
    notes = []
    if unusable:
        notes.append(
            f"{len(set(unusable))} tasks have no share of right answers that we know, and are left out (first: "
            f"{unusable[0]}). eval.metric names one."
        )
    imported = combine(results, "lighteval", notes)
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


def _result(path: Path, content: dict[str, Any], model: ScoredModel, key: str, task: str, metric: str) -> TaskResult:
    general, values, configs = content["config_general"], content["results"][key], content.get("config_tasks") or {}
    own = configs.get(key) or configs.get(key.rpartition("|")[0]) or {}
    model_config = general.get("model_config") or general
    decoding = model_config.get("generation_parameters") or {}
    settings = {name: own.get(name) for name in _TASK_SETTINGS}
    settings |= {name: value for name, value in decoding.items() if name != "seed"}
    settings |= {"few_shot": key.rpartition("|")[2], "system_prompt": model_config.get("system_prompt")}
    details = _details_file(path, model.name, key)
    outcomes = read_details(details, metric) if details else pd.DataFrame()
    problems = None
    if (listed := own.get("effective_num_docs") or 0) > 0:  # newer releases write -1
        problems = min(listed, general.get("max_samples") or listed)
    elif len(outcomes) and abs(outcomes["correct"].mean() - values[metric]) < ROUNDING:
        problems = outcomes["problem_id"].nunique()
    stderr = values.get(f"{metric}_stderr")
    stderr = float(stderr) if is_share(stderr) else None
    return TaskResult(path, model, task, metric, float(values[metric]), stderr, problems, settings, outcomes)


def _details_file(results: Path, model: str, key: str) -> Path | None:
    date = results.stem.removeprefix("results_")
    usual = _output_folder(results, model) / "details" / model.strip("/") / date
    folders = (usual, results.parent / date, results.parent)
    return next((path for each in folders if (path := each / f"details_{key}_{date}.parquet").exists()), None)


def _groups(tasks: set[str], with_outcomes: set[str]) -> dict[str, list[str]]:
    """lighteval averages over subtasks, and we pool their problems. So a pooled group has a name of its own."""
    groups = {}
    for average in (task for task in sorted(tasks) if task.endswith(_AVERAGE)):
        name = average.removesuffix(_AVERAGE)
        members = sorted(task for task in tasks - {average} if task.startswith(f"{name}:"))
        groups[name if set(members) <= with_outcomes else average] = members
    return {name: members for name, members in groups.items() if members}


def read_details(path: Path, metric: str) -> pd.DataFrame:
    rows, seen = [], Counter[str]()
    with in_layout_of("lighteval", path):
        for record in _records(path):
            row = _row(record, metric) if "doc" in record else _older_row(record, metric)
            seen[name := row["problem_id"]] += 1
            rows.append(row | {"problem_id": name if seen[name] == 1 else f"{name}#{seen[name]}"})
    table = pd.DataFrame(rows)
    if table.empty or table["correct"].isna().all():  # a metric of the whole corpus
        return pd.DataFrame()
    samples = table.pop("samples")
    right = table["correct"] * samples
    if _MEAN_OF_SAMPLES.search(metric) and (samples > 1).any() and ((right - right.round()).abs() < 1e-4).all():
        # Nothing says which of the responses were the right ones.
        return one_row_a_sample(table.drop(columns="response"), samples)
    return table.assign(sample=0)


def _records(path: Path) -> Iterator[dict[str, Any]]:
    with open_parquet(path) as file:
        columns = _COLUMNS if "doc" in file.schema_arrow.names else _OLDER_COLUMNS
        check_files([path], columns)
        for batch in file.iter_batches(256, columns=list(columns)):
            yield from batch.to_pylist()


def _row(record: dict[str, Any], metric: str) -> dict[str, Any]:
    doc, response = record["doc"], record["model_response"]
    choices, texts = doc["choices"] or [], response.get("text") or []
    golds = doc["gold_index"] if isinstance(doc["gold_index"], list) else [doc["gold_index"]]
    name = doc.get("id") or fingerprint(doc["query"], choices)
    row = _outcome(str(name), doc["query"], record["metric"].get(metric), texts)
    if len(choices) > 1 and len(response.get("logprobs") or []) == len(choices) and not texts:
        return row | _choice(choices, golds, response["logprobs"], row["correct"], metric)
    return row | {"reference": _only([choices[gold] for gold in golds if gold in range(len(choices))])}


def _older_row(record: dict[str, Any], metric: str) -> dict[str, Any]:
    """It has no id, and some releases wrote each list and dict as its repr."""
    values: dict[str, Any] = {name: record.get(name) or [] for name in _OLDER_COLUMNS[1:]}
    values = {name: ast.literal_eval(each) if isinstance(each, str) else each for name, each in values.items()}
    predictions = values["predictions"]
    texts = predictions[0] if predictions and isinstance(predictions[0], list) else predictions
    name = fingerprint(record["example"], values["choices"], values["gold"])
    texts = [each for each in texts if isinstance(each, str)]
    row = _outcome(name, record["example"], values["metrics"].get(metric), texts)
    return row | {"reference": _only(values["gold"])}


def _outcome(name: str, question: str, score: Any, texts: list[str]) -> dict[str, Any]:
    return {
        "problem_id": name,
        "question": question,
        "correct": float(score) if isinstance(score, int | float) else None,
        "response": texts[0] if len(texts) == 1 else None,
        "samples": max(1, len(texts)),
    }


def _choice(choices: list[str], golds: list[int], scores: list[float], correct: float, metric: str) -> dict[str, Any]:
    """The pick is named only where it fits the verdict, since lighteval has other ways to normalise than ours."""
    options = [choice.removeprefix(" ") for choice in choices]
    chosen = pick(scores, options, per_character=metric.startswith("acc_norm"))
    agrees = (chosen in golds) == bool(correct)
    return {
        "choices": options,
        "choice_log_probs": scores,
        "answer": label(chosen) if agrees else None,
        "reference": label(golds[0]) if agrees and len(golds) == 1 else None,
    }


def _only(references: list[Any]) -> str | None:
    return references[0].strip() if len(references) == 1 and isinstance(references[0], str) else None
