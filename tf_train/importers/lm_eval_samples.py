"""One task's file of samples, in any of the forms that lm-eval has written."""

import glob
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.data.columns import label
from tf_train.errors import UserError
from tf_train.grading.choices import pick
from tf_train.grading.grader import canonical, final_answer
from tf_train.importers import cells
from tf_train.importers.tool_files import records

FilterSteps = Sequence[Mapping[str, Any]]  # of one filter, as a results file lists them

_CHOOSING = ("take_first", "take_first_k", "majority_vote")
# These read each response on its own. A results file may name any function, and no other is run.
_READING = (
    *("regex", "multi_choice_regex", "regex_pos", "remove_whitespace"),
    *("lowercase", "uppercase", "map", "format_span"),
)


def samples_file(results: Path, task: str, all_tasks: Collection[str]) -> Path | None:
    folder, time = results.parent, results.stem.removeprefix("results_")
    if (dated := folder / f"samples_{task}_{time}.jsonl").exists():
        return dated
    if time != results.stem:
        return next(iter(folder.glob("*" + glob.escape(f"{task}_{time}.jsonl"))), None)
    # Up to 0.4.2, a folder held one call, and a file's name was the model's arguments and the task.
    longer = tuple(f"_{other}.jsonl" for other in all_tasks if other.endswith(f"_{task}"))
    older = [path for path in folder.glob(f"*_{glob.escape(task)}.jsonl") if not path.name.endswith(longer)]
    found = older + list(folder.glob(f"{glob.escape(task)}_write_out_info.json"))
    return found[0] if len(found) == 1 and results.stem == "results" else None


def read_samples(path: Path, key: str, filters: Mapping[str, FilterSteps]) -> pd.DataFrame:
    """With `repeats`, lm-eval gives one verdict for them all, so each problem is still one outcome."""
    (metric, _, filter_name), rows = key.partition(","), dict[str, dict[str, Any]]()
    metric, seen, order = metric.lower(), Counter[str](), list(filters)
    for number, record in enumerate(records(path)):
        # Files that name no filter list every problem once for each, in order.
        seen[name := str(record.get("doc_id", number))] += 1
        by_order = order[min(seen[name], len(order)) - 1] if order else filter_name
        if record.get("filter", by_order) == filter_name and metric in record:
            try:
                row = {"correct": cells.truth(record[metric]), "grader": f"lm-eval:{key}"}
                row |= _response(record, metric, filters.get(filter_name, ()))
            except ValueError:
                return pd.DataFrame()  # it gives partial credit
            known = rows.setdefault(name, row | {"problem_id": name, "sample": 0, "doc_hash": record.get("doc_hash")})
            if known["correct"] != row["correct"]:
                raise UserError(f"{path}, record {number + 1}: problem {name} is there twice, with two verdicts.")
    return pd.DataFrame(rows.values())


def _response(record: dict[str, Any], metric: str, steps: FilterSteps) -> dict[str, Any]:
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
        response = _response_that_gave(answer, repeats, steps, record.get("doc"))
    return found | {"response": response, "answer": None if answer in (None, "[invalid]") else cells.text(answer)}


def _first(value: Any) -> Any:
    return _first(value[0]) if isinstance(value, list) and value else value


def _response_that_gave(answer: object, responses: Sequence[str], steps: FilterSteps, doc: object) -> str | None:
    """The answer that a filter voted for or picked. None where no response can be shown to have given it."""
    if len(set(responses)) == 1:
        return responses[0]
    reading = [step for step in steps if step.get("function") not in _CHOOSING]
    if steps and all(step.get("function") in _READING for step in reading):
        with suppress(Exception):  # a filter fails in any way on settings that another version wrote
            return responses[_filtered(responses, reading, doc).index(str(answer))]
    if answer in responses:
        return str(answer)
    wanted = "" if answer == "[invalid]" else canonical(str(answer))
    return next((each for each in responses if _final(each) == wanted), None)


def _filtered(responses: Sequence[str], steps: FilterSteps, doc: object) -> list[Any]:
    from lm_eval.filters import get_filter

    answers: Any = [list(responses)]
    for step in steps:
        settings = {key: value for key, value in step.items() if key != "function"}
        answers = get_filter(step["function"])(**settings).apply(answers, [doc])
    return [str(each) for each in next(iter(answers))]


def _final(response: str) -> str:
    return canonical(found) if (found := final_answer(response)) else ""
