"""Attention over packed rows with torch alone: each row attends to itself, through SDPA's own flash kernel.

transformers can keep packed rows apart under SDPA too, but with a mask over all pairs of tokens. That takes memory
and time with the square of the whole micro-batch, and rules the flash kernel out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_NAME = "tf_train_packed_rows"


def use_packed_attention(model: Any) -> None:
    """From now on, each forward pass of `model` takes `row_lengths`, and may take `shared_tokens`."""
    AttentionInterface.register(_NAME, _attention)
    model.config._attn_implementation = _NAME


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    row_lengths: Sequence[int],
    shared_tokens: tuple[torch.Tensor, torch.Tensor] | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors are (1, heads, tokens, size), and the result is (1, tokens, heads, size).

    With `shared_tokens`, from `packing.distinct_prefixes`, they have only the tokens that are computed.
    """
    if shared_tokens:  # by way of float32, in which the gradients of a token's copies then add up
        query, key, value = (
            each.transpose(1, 2).float().index_select(1, shared_tokens[1]).to(each.dtype).transpose(1, 2)
            for each in (query, key, value)
        )
    rows = zip(*(each.split(list(row_lengths), dim=2) for each in (query, key, value)), strict=True)
    outputs = [_attend(q, k, v, scaling, dropout, sliding_window).transpose(1, 2) for q, k, v in rows]
    output = torch.cat(outputs, dim=1)
    return output.index_select(1, shared_tokens[0]) if shared_tokens else output, None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, dropout: float, window: int | None
) -> torch.Tensor:
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    if window is None or length <= window:
        return scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=group > 1
        )
    # The GPU kernel that takes a mask does not take grouped heads, and torch would fall back to plain matrices.
    key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    return scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout, scale=scale)
