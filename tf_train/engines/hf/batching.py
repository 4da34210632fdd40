"""Batches under a token budget, which shrinks when memory runs out."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import torch

Request = TypeVar("Request")
Result = TypeVar("Result")
# Work that pauses after each pass through the model, so that its caller can show that it is alive.
Work = Generator[None, None, Result]
RunBatch = Callable[[list[Request]], Work[list[Result]]]


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def longest_first(
    requests: Sequence[Request], length: Callable[[Request], int], budget: int, run: RunBatch[Request, Result]
) -> Work[list[Result]]:
    """Requests of similar lengths share a batch, which then needs little padding."""
    order = sorted(range(len(requests)), key=lambda n: -length(requests[n]))
    return in_batches(requests, order, [length(requests[n]) for n in order], budget, run)


def in_batches(
    requests: Sequence[Request], order: Sequence[int], costs: Sequence[int], budget: int, run: RunBatch[Request, Result]
) -> Work[list[Result]]:
    """`run` over the requests in `order`, which `costs` follow too. Results are in the requests' own order."""
    ordered = [requests[n] for n in order]
    results: list[Result] = []
    while (start := len(results)) < len(ordered):
        end, spent = start + 1, costs[start]
        while end < len(ordered) and spent + costs[end] <= budget:
            end, spent = end + 1, spent + costs[end]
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
