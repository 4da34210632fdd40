"""Training rows as text: from a named data set, a file or a hub id."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tf_train.errors import UserError, did_you_mean
from tf_train.grading.choices import label
from tf_train.tasks.columns import HEADER_NAMES, QUESTION, as_list, problems_from_rows, text
from tf_train.tasks.harness import harness_task
from tf_train.tasks.problem import Problem
from tf_train.tasks.renderer import Message
from tf_train.tasks.sources import DATA_SETS, DataSet, names_a_file
from tf_train.tasks.table import Row, is_blank, read_table

NAMES = ("gsm8k", "deepscaler", "arc_challenge", "arc_easy")
# The prompt of Li et al. 2025 (arXiv:2505.20196).
_MATH_PROMPT = (
    "Solve the following math problem. Present the final answer in the format: "
    "Final Answer: \\boxed{{your_answer}}.\nProblem: {}\nAnswer:"
)
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Example:
    """In SFT the conversation ends with the response to learn. In GRPO it is the prompt alone."""

    messages: tuple[Message, ...]
    reference: str = ""
    multiple_choice: bool = False  # the response is an option's text, which evaluation scores by likelihood


def load_examples(source: str, method: str, data_dir: str | None) -> list[Example]:
    if source == "deepscaler":
        return [_deepscaler(row, method) for row in DATA_SETS[source].rows("train", data_dir)]
    if source in NAMES:
        problems = harness_task(source, data_dir, limit=None, split="train").problems
        return [_from_problem(p, method, _gsm8k_solution(p.reference) if source == "gsm8k" else "") for p in problems]
    rows = _rows(source, data_dir)
    columns = rows[0].cells
    if method == "sft" and "messages" in columns:
        return [Example(_conversation(row)) for row in rows]
    if method == "sft" and "response" in columns:
        return [Example(_turns(text(row, "prompt", *QUESTION), text(row, "response"))) for row in rows]
    if not columns.keys() & set(QUESTION):
        forms = "'problem' (or 'question') and 'answer'"
        if method == "sft":
            forms += ", or 'prompt' and 'response', or 'messages'"
        raise UserError(f"{rows[0].where}: {method.upper()} needs the columns {forms}. It has: {', '.join(columns)}.")
    # Training has no use for ids, so repeated ones do no harm.
    unnamed = [Row(r.where, r.cells | {"id": None, "problem_id": None}, r.decimal_commas) for r in rows]
    return [_from_problem(problem, method) for problem in problems_from_rows(unnamed)]


def _rows(source: str, data_dir: str | None) -> Sequence[Row]:
    if names_a_file(source):
        return read_table(Path(source).expanduser(), HEADER_NAMES)
    if not (match := re.fullmatch(r"([\w.-]+/([\w.-]+))(?::([^:]*))?(?::([^:]+))?", source)):
        raise UserError(
            f"unknown data set {source}.{did_you_mean(source, NAMES)} train.data is one of {', '.join(NAMES)}, "
            "a .jsonl, .csv or .parquet file, or a hub id such as org/name."
        )
    hub_id, folder, config, split = match.groups()
    return DataSet(folder, hub_id, config or None).rows(split or "train", data_dir)


def _turns(prompt: str, response: str | None = None) -> tuple[Message, ...]:
    question = {"role": "user", "content": prompt}
    return (question,) if response is None else (question, {"role": "assistant", "content": response})


def _from_problem(problem: Problem, method: str, solution: str = "") -> Example:
    options = {label(index): choice for index, choice in enumerate(problem.choices)}
    if method == "sft" and options:
        gold = options[problem.reference]
        return Example(_turns(gold.context, gold.continuation), multiple_choice=True)
    if method == "sft":
        return Example(_turns(problem.question, solution or problem.reference))
    if not options:
        return Example(_turns(problem.question), problem.reference)
    # A reward needs a generated answer, so the options are shown and a letter is asked for.
    question = problem.choices[0].context.removesuffix("\nAnswer:")
    listed = "\n".join(f"{letter}. {choice.text}" for letter, choice in options.items())
    return Example(_turns(f"{question}\n{listed}\nGive the letter of the right choice.\nAnswer:"), problem.reference)


def _gsm8k_solution(answer: str) -> str:
    """Without the calculator's notes, which the model should not learn to write."""
    working, _, result = re.sub(r"<<[^<>]*>>", "", answer).rpartition("####")
    return f"{working.strip()}\nThe answer is {result.strip()}.".lstrip()


def _deepscaler(row: Row, method: str) -> Example:
    prompt, answer = _MATH_PROMPT.format(text(row, "problem")), str(row.cells.get("answer") or "")
    if method == "grpo":
        return Example(_turns(prompt), answer)
    solution = f"{row.cells.get('solution') or ''}\nFinal Answer: \\boxed{{{answer}}}".strip()
    return Example(_turns(prompt, solution if answer else ""))


def _conversation(row: Row) -> tuple[Message, ...]:
    messages = as_list(row, "messages")
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise UserError(f"{row.where}: each of 'messages' needs a 'role' and a text 'content'.")
        if str(message.get("role")).lower() not in _ROLES:
            raise UserError(f"{row.where}: the role '{message.get('role')}' is none of {', '.join(_ROLES)}.")
    turns = tuple({"role": message["role"].lower(), "content": message["content"]} for message in messages)
    if len(turns) < 2 or turns[-1]["role"] != "assistant" or is_blank(turns[-1]["content"]):
        raise UserError(f"{row.where}: 'messages' must start with a prompt and end with the assistant's response.")
    return turns
