"""SFT's loss with EAFT and the anchor, and each token's log-probability and entropy with no second copy of the logits.

Without flash-attn, VERL loops over the tokens in Python and keeps each one's whole distribution for the backward pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tf_train.training.memory import LOGIT_CHUNK_VALUES

ANCHOR_MASK, LIKELIEST, LIKELIEST_LOG_PROBS = "anchor_mask", "likeliest", "likeliest_log_probs"
WEIGHS_BY_ENTROPY, TOP_ENTROPY, ANCHOR_LOSS = "weighs_by_entropy", "top_entropy", "anchor_loss"
_EAFT_TOKENS = 20


def sft_loss(model_output: dict[str, Any], data: Any, dp_group: Any = None) -> tuple[torch.Tensor, dict[str, float]]:
    """A micro-batch's part. VERL adds up those of a process, and averages over the processes.

    At the anchor's tokens, `log_probs` holds minus the KL divergence, and the mask each token's share of that loss.
    """
    losses, weights = -model_output["log_probs"].values(), data["loss_mask"].values().roll(-1)
    if TOP_ENTROPY in model_output:
        weights = weights * model_output[TOP_ENTROPY].values()
    loss, parts = _weighted_sum(losses, weights) / data["batch_num_tokens"], {}
    if ANCHOR_MASK in data.keys():  # noqa: SIM118  # a TensorDict iterates over its rows
        anchor = _weighted_sum(losses, data[ANCHOR_MASK].values().roll(-1))
        loss, parts = loss + anchor, {ANCHOR_LOSS: anchor.item()}
    return loss * data["dp_size"], parts


def _weighted_sum(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A token that is not learned may have any loss, even one that is no number."""
    return (losses.where(weights > 0, 0) * weights).sum()


@dataclass(frozen=True)
class Anchored:
    """The original model's distribution at some tokens: its likeliest ones, and all others as one more."""

    rows: torch.Tensor  # for each row of the logits, its row in the other two, or -1
    likeliest: torch.Tensor
    log_probs: torch.Tensor

    def kl_and_target(self, chunk: slice, log_probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For the chunk's anchored places: which those are, their KL divergence, and the target of its gradient.

        That target shares the original's probability of the other tokens out as the trained model does.
        """
        places = (self.rows[chunk] >= 0).nonzero()[:, 0]
        rows, own = self.rows[chunk][places], log_probs[places]
        tokens, probs = self.likeliest[rows], self.log_probs[rows].exp()
        own_top = own.gather(1, tokens)
        own_rest = own.scatter_(1, tokens, -math.inf).logsumexp(-1, keepdim=True).clamp(min=-1e4)
        rest = (1 - probs.sum(-1, keepdim=True)).clamp(min=0) * (tokens.shape[1] < own.shape[1])
        theirs, ours = torch.cat([probs, rest], 1), torch.cat([own_top, own_rest], 1)
        target = own.sub_(own_rest).exp_().mul_(rest).scatter_(1, tokens, probs)
        return places, (theirs.xlogy(theirs) - theirs * ours).sum(-1), target


def token_log_probs(
    logits: torch.Tensor,
    labels: torch.Tensor,
    temperatures: torch.Tensor,
    with_entropy: bool,
    anchored: Anchored | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`logits` is (tokens, vocabulary), and the backward pass overwrites it. The entropy is 0 unless asked for.

    An `anchored` token gets minus its KL divergence, in place of its log-probability.
    """
    return _TokenLogProbs.apply(logits, labels, temperatures.clamp(min=1e-8), with_entropy, anchored)


@torch.no_grad()
def top_entropy(logits: torch.Tensor) -> torch.Tensor:
    """EAFT's weight: the entropy among the likeliest tokens, from 0 to 1 (Diao et al. 2026)."""
    top = logits.topk(min(_EAFT_TOKENS, logits.shape[1])).values.float()
    return torch.special.entr(top.softmax(-1)).sum(-1) / math.log(_EAFT_TOKENS)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        logits: torch.Tensor,
        labels: torch.Tensor,
        temperatures: torch.Tensor,
        with_entropy: bool,
        anchored: Anchored | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, entropy = (logits.new_zeros(len(logits), dtype=torch.float32) for _ in range(2))
        for chunk, log_probs in _distributions(logits, temperatures):
            chosen[chunk] = log_probs.gather(1, labels[chunk, None])[:, 0]
            if with_entropy:
                entropy[chunk] = -(log_probs.exp() * log_probs).sum(-1)
            if anchored:
                places, kl, _ = anchored.kl_and_target(chunk, log_probs)
                chosen[chunk][places] = -kl
        context.save_for_backward(logits, labels, temperatures, entropy)
        context.with_entropy, context.anchored = with_entropy, anchored
        return chosen, entropy

    @staticmethod
    def backward(context: Any, by_chosen: torch.Tensor, by_entropy: torch.Tensor) -> tuple[Any, ...]:
        """For logit j: d(log p of the label) = [j is the label] - p_j, and d(entropy) = -p_j (log p_j + entropy).

        Minus the KL divergence has the first of these, with its target in place of the label.
        """
        logits, labels, temperatures, entropy = context.saved_tensors
        gradient, anchored = logits.detach(), context.anchored
        by_label = by_chosen * (anchored.rows < 0) if anchored else by_chosen
        for chunk, log_probs in _distributions(logits, temperatures):
            weights = by_chosen[chunk, None]
            if anchored:
                places, _, target = anchored.kl_and_target(chunk, log_probs)
                target.mul_(weights[places])
            if context.with_entropy:
                weights = weights + by_entropy[chunk, None] * (log_probs + entropy[chunk, None])
            part = log_probs.exp_().mul_(-weights).scatter_add_(1, labels[chunk, None], by_label[chunk, None])
            if anchored:
                part.index_add_(0, places, target)
            gradient[chunk] = part.div_(temperatures[chunk, None])
        return gradient, None, None, None, None


def _distributions(logits: torch.Tensor, temperatures: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    size = max(1, LOGIT_CHUNK_VALUES[logits.device.type] // logits.shape[1])
    for start in range(0, len(logits), size):
        chunk = slice(start, start + size)
        yield chunk, (logits[chunk] / temperatures[chunk, None].float()).log_softmax(-1)
