"""One of lm-eval's documents as a `Problem`, both as plain text and as the turns of a conversation."""

from typing import Any

from tf_train.data.columns import label
from tf_train.data.conversations import Turns
from tf_train.tasks.problem import Choice, Problem, assistant_turn

_STATEMENTS = ("question", "sentence", "query", "problem", "Problem", "prompt")


def problem_of(task: Any, name: str, row: dict[str, Any]) -> Problem:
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
