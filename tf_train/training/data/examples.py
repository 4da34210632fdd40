"""Training rows as text: from a named data set, a file or a hub id."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from tf_train.config.schema import Eval
from tf_train.data.columns import ANSWER, CHOICES, HEADER_NAMES, QUESTION, as_list, label, question_turns, text
from tf_train.data.conversations import Message, Turns, as_messages, as_plain_text, read_turns
from tf_train.data.sources import DATA_SETS, DataSet, Subset, names_a_file
from tf_train.data.table import Row, is_blank, read_table
from tf_train.digest import derive_seed
from tf_train.errors import UserError, did_you_mean
from tf_train.grading.rules.extraction import bare_reference
from tf_train.tasks.competitions import MATH_STOP, math_prompt
from tf_train.tasks.from_rows import problems_from_rows
from tf_train.tasks.harness.loading import study_task
from tf_train.tasks.problem import Problem
from tf_train.terminal import warn

NAMES = ("gsm8k", "deepscaler", "arc_challenge", "arc_easy")
_HUB_ID = re.compile(r"([\w.-]+/([\w.-]+))(?::([^:]*))?(?::([^:]+))?")


@dataclass(frozen=True)
class Example:
    """In SFT the conversation ends with the response to learn. In GRPO it is the prompt alone."""

    messages: tuple[Message, ...]
    reference: str = ""
    multiple_choice: bool = False  # the response is an option's text, which evaluation scores by likelihood
    stop: tuple[str, ...] = ()  # as in evaluation, a response is graded up to the first of these
    bare_question: str = field(default="", compare=False)
    turns: Turns = ()  # multiple choice: the prompt under a chat template, where `messages` has it as plain text

    @property
    def statement(self) -> str:
        """The question without the prompt around it, where that is known."""
        return self.bare_question or next((m["content"] for m in self.messages if m["role"] == "user"), "")


def random_subset(size: int | None, seed: int) -> Subset:
    """The same rows in every phase, so that replay repeats what was seen."""

    def subset(rows: int) -> list[int]:
        order = np.random.RandomState(derive_seed(seed, "subset") % 2**32).permutation(rows)
        return sorted(order[:size].tolist())

    return subset if size else range


def check_source(source: str) -> None:
    if names_a_file(source):
        if not Path(source).expanduser().is_file():
            raise UserError(f"{source}: no such file.")
    elif source not in NAMES and not _HUB_ID.fullmatch(source):
        raise UserError(
            f"unknown data set {source}.{did_you_mean(source, NAMES)} train.data is one of {', '.join(NAMES)}, "
            "a .jsonl, .csv or .parquet file, or a hub id such as org/name."
        )


def is_on_disk(source: str, data_dir: str | None) -> bool:
    """Whether `load_examples` needs no download."""
    if names_a_file(source) or source in NAMES:
        return names_a_file(source) or bool(data_dir)
    return bool(data_dir and Path(data_dir, _HUB_ID.findall(source)[0][1]).expanduser().is_dir())


def load_examples(
    source: str, method: str, data_dir: str | None, subset: Subset = range, own_reward: bool = False
) -> list[Example]:
    """With `own_reward`, rows need no answer."""
    check_source(source)
    if source == "deepscaler":
        return [_deepscaler(row, method) for row in DATA_SETS[source].rows("train", data_dir, subset)]
    if source in NAMES or names_a_file(source):
        examples = _named(source, method, data_dir) if source in NAMES else _file(source, method, own_reward)
        return [examples[number] for number in subset(len(examples))]
    hub_id, folder, config, split = _HUB_ID.findall(source)[0]
    local = data_dir if is_on_disk(source, data_dir) else None
    return _from_rows(DataSet(folder, hub_id, config or None).rows(split or "train", local, subset), method, own_reward)


def _named(name: str, method: str, data_dir: str | None) -> list[Example]:
    task = study_task(name, data_dir, Eval(), split="train")
    solutions = (_gsm8k_solution(problem.reference) if name == "gsm8k" else "" for problem in task.problems)
    return [replace(_from_problem(p, method, s), stop=task.stop) for p, s in zip(task.problems, solutions, strict=True)]


def _file(path: str, method: str, own_reward: bool) -> list[Example]:
    return _from_rows(read_table(Path(path).expanduser(), HEADER_NAMES), method, own_reward)


def _from_rows(rows: Sequence[Row], method: str, own_reward: bool) -> list[Example]:
    columns = rows[0].cells
    if method == "sft" and "messages" in columns:
        return _each_in_its_form(rows, _awaits_its_answer, method, _conversation)
    if method == "sft" and "response" in columns:
        return [Example(_turns(text(row, "prompt", *QUESTION), text(row, "response"))) for row in rows]
    if own_reward and not columns.keys() & set(ANSWER):
        for name in columns.keys() & set(CHOICES):
            warn(f"{rows[0].where}: with no 'answer', the model will not see '{name}'. Put them into the question.")
        return [_unanswered(row) for row in rows]
    if not columns.keys() & {*QUESTION, "messages"}:
        forms = "'problem' (or 'question') and 'answer'"
        if method == "sft":
            forms += ", or 'prompt' and 'response', or 'messages'"
        raise UserError(f"{rows[0].where}: {method.upper()} needs the columns {forms}. It has: {', '.join(columns)}.")
    if own_reward:
        return _each_in_its_form(rows, _has_answer, method, _unanswered)
    return _from_problem_rows(rows, method)


def _from_problem_rows(rows: Sequence[Row], method: str) -> list[Example]:
    # Training has no use for ids, so repeated ones do no harm.
    unnamed = [Row(r.where, r.cells | {"id": None, "problem_id": None}, r.decimal_commas) for r in rows]
    return [_from_problem(problem, method) for problem in problems_from_rows(unnamed)]


def _each_in_its_form(
    rows: Sequence[Row], is_problem: Callable[[Row], bool], method: str, read_other: Callable[[Row], Example]
) -> list[Example]:
    """Problems are read together, since only all of their answers show how choices are numbered."""
    marks = list(map(is_problem, rows))
    problems = iter(_from_problem_rows(list(compress(rows, marks)), method) if any(marks) else ())
    return [next(problems) if marked else read_other(row) for row, marked in zip(rows, marks, strict=True)]


def _has_answer(row: Row) -> bool:
    return not all(is_blank(row.cells.get(name)) for name in ANSWER)


def _unanswered(row: Row) -> Example:
    """For a user's own reward. A `prompt` comes before `messages`, which beside it hold a worked answer."""
    if is_blank(row.cells.get("prompt")) and (turns := question_turns(row)):
        return Example(as_messages(turns), bare_question=as_plain_text(turns))
    return Example(_turns(text(row, *QUESTION, "prompt")))


def _awaits_its_answer(row: Row) -> bool:
    """Whether a row of an SFT file with `messages` is a problem, as evaluation reads them."""
    if not _has_answer(row) or not is_blank(row.cells.get("response")):
        return False
    turns = () if is_blank(row.cells.get("messages")) else read_turns(as_list(row, "messages"), row.where)
    return not turns or turns[-1][0] != "assistant"


def _turns(prompt: str, response: str | None = None) -> tuple[Message, ...]:
    question = {"role": "user", "content": prompt}
    return (question,) if response is None else (question, {"role": "assistant", "content": response})


def _from_problem(problem: Problem, method: str, solution: str = "") -> Example:
    return replace(_posed(problem, method, solution), bare_question=problem.statement or problem.question)


def _posed(problem: Problem, method: str, solution: str) -> Example:
    options = {label(index): choice for index, choice in enumerate(problem.choices)}
    if method == "sft" and options:
        gold = options[problem.reference]
        return Example(_turns(gold.context, gold.continuation), multiple_choice=True, turns=gold.turns)
    asked = problem.turns or (("user", problem.question),)
    if method == "sft":
        return Example(as_messages([*asked, ("assistant", solution or problem.reference)]))
    if not options:
        return Example(as_messages(asked), bare_reference(problem.reference))
    # A reward needs a generated answer, so the options are shown and a letter is asked for.
    listed = "\n".join(f"{letter}. {choice.text}" for letter, choice in options.items())
    request = f"\n{listed}\nGive the letter of the right choice.\nAnswer:"
    first = problem.choices[0]
    plain = Example(_turns(first.context.removesuffix("\nAnswer:") + request), problem.reference)
    if not first.turns:
        return plain
    *history, (role, question) = first.turns
    return replace(plain, turns=(*history, (role, f"Question: {question}{request}")))


def _gsm8k_solution(answer: str) -> str:
    """Without the calculator's notes, which the model should not learn to write."""
    working, _, result = re.sub(r"<<[^<>]*>>", "", answer).rpartition("####")
    return f"{working.strip()}\nThe answer is {result.strip()}.".lstrip()


def _deepscaler(row: Row, method: str) -> Example:
    question, answer = text(row, "problem"), "" if is_blank(row.cells.get("answer")) else text(row, "answer")
    if method == "grpo":
        return Example(_turns(math_prompt(question)), answer, stop=MATH_STOP, bare_question=question)
    solution = f"{row.cells.get('solution') or ''}\nFinal Answer: \\boxed{{{answer}}}".strip()
    return Example(_turns(math_prompt(question), solution if answer else ""), bare_question=question)


def _conversation(row: Row) -> Example:
    turns = read_turns(as_list(row, "messages"), row.where)
    if turns and turns[-1][0] != "assistant" and not is_blank(row.cells.get("response")):
        turns = (*turns, ("assistant", text(row, "response")))
    if len(turns) < 2 or turns[-1][0] != "assistant" or is_blank(turns[-1][1]):
        raise UserError(
            f"{row.where}: 'messages' must start with a prompt and end with the assistant's response, "
            "unless the row has that as its 'answer' or 'response'."
        )
    return Example(as_messages(turns))
