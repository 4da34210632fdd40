"""Problems from lm-eval's task definitions, so that our scores compare with published ones."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from tf_train.config.schema import Eval
from tf_train.data.columns import label
from tf_train.data.conversations import Turns
from tf_train.data.hub_errors import HubUnavailable, waiting_if_busy
from tf_train.data.sources import DATA_SETS
from tf_train.data.table import Row
from tf_train.errors import UserError, root_cause
from tf_train.grading.lm_eval_metrics import metric_name
from tf_train.grading.sandbox import require_sandbox
from tf_train.runtime.stop_request import Stopped
from tf_train.tasks.harness.code import CODE_TASKS, CodeGrader, code_task_config, is_code_task
from tf_train.tasks.harness.definitions import (
    FEW_SHOT_SEED,
    Definition,
    build_task,
    built_in_folder,
    local_data,
    split_names,
    splits_used,
)
from tf_train.tasks.harness.metric import HarnessGrader, choose_metric, no_per_problem_score
from tf_train.tasks.own_file import documents_task
from tf_train.tasks.problem import Choice, Problem, Sampling, Task, assistant_turn

# The tasks of the three-phase study. They are found without lm-eval's index, and our rules grade gsm8k.
DEFINITIONS = {
    "arc_challenge": "arc/arc_challenge.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "gsm8k": "gsm8k/gsm8k-cot-zeroshot.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "winogrande": "winogrande/default.yaml",
}
GENERATED = ("gsm8k",)  # the others are multiple choice
_TRIED_ROWS = 5

_STATEMENTS = ("question", "sentence", "query", "problem", "Problem", "prompt")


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
        task = build_task(config, data)
        for number, (row, document) in enumerate(zip(rows[: settings.limit], task.eval_docs, strict=False)):
            where = row.where
            if name in GENERATED and any(document[key] in (None, "") for key in ("question", "answer")):
                raise ValueError("the question or the answer is empty")
            problems.append(_problem(task, str(number), document))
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
            task, problems = waiting_if_busy(f"task {definition.name}", lambda: build_task(config, data)), []
            if task.OUTPUT_TYPE == "loglikelihood_rolling":
                return _documents_task(definition.name, task, settings.limit)
            for number, document in enumerate(islice(task.eval_docs, settings.limit)):
                where = f"row {number}"
                problems.append(_problem(task, str(number), document))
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
    solved = []
    for problem in problems:
        row = problem.row or {}
        solved.append(replace(problem, solution=assistant_turn(row.get("canonical_solution") or row.get("code") or "")))
    grader, is_completion = CodeGrader(name), not name.endswith("_instruct")
    return Task(name, tuple(solved), _stops(task), sampling=_sampling(task), grader=grader, is_completion=is_completion)


@contextmanager
def _seeded() -> Iterator[None]:
    """With lm-eval's seeds. Tasks such as GPQA shuffle their options."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(FEW_SHOT_SEED)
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
    config = code_task_config(definition) if is_code_task(definition) else definition.task_config()
    few_shot = (config.get("num_fewshot") or 0) if settings.few_shot is None else settings.few_shot
    if config.get("output_type") == "loglikelihood_rolling":  # a document has no examples before it
        few_shot = 0
    config |= splits_used(config, few_shot) | {"num_fewshot": few_shot}
    return config if few_shot else config | {"fewshot_config": None}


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
    grader.try_out(task, problems[:_TRIED_ROWS])
    return replace(built, stop=_stops(task), sampling=_sampling(task), grader=grader)


def _sampling(task: Any) -> Sampling:
    generation = task.config.generation_kwargs or {}
    cap = next((generation[key] for key in ("max_gen_toks", "max_new_tokens", "max_tokens") if key in generation), None)
    drawn = generation.get("do_sample", bool(generation.get("temperature")))
    temperature = (float(generation.get("temperature", 1.0)) or None) if drawn else None
    return Sampling(cap, temperature, generation.get("top_p", 1.0), max(0, generation.get("top_k") or 0))


def _problem(task: Any, name: str, row: dict[str, Any]) -> Problem:
    """Both as plain text and as the turns of a conversation."""
    contexts, target = _contexts(task, row), task.doc_to_target(row)
    (text, turns), statement = contexts[0], next((row[key] for key in _STATEMENTS if isinstance(row.get(key), str)), "")
    if task.OUTPUT_TYPE == "generate_until":
        if task.config.doc_to_choice is not None and isinstance(target, int):
            target = task.doc_to_choice(row)[target]
        # A task with no reference, such as IFEval, has a number or nothing as its target.
        solution = assistant_turn(target.strip()) if isinstance(target, str) and target.strip() else None
        return Problem(name, text, str(target), (), statement, turns, row=row, solution=solution)
    if task.OUTPUT_TYPE == "loglikelihood":
        return Problem(name, text, target.strip(), (), statement, completion=Choice("", text, target, turns, ("", "")))
    options, gap, prefix = task.doc_to_choice(row), task.config.target_delimiter, task.config.gen_prefix
    gaps = gap, gap if prefix and not prefix[-1].isspace() else ""
    if task.multiple_input:
        choices = [Choice(o, each[0], target, each[1], gaps) for o, each in zip(options, contexts, strict=True)]
        text, target = f"… {target}", task.doc_to_text(row)
    else:
        choices = [Choice(option, text, option, turns, gaps) for option in options]
    reference = "" if task.config.process_results else _right_labels(target, options)
    return Problem(name, text, reference, tuple(choices), statement, row=row)


def _right_labels(target: Any, options: list[str]) -> str:
    golds = [
        options.index(each) if each in options else each for each in (target if type(target) is list else [target])
    ]
    for gold in golds:
        if not isinstance(gold, int) or not 0 <= gold < len(options):
            raise ValueError(f"the answer {gold} is none of the {len(options)} choices")
    return ",".join(map(label, golds))


def _contexts(task: Any, row: dict[str, Any]) -> list[tuple[str, Turns]]:
    """One, or in tasks like Winogrande one for each option."""
    settings = {"num_fewshot": task.config.num_fewshot, "gen_prefix": task.doc_to_prefix(row)}
    before = task.sampler.rnd.getstate() if settings["num_fewshot"] else None
    texts = task.fewshot_context(row, **settings)
    texts = texts if task.multiple_input else [texts]
    if not (before or settings["gen_prefix"] or task.config.description):
        return [(text, ()) for text in texts]
    if before:  # the same examples again
        task.sampler.rnd.setstate(before)
    chats = task.fewshot_context(
        row, **settings, apply_chat_template=True, fewshot_as_multiturn=True, chat_template=lambda turns, **_: turns
    )
    return [
        (text, tuple((turn["role"], turn["content"]) for turn in chat))
        for text, chat in zip(texts, chats if task.multiple_input else [chats], strict=True)
    ]
