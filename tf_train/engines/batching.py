"""Batches of similar length under a token budget."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Request = TypeVar("Request")
Result = TypeVar("Result")


def in_batches(
    requests: Sequence[Request],
    length: Callable[[Request], int],
    budget: int,
    run: Callable[[list[Request]], list[Result]],
) -> list[Result]:
    """`run` over all requests, longest first. Results are in the requests' order."""
    order = sorted(range(len(requests)), key=lambda n: -length(requests[n]))
    results: dict[int, Result] = {}
    while len(results) < len(order):
        size = max(1, budget // length(requests[order[len(results)]]))
        batch = order[len(results) : len(results) + size]
        try:
            results.update(zip(batch, run([requests[n] for n in batch]), strict=True))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            budget = len(batch) * length(requests[batch[0]]) // 2
    return [results[n] for n in range(len(requests))]
