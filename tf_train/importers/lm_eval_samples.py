"""One task's file of samples, in any of the forms that lm-eval has written."""

import glob
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.data.columns import label
from tf_train.errors import UserError
from tf_train.grading.choices import pick
from tf_train.importers import cells
from tf_train.importers.lm_eval_filters import Steps, response_that_gave


def samples_file(results: Path, task: str) -> Path | None:
    folder, time = results.parent, results.stem.removeprefix("results_")
    if (dated := folder / f"samples_{task}_{time}.jsonl").exists():
        return dated
    if time != results.stem:
        return next(iter(folder.glob("*" + glob.escape(f"{task}_{time}.jsonl"))), None)
    # Up to 0.4.2, a folder held one call, and a file's name was the model's arguments and the task.
    names = json.loads(results.read_bytes())["results"]
    longer = tuple(f"_{other}.jsonl" for other in names if other.endswith(f"_{task}"))
    older = [path for path in folder.glob(f"*_{glob.escape(task)}.jsonl") if not path.name.endswith(longer)]
    found = older + list(folder.glob(f"{glob.escape(task)}_write_out_info.json"))
    return found[0] if len(found) == 1 and results.stem == "results" else None


def records(path: Path) -> Iterator[dict[str, Any]]:
    """JSON Lines, or one array."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                value = json.loads(line + file.read() if line.lstrip().startswith("[") else line.strip() or "[]")
            except ValueError:
                raise UserError(f"{path}, line {number}: not valid JSON. Was the file cut short?") from None
            for record in value if isinstance(value, list) else [value]:
                if not isinstance(record, dict):
                    raise UserError(f"{path}, line {number}: expected an object with named fields.")
                yield record


def read_samples(path: Path, key: str, filters: Mapping[str, Steps]) -> pd.DataFrame:
    """With `repeats`, lm-eval gives one verdict for them all, so each problem is still one outcome."""
    (metric, _, filter_name), rows = key.partition(","), dict[str, dict[str, Any]]()
    seen, order = Counter[str](), list(filters)
    for number, record in enumerate(records(path)):
        # Files that name no filter list every problem once for each, in order.
        seen[name := str(record.get("doc_id", number))] += 1
        by_order = order[min(seen[name], len(order)) - 1] if order else filter_name
        if record.get("filter", by_order) == filter_name and metric in record:
            try:
                row = {"correct": cells.truth(record[metric]), "grader": f"lm-eval:{key}"}
                row |= _response(record, metric, filters.get(filter_name, ()))
            except ValueError:
                return pd.DataFrame(columns=["problem_id", "doc_hash"])  # it gives partial credit
            known = rows.setdefault(name, row | {"problem_id": name, "sample": 0, "doc_hash": record.get("doc_hash")})
            if known["correct"] != row["correct"]:
                raise UserError(f"{path}, record {number + 1}: problem {name} is there twice, with two verdicts.")
    return pd.DataFrame(rows.values(), columns=None if rows else ["problem_id", "doc_hash"])


def _response(record: dict[str, Any], metric: str, steps: Steps) -> dict[str, Any]:
    arguments, filtered = record.get("arguments") or [], record.get("filtered_resps") or [None]
    asked = [list(each.values()) for each in arguments.values()] if isinstance(arguments, dict) else arguments
    question = asked[0][0] if asked else record.get("prompt_0")
    found = {"question": str(_first(question)) if question else None, "reference": cells.text(record.get("target", ""))}
    if len(filtered) > 1 and len(asked) == len(filtered) and all(isinstance(each, list) for each in filtered):
        scores, options = [float(each[0]) for each in filtered], [str(each[1]).removeprefix(" ") for each in asked]
        gold = found["reference"] or ""
        index = int(gold) if gold.isdigit() else options.index(gold) if options.count(gold) == 1 else None
        chosen = pick(scores, options, per_character=metric == "acc_norm")
        agrees = index is not None and (index == chosen) == bool(cells.truth(record[metric]))
        reference = label(index) if index is not None and agrees else None
        return found | {"choices": options, "choice_log_probs": scores, "answer": label(chosen), "reference": reference}
    response, answer = _first(record.get("resps")), _first(filtered)
    is_likelihood = isinstance(filtered[0], list) and str(filtered[0][1:]).strip("[']") in ("True", "False")
    if is_likelihood or not isinstance(response, str):
        return found
    if isinstance(repeats := record["resps"][0], list) and all(isinstance(each, str) for each in repeats):
        response = response_that_gave(answer, repeats, steps, record.get("doc"))
    return found | {"response": response, "answer": None if answer in (None, "[invalid]") else cells.text(answer)}


def _first(value: Any) -> Any:
    return _first(value[0]) if isinstance(value, list) and value else value
