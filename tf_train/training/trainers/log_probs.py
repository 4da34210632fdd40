"""Each token's log-probability and entropy from its logits, in float32, with no second copy of the logits.

Without flash-attn, VERL loops over the tokens in Python and keeps each one's whole distribution for the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch

from tf_train.training.memory import LOGIT_CHUNK_VALUES


def token_log_probs(
    logits: torch.Tensor, labels: torch.Tensor, temperatures: torch.Tensor, with_entropy: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`logits` is (tokens, vocabulary), and the backward pass overwrites it. The entropy is 0 unless asked for."""
    return _TokenLogProbs.apply(logits, labels, temperatures.clamp(min=1e-8), with_entropy)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, labels: torch.Tensor, temperatures: torch.Tensor, with_entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, entropy = (logits.new_zeros(len(logits), dtype=torch.float32) for _ in range(2))
        for chunk, log_probs in _distributions(logits, temperatures):
            chosen[chunk] = log_probs.gather(1, labels[chunk, None])[:, 0]
            if with_entropy:
                entropy[chunk] = -(log_probs.exp() * log_probs).sum(-1)
        context.save_for_backward(logits, labels, temperatures, entropy)
        context.with_entropy = with_entropy
        return chosen, entropy

    @staticmethod
    def backward(context: Any, by_chosen: torch.Tensor, by_entropy: torch.Tensor) -> tuple[Any, ...]:
        """For logit j: d(log p of the label) = [j is the label] - p_j, and d(entropy) = -p_j (log p_j + entropy)."""
        logits, labels, temperatures, entropy = context.saved_tensors
        gradient = logits.detach()
        for chunk, log_probs in _distributions(logits, temperatures):
            weights = by_chosen[chunk, None]
            if context.with_entropy:
                weights = weights + by_entropy[chunk, None] * (log_probs + entropy[chunk, None])
            part = log_probs.exp_().mul_(-weights).scatter_add_(1, labels[chunk, None], by_chosen[chunk, None])
            gradient[chunk] = part.div_(temperatures[chunk, None])
        return gradient, None, None, None


def _distributions(logits: torch.Tensor, temperatures: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    size = max(1, LOGIT_CHUNK_VALUES[logits.device.type] // logits.shape[1])
    for start in range(0, len(logits), size):
        chunk = slice(start, start + size)
        yield chunk, (logits[chunk] / temperatures[chunk, None].float()).log_softmax(-1)
