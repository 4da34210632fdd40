"""SFT's loss: the task's cross-entropy, weighted by entropy if that is asked for, plus the anchor's KL divergence."""

from typing import Any

import torch

ANCHOR_MASK, LIKELIEST, LIKELIEST_LOG_PROBS = "anchor_mask", "likeliest", "likeliest_log_probs"
WEIGHS_BY_ENTROPY, TOP_ENTROPY, ANCHOR_LOSS = "weighs_by_entropy", "top_entropy", "anchor_loss"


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
