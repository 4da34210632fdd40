"""A response to HumanEval or MBPP as a program, and whether that passes its tests."""

from dataclasses import dataclass

from tf_train.grading.custom import Attempt, GraderFailed
from tf_train.grading.grader import Grade
from tf_train.grading.sandbox import Result, SandboxFailed, run_program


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
