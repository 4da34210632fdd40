"""Rounding that keeps a small update.

Most weights move by one step of bfloat16 or none. To the nearest value, a quarter of such a step rounds to nothing and
three quarters round to all of it. Rounding up or down at random, by how near each is, keeps the share on average.
"""

import math
from collections.abc import Iterator

import torch

_VALUES_AT_ONCE = 1 << 20


def in_pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views, so that no whole tensor is ever copied in 64 bits."""
    return zip(*(tensor.view(-1).split(_VALUES_AT_ONCE) for tensor in tensors), strict=True)


def neighbours(values: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest numbers of `dtype` that are not above `values`, and those that follow them."""
    nearest, infinity = values.to(dtype), torch.tensor(math.inf, dtype=dtype)
    below = torch.where(nearest <= values, nearest, nearest.nextafter(-infinity))
    return below.to(values.dtype), below.nextafter(infinity).to(values.dtype)


def round_at_random(values: torch.Tensor, dtype: torch.dtype, random: torch.Generator) -> torch.Tensor:
    below, above = neighbours(values, dtype)
    goes_up = torch.rand(values.shape, generator=random) < (values - below) / (above - below)
    return torch.where(goes_up, above, below).to(dtype)
