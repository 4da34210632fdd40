"""The competition mathematics of Li et al. 2025 (arXiv:2505.20196), with that study's prompt and sampling."""

from tf_train.data.columns import QUESTION, as_list, text
from tf_train.data.sources import DATA_SETS
from tf_train.data.table import Row
from tf_train.tasks.problem import Problem, Sampling, Task, assistant_turn

COMPETITIONS = ("aime24", "aime25", "amc", "olympiad", "math500")
MATH_STOP = ("Problem:",)
SAMPLING = Sampling(max_tokens=16_000, top_p=0.95)


def math_prompt(statement: str) -> str:
    return (
        "Solve the following math problem. Present the final answer in the format: "
        f"Final Answer: \\boxed{{your_answer}}.\nProblem: {statement}\nAnswer:"
    )


def statement_in(question: str) -> str:
    before, after = math_prompt("\0").split("\0")
    return question.removeprefix(before).removesuffix(after) if question.startswith(before) else question


def competition_task(name: str, data_dir: str | None, limit: int | None) -> Task:
    rows = DATA_SETS[name].rows("test", data_dir)[:limit]
    problems = tuple(_problem(str(number), row) for number, row in enumerate(rows))
    return Task(name, problems, MATH_STOP, sampling=SAMPLING)


def _problem(name: str, row: Row) -> Problem:
    statement = text(row, *QUESTION)
    if "final_answer" in row.cells:  # OlympiadBench: a list, with each formula between dollar signs
        answer = ", ".join(map(str, as_list(row, "final_answer"))).replace("$", "")
    else:
        answer = text(row, "answer")
    worked = row.cells.get("solution")
    worked = worked[0] if isinstance(worked, list) and worked else worked
    solution = assistant_turn(worked if isinstance(worked, str) and worked.strip() else answer)
    return Problem(name, math_prompt(statement), answer, statement=statement, row=row.cells, solution=solution)
