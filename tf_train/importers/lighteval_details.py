"""One task's details file, in the two forms that lighteval has written."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tf_train.data.columns import label
from tf_train.data.size_limit import check_files
from tf_train.digest import fingerprint
from tf_train.errors import UserError, first_line
from tf_train.grading.choices import pick
from tf_train.importers.shares import one_row_a_sample
from tf_train.importers.task_results import in_layout_of

# The others hold token ids and logits, which are most of the file.
_COLUMNS = ("doc", "metric", "model_response.text", "model_response.logprobs")
_OLDER_COLUMNS = ("example", "metrics", "predictions", "gold", "choices", "gold_index")
_MEAN_OF_SAMPLES = re.compile(r"avg@|pass@(1(?!\d)|k.*k=1(?!\d))")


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
    try:
        with pq.ParquetFile(path) as file:
            columns = _COLUMNS if "doc" in file.schema_arrow.names else _OLDER_COLUMNS
            check_files([path], columns)
            for batch in file.iter_batches(256, columns=list(columns)):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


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
