"""Batches under a token budget, which shrinks when memory runs out."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import torch

Request = TypeVar("Request")
Result = TypeVar("Result")
# Work that pauses after each pass through the model, so that its caller can show that it is alive.
Work = Generator[None, None, Result]


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def in_batches(
    requests: Sequence[Request],
    costs: Callable[[Sequence[Request]], Sequence[int]],
    order: Sequence[int],
    budget: int,
    run: Callable[[list[Request]], Work[list[Result]]],
) -> Work[list[Result]]:
    """`run` over the requests in `order`. Results are in the requests' own order."""
    ordered = [requests[n] for n in order]
    cost_of = costs(ordered)
    results: list[Result] = []
    while (start := len(results)) < len(ordered):
        end, spent = start + 1, cost_of[start]
        while end < len(ordered) and spent + cost_of[end] <= budget:
            end, spent = end + 1, spent + cost_of[end]
        try:
            results += yield from run(ordered[start:end])
        except RuntimeError as error:
            if end == start + 1 or not is_out_of_memory(error):
                raise
            budget = spent // 2 if spent else -1
    by_number = dict(zip(order, results, strict=True))
    return [by_number[n] for n in range(len(requests))]


def right_padded(rows: Sequence[Sequence[int]], device: torch.device, filler: int = 0) -> torch.Tensor:
    """A causal model needs no mask for these: no real token looks ahead at the padding."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=device)


def finish(work: Work[Result]) -> Result:
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value
