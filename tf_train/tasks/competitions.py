"""The competition mathematics of Li et al. 2025 (arXiv:2505.20196), with that study's prompt."""

from tf_train.tasks.columns import QUESTION, as_list, text
from tf_train.tasks.problem import Problem, Task
from tf_train.tasks.sources import DATA_SETS
from tf_train.tasks.table import Row

COMPETITIONS = ("aime24", "aime25", "amc", "olympiad", "math500")
MATH_STOP = ("Problem:",)


def math_prompt(statement: str) -> str:
    return (
        "Solve the following math problem. Present the final answer in the format: "
        f"Final Answer: \\boxed{{your_answer}}.\nProblem: {statement}\nAnswer:"
    )


def competition_task(name: str, data_dir: str | None, limit: int | None) -> Task:
    rows = DATA_SETS[name].rows("test", data_dir)[:limit]
    return Task(name, tuple(_problem(str(number), row) for number, row in enumerate(rows)), stop=MATH_STOP)


def _problem(name: str, row: Row) -> Problem:
    statement = text(row, *QUESTION)
    if "final_answer" in row.cells:  # OlympiadBench: a list, with each formula between dollar signs
        answer = ", ".join(map(str, as_list(row, "final_answer"))).replace("$", "")
    else:
        answer = text(row, "answer")
    return Problem(name, math_prompt(statement), answer, statement=statement)
