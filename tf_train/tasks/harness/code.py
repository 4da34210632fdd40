"""HumanEval and MBPP, with lm-eval's prompts. Its own graders are never imported: they run code with no sandbox."""

import ast
from dataclasses import dataclass
from typing import Any

from tf_train.grading.custom import Attempt, GraderFailed
from tf_train.grading.grader import Grade
from tf_train.grading.sandbox import Result, SandboxFailed, run_program
from tf_train.tasks.harness.definitions import Definition, built_in_folder

CODE_TASKS = ("humaneval", "humaneval_instruct", "mbpp", "mbpp_instruct")


@dataclass(frozen=True)
class CodeGrader:
    """Right if the program passes the problem's tests."""

    task: str

    @property
    def name(self) -> str:
        return f"the tests, in a sandbox:{self.task}-1"

    def grade(self, attempt: Attempt) -> Grade:
        code, row = attempt.response, attempt.row or {}
        if self.task.endswith("_instruct"):  # the prompt has opened a block of code
            code = code.partition("```")[0]
        if not code.strip():
            return Grade(None, False)
        before = row["prompt"] if self.task.startswith("humaneval") else ""
        try:
            # lm-eval leaves MBPP's set-up out, without which no solution to its problem 367 can pass.
            result = run_program(f"{before}{code}\n{row.get('test_setup_code') or ''}\n{attempt.reference}")
        except SandboxFailed as error:
            raise GraderFailed(f"the sandbox did not start: {error}") from None
        return Grade(code.strip(), result is Result.PASSED, timed_out=result is Result.TIMED_OUT)


def is_code_task(definition: Definition) -> bool:
    is_lm_evals = definition.path is not None and built_in_folder() in definition.path.parents
    return is_lm_evals and definition.name in CODE_TASKS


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
