"""The least arithmetic that a sweep needs, and how fast this CPU multiplies matrices."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tf_train.prompting.renderer import Renderer
from tf_train.tasks.problem import Task


def best_rate(clock: Callable[[], float] = time.perf_counter) -> float:
    """Operations a second in float32, by the quicker of torch's two libraries on large matrices."""
    matrix, best = torch.randn(2048, 2048), 0.0
    for multiply in (torch.mm, lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")):
        for _ in range(10):
            started = clock()
            multiply(matrix, matrix)
            best = max(best, 2 * len(matrix) ** 3 / (clock() - started))
    return best


def least_operations(model: Path, tasks: Sequence[Task], outcomes: pd.DataFrame) -> float:
    """Each distinct prefix goes through the layers once, and through the output layer only if its next token counts.

    Attention and the adapters are left out, so this is too low rather than too high.
    """
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    head, renderer = empty.lm_head.weight.numel(), Renderer(model)
    layers = sum(each.weight.numel() for each in empty.modules() if isinstance(each, torch.nn.Linear)) - head
    read, predicted = set(), set()
    for problem in (problem for task in tasks for problem in task.problems):
        pairs = [renderer.continuation(each.context, each.continuation, chat=False) for each in problem.choices]
        for context, tokens in pairs or [(renderer.generation_prompt(problem.question, chat=False).tokens, [0])]:
            prefixes = [tuple((context + tokens)[:end]) for end in range(1, len(context) + len(tokens))]
            read.update(prefixes)
            predicted.update(prefixes[-len(tokens) :])
    decoded = (outcomes["response_tokens"].dropna() - 1).sum()
    return 2 * (outcomes["step"].nunique() * (layers * len(read) + head * len(predicted)) + decoded * (layers + head))
