"""A model's code, with each guard tried on this test's own files and server."""

import os
import shutil
import socket
import sys

import pytest

from tf_train.config.schema import Eval
from tf_train.errors import UserError
from tf_train.grading import sandbox
from tf_train.grading.sandbox import Result, run_program
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.harness.definitions import Definition, built_in_folder
from tf_train.tasks.harness.loading import harness_task
from tf_train.tasks.outcome_grader import OutcomeGrader

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def refuses(statement, error="OSError"):
    """A program that passes only if `statement` raises."""
    return f"import os, socket, threading\ntry:\n    {statement}\nexcept {error}:\n    pass\nelse:\n    assert False"


def test_only_a_program_that_reaches_its_end_passes():
    sandbox.require_sandbox()
    programs = [
        "print('é')",
        "assert 1 == 2",
        "def f(:",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "input()",
    ]
    assert [run_program(each) for each in programs] == [Result.PASSED, *[Result.FAILED] * 5]


def test_it_has_no_network_no_files_and_no_environment(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("mine")
    monkeypatch.setenv("MY_KEY", "mine")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        statements = [
            f"socket.create_connection({server.getsockname()})",
            f"open({str(secret)!r})",
            f"open({__file__!r})",
        ]
        statements += [f"open({str(path)!r}, 'w')" for path in (tmp_path / "new", "/new", f"{sys.base_prefix}/lib/new")]
        statements += ["os.fork()", f"os.kill({os.getpid()}, 0)"]
        programs = [*map(refuses, statements), refuses("os.environ['MY_KEY']", "KeyError")]
        assert [each for each in programs if run_program(each) is not Result.PASSED] == []
        with pytest.raises(BlockingIOError):
            server.accept()
    assert list(tmp_path.iterdir()) == [secret]


def test_its_limits(monkeypatch):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 1)
    assert run_program("while True: pass") is Result.TIMED_OUT
    assert run_program(refuses("bytearray(3 << 30)", "MemoryError")) is Result.PASSED
    assert run_program(refuses("threading.Thread().start()", "RuntimeError")) is Result.PASSED
    assert run_program("for _ in range(3000): print('x' * 1000)") is Result.FAILED
    monkeypatch.setattr(sandbox, "WALL_SECONDS", 2)
    assert run_program("import time; time.sleep(60)") is Result.TIMED_OUT


def test_with_no_sandbox_it_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs Linux and bubblewrap"):
        sandbox.require_sandbox.__wrapped__()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match="cannot make one here: bwrap: no permission"):
        sandbox.require_sandbox.__wrapped__()


def code_task(name, data, limit):
    definition = Definition(name, built_in_folder() / name.partition("_")[0] / f"{name}.yaml")
    return harness_task(definition, str(data), Eval(limit=limit, run_code=True))


@pytest.mark.parametrize("limit", [12, pytest.param(None, marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", ["humaneval", "humaneval_instruct", "mbpp", "mbpp_instruct"])
def test_reference_solutions_pass_and_empty_ones_fail(real_data, name, limit):
    task = code_task(name, real_data, limit)
    grader = OutcomeGrader(task)
    end = "\n```\nThat is all." if name.endswith("instruct") else ""
    right = grader.grade_all([{"response": each.solution["content"] + end} for each in task.problems], task.problems)
    assert [each["problem_id"] for each in right if not each["correct"]] == []
    for response in ("", "    pass"):
        wrong = grader.grade_all([{"response": response}] * len(task.problems), task.problems)
        assert {each["correct"] for each in wrong} == {False}


def test_the_prompts_are_lm_evals(real_data):
    task = code_task("humaneval", real_data, 12)
    assert [each.question for each in task.problems] == [each.row["prompt"] for each in task.problems]
    assert (task.stop, task.is_completion) == (("\nclass", "\ndef", "\n#", "\nif", "\nprint"), True)
    (first,) = code_task("mbpp", real_data, 1).problems
    assert (first.question.count("[DONE]"), first.question.endswith("[BEGIN]\n")) == (3, True)


def test_mbpps_set_up_code_runs_between_the_solution_and_its_tests(real_data):
    task = code_task("mbpp", real_data, None)
    (problem,) = [each for each in task.problems if each.row["test_setup_code"]]
    assert OutcomeGrader(task).grade({"response": problem.solution["content"]}, problem)["correct"]


def test_the_retention_suite_loads(real_data, capsys):
    tasks = load_tasks(["retention"], str(real_data), Eval(limit=1, run_code=True))
    names = {"mmlu", "hellaswag", "winogrande", "truthfulqa_mc2", "ifeval", "gsm8k", "wikitext", "drift", "humaneval"}
    assert {task.group or task.name for task in tasks} == names
    assert "only 6 of the 57 tasks of mmlu" in capsys.readouterr().err
