"""Problems from lm-eval's task definitions, so that our scores compare with published ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tf_train.errors import UserError, root_cause
from tf_train.grading.choices import label
from tf_train.tasks.problem import Choice, Problem, Task
from tf_train.tasks.sources import DATA_SETS
from tf_train.tasks.table import Row

# lm-eval's own index reads thousands of files to find one.
DEFINITIONS = {
    "arc_challenge": "arc/arc_challenge.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "gsm8k": "gsm8k/gsm8k-cot-zeroshot.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "winogrande": "winogrande/default.yaml",
}
GENERATED = ("gsm8k",)  # the others are multiple choice


def harness_task(name: str, data_dir: str | None, limit: int | None, split: str | None = None) -> Task:
    """The zero-shot task, on the split that lm-eval scores unless another is named."""
    import datasets
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    definition = load_yaml(_prepare_lm_eval() / DEFINITIONS[name])
    split = split or definition.get("test_split") or definition["validation_split"]
    rows = DATA_SETS[name].rows(split, data_dir)[:limit]
    where = rows[0].where.rpartition(",")[0]
    try:
        documents = datasets.Dataset.from_list(_documents(rows))
        only_split = {
            "training_split": None,
            "validation_split": None,
            "fewshot_split": None,
            "test_split": "test",
        }
        task = ConfigurableTask(config=definition | only_split | {"custom_dataset": lambda **_: {"test": documents}})
        problems = []
        for number, (row, document) in enumerate(zip(rows, task.eval_docs, strict=True)):
            where = row.where
            statement = next(document[name] for name in ("question", "sentence", "query") if name in document)
            problems.append(replace(_problem(task, str(number), document), statement=statement))
    except Exception as error:  # a definition is templates and functions, which fail in any way on other rows
        raise UserError(f"{where}: not in the form of {name}'s data ({root_cause(error)}).") from None
    return Task(
        name,
        tuple(problems),
        stop=tuple(definition.get("generation_kwargs", {}).get("until", ())),
        per_character=any(metric["metric"] == "acc_norm" for metric in definition["metric_list"]),
    )


@cache
def _prepare_lm_eval() -> Path:
    """The folder of its definitions."""
    import datasets
    import lm_eval.utils

    datasets.disable_progress_bars()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it advises on its own command line
    # It compiles a template anew for each row, which is nine tenths of the time that a task takes to load.
    lm_eval.utils.env.from_string = cache(lm_eval.utils.env.from_string)
    return Path(lm_eval.__file__).parent / "tasks"


def _documents(rows: Sequence[Row]) -> list[dict[str, Any]]:
    # Rows have lower-case names. ARC's answerKey is the one field of these tasks that does not.
    return [{"answerKey" if name == "answerkey" else name: v for name, v in row.cells.items()} for row in rows]


def _problem(task: Any, name: str, document: dict[str, Any]) -> Problem:
    context = task.fewshot_context(document, num_fewshot=0)
    target = task.doc_to_target(document)
    if task.OUTPUT_TYPE == "generate_until":
        if any(value in (None, "") for value in (document["question"], document["answer"])):
            raise ValueError("the question or the answer is empty")
        return Problem(name, context, target)
    options = task.doc_to_choice(document)
    if task.multiple_input:
        choices = tuple(Choice(option, each, target) for option, each in zip(options, context, strict=True))
        return Problem(name, f"… {target}", label(task.doc_to_text(document)), choices)
    if not 0 <= target < len(options):
        raise ValueError(f"the answer {target} is none of the {len(options)} choices")
    return Problem(name, context, label(target), tuple(Choice(option, context, option) for option in options))
