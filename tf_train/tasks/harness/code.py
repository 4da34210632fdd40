"""HumanEval and MBPP, with lm-eval's prompts. Its own graders are never imported: they run code with no sandbox."""

import ast
from collections.abc import Mapping
from typing import Any

from tf_train.tasks.harness.definitions import Definition, built_in_folder

CODE_TASKS = ("humaneval", "humaneval_instruct", "mbpp", "mbpp_instruct")


def is_code_task(definition: Definition) -> bool:
    return (
        definition.name in CODE_TASKS and definition.path is not None and built_in_folder() in definition.path.parents
    )


def code_task_config(definition: Definition) -> dict[str, Any]:
    """Its prompts alone."""
    config = definition.read(functions=False)
    config |= {"unsafe_code": False, "filter_list": None, "metric_list": [{"metric": "exact_match"}]}
    if config.get("fewshot_config"):
        config["fewshot_config"] = config["fewshot_config"] | {"samples": _mbpp_examples}
    return config


def _mbpp_examples() -> list[dict[str, Any]]:
    source = ast.parse((built_in_folder() / "mbpp" / "utils.py").read_bytes())
    function = next(each for each in source.body if getattr(each, "name", "") == "list_fewshot_samples")
    return next(
        ast.literal_eval(each.value) for each in ast.walk(function) if isinstance(each, ast.Return) and each.value
    )


def reference_code(row: Mapping[str, Any]) -> str:
    return str(row.get("canonical_solution") or row.get("code") or "")
