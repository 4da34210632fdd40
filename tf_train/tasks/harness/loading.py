"""Problems from lm-eval's task definitions, so that our scores compare with published ones."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from tf_train.config.schema import Eval
from tf_train.data.hub_errors import HubUnavailable, waiting_if_busy
from tf_train.data.sources import DATA_SETS
from tf_train.data.table import Row
from tf_train.errors import UserError, root_cause
from tf_train.grading.code import CodeGrader
from tf_train.grading.custom import Attempt, is_a_score
from tf_train.grading.lm_eval_metrics import metric_name
from tf_train.grading.sandbox import require_sandbox
from tf_train.runtime.stop_request import Stopped
from tf_train.tasks.harness.code import CODE_TASKS, code_task_config, is_code_task, reference_code
from tf_train.tasks.harness.data import local_data, split_names, splits_used
from tf_train.tasks.harness.definitions import Definition, built_in_folder
from tf_train.tasks.harness.metric import HarnessGrader, choose_metric, no_per_problem_score, score, task_config
from tf_train.tasks.harness.prompt import problem_of
from tf_train.tasks.own_file import documents_task
from tf_train.tasks.problem import Problem, Sampling, Task, assistant_turn

# The tasks of the three-phase study. They are found without lm-eval's index, and our rules grade gsm8k.
DEFINITIONS = {
    "arc_challenge": "arc/arc_challenge.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "gsm8k": "gsm8k/gsm8k-cot-zeroshot.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "winogrande": "winogrande/default.yaml",
}
GENERATED = ("gsm8k",)  # the others are multiple choice
_EXAMPLE_SEED = 1234  # lm-eval's
_TRIED_ROWS = 5
_NO_EXAMPLES = {"fewshot_config": None}


def study_task(name: str, data_dir: str | None, settings: Eval, split: str | None = None) -> Task:
    """One of `DEFINITIONS`, on the split that lm-eval scores unless another is named."""
    import datasets

    definition = Definition(name, built_in_folder() / DEFINITIONS[name])
    config = _config(definition, settings)
    scored = config["test_split"] or config["validation_split"]
    rows = DATA_SETS[name].rows(split or scored, data_dir)
    rows, problems = rows[: None if settings.few_shot else settings.limit], []
    examples = {other: DATA_SETS[name].rows(other, data_dir) for other in split_names(config) - {scored}}
    where = rows[0].where.rpartition(",")[0]
    try:
        data = {key: datasets.Dataset.from_list(_documents(each)) for key, each in (examples | {scored: rows}).items()}
        task = _build(config, data)
        for number, (row, document) in enumerate(zip(rows[: settings.limit], task.eval_docs, strict=False)):
            where = row.where
            if name in GENERATED and any(document[key] in (None, "") for key in ("question", "answer")):
                raise ValueError("the question or the answer is empty")
            problems.append(problem_of(task, str(number), document))
    except Exception as error:  # a definition is templates and functions, which fail in any way on other rows
        raise UserError(f"{where}: not in the form of {name}'s data ({root_cause(error)}).") from None
    own_grading = name not in GENERATED or settings.metric or settings.filter
    return _graded(definition, task, problems, settings) if own_grading else Task(name, tuple(problems), _stops(task))


def harness_task(definition: Definition, data_dir: str | None, settings: Eval) -> Task:
    _check_kind(definition, settings)
    config, where = _config(definition, settings), "its data"
    data = local_data(config, data_dir)
    try:
        with _seeded():
            task, problems = waiting_if_busy(f"task {definition.name}", lambda: _build(config, data)), []
            if task.OUTPUT_TYPE == "loglikelihood_rolling":
                return _documents_task(definition.name, task, settings.limit)
            for number, document in enumerate(islice(task.eval_docs, settings.limit)):
                where = f"row {number}"
                problems.append(problem_of(task, str(number), document))
    except (HubUnavailable, Stopped):
        raise
    except Exception as error:  # its templates, its functions and the hub can fail in any way
        raise UserError(f"task {definition.name}: cannot load {where}: {root_cause(error).rstrip('.')}.") from None
    if is_code_task(definition):
        return _code_task(definition.name, task, problems)
    return _graded(definition, task, problems, settings)


def _documents_task(name: str, task: Any, limit: int | None) -> Task:
    """A perplexity task may count a document's bytes before it tidies the text, as WikiText does."""
    ids, texts, sizes = [], [], []
    for number, document in enumerate(islice(task.eval_docs, limit)):
        if text := task.doc_to_target(document):
            counted = task.process_results(document, [0.0])
            ids.append(str(number))
            texts.append(text)
            sizes.append((counted.get("bits_per_byte") or counted.get("byte_perplexity") or (0, len(text.encode())))[1])
    if not texts:
        raise ValueError("every document is empty")
    return documents_task(name, texts, ids, sizes)


def _code_task(name: str, task: Any, problems: list[Problem]) -> Task:
    solved = (replace(each, solution=assistant_turn(reference_code(each.row or {}))) for each in problems)
    grader, is_completion = CodeGrader(name), not name.endswith("_instruct")
    return Task(name, tuple(solved), _stops(task), sampling=_sampling(task), grader=grader, is_completion=is_completion)


@contextmanager
def _seeded() -> Iterator[None]:
    """With lm-eval's seeds. Tasks such as GPQA shuffle their options."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_EXAMPLE_SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _check_kind(definition: Definition, settings: Eval) -> None:
    """Before its functions are imported or its data is downloaded."""
    config, name = definition.read(functions=False), definition.name
    if is_code_task(definition):
        if not settings.run_code:
            raise UserError(
                f"task {name} runs the model's response as code. To allow that in a sandbox, set eval.run_code=true."
            )
        return require_sandbox()
    if config.get("unsafe_code"):
        raise UserError(
            f"task {name} runs the model's response as code, with no sandbox. "
            f"These run in one: {', '.join(CODE_TASKS)}."
        )
    if "class" in config or config.get("doc_to_image") or config.get("doc_to_audio"):
        raise UserError(f"task {name} is not supported: it is a Python class of its own, or needs images or sound.")
    if config.get("output_type") not in ("multiple_choice", "loglikelihood_rolling") and config.get("metric_list"):
        choose_metric(name, list(map(metric_name, config["metric_list"])), None, config["metric_list"])
    return None


def _config(definition: Definition, settings: Eval) -> dict[str, Any]:
    config = code_task_config(definition) if is_code_task(definition) else task_config(definition)
    few_shot = (config.get("num_fewshot") or 0) if settings.few_shot is None else settings.few_shot
    if config.get("output_type") == "loglikelihood_rolling":  # a document has no examples before it
        few_shot = 0
    return config | splits_used(config, few_shot) | {"num_fewshot": few_shot} | ({} if few_shot else _NO_EXAMPLES)


def _build(config: Mapping[str, Any], data: Mapping[str, Any] | None) -> Any:
    from lm_eval.api.task import ConfigurableTask

    _prepare_lm_eval()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    task = ConfigurableTask(config=dict(config) | ({"custom_dataset": lambda **_: data} if data else {}))
    task.set_fewshot_seed(_EXAMPLE_SEED)
    return task


@cache
def _prepare_lm_eval() -> None:
    import datasets
    import lm_eval.utils

    datasets.disable_progress_bars()
    # It compiles a template anew for each row, which is nine tenths of the time that a task takes to load.
    lm_eval.utils.env.from_string = cache(lm_eval.utils.env.from_string)


def _documents(rows: Sequence[Row]) -> list[dict[str, Any]]:
    # Rows have lower-case names. ARC's answerKey is the one field of these tasks that does not.
    return [{"answerKey" if name == "answerkey" else name: v for name, v in row.cells.items()} for row in rows]


def _stops(task: Any) -> tuple[str, ...]:
    until = (task.config.generation_kwargs or {}).get("until") or []
    return tuple(filter(None, [until] if isinstance(until, str) else until))


def _graded(definition: Definition, task: Any, problems: list[Problem], settings: Eval) -> Task:
    name, offered, plain = definition.name, list(task._metric_fn_list), not task.config.process_results
    choosing = task.OUTPUT_TYPE == "multiple_choice"
    metric = choose_metric(
        name, [*offered, "acc"] if choosing and plain else offered, settings.metric, task.config.metric_list
    )
    built = Task(name, tuple(problems), per_character=metric == "acc_norm")
    if task.OUTPUT_TYPE == "loglikelihood":
        if not plain or metric != "acc":
            raise no_per_problem_score(name, "it scores a likelihood by a function of its own")
        return built
    if choosing and plain and metric in ("acc", "acc_norm"):
        return built
    if choosing and (metric in ("exact_match", "acc_mutual_info") and plain):
        raise UserError(f"task {name}: its {metric} is not supported. Set eval.metric=acc.")
    grader = HarnessGrader.of(definition, task, metric, settings.filter)
    _try_out(task, grader, problems[:_TRIED_ROWS])
    return replace(built, stop=_stops(task), sampling=_sampling(task), grader=grader)


def _sampling(task: Any) -> Sampling:
    generation = task.config.generation_kwargs or {}
    cap = next((generation[key] for key in ("max_gen_toks", "max_new_tokens", "max_tokens") if key in generation), None)
    drawn = generation.get("do_sample", bool(generation.get("temperature")))
    temperature = (float(generation.get("temperature", 1.0)) or None) if drawn else None
    return Sampling(cap, temperature, generation.get("top_p", 1.0), max(0, generation.get("top_k") or 0))


def _try_out(task: Any, grader: HarnessGrader, problems: Sequence[Problem]) -> None:
    """A metric that has another scale shows it on a whole or half an answer, before any GPU time is spent."""
    for problem in problems:
        scores = [-1.0 - number for number in range(len(problem.choices))]
        half = f"{problem.reference[: len(problem.reference) // 2]} and so on"
        for response in [scores] if scores else [problem.reference, half, f"{problem.reference} and so on"]:
            try:
                _, value = score(task, grader.metric, grader.filter, Attempt(response, "", "", problem.row))
            except Exception as error:
                raise UserError(f"task {task.task_name}: its metric fails: {root_cause(error).rstrip('.')}.") from None
            if not is_a_score(value):
                raise no_per_problem_score(task.task_name, f"its {grader.metric} gives values such as {value!s:.20}")
