"""Sequences that share their start are run once up to where they part: a question serves all of its choices."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from tf_train.engines.hf.batching import Work, in_batches
from tf_train.engines.hf.packing import run_packed
from tf_train.prompting.requests import Continuation, shared_prefix_length

TOKENS_A_PASS = {"cpu": 512, "cuda": 8192}
_QUERIES_AT_ONCE = {"cpu": 64, "cuda": 1024}
_LOGITS_AT_ONCE = {"cpu": 16, "cuda": 1024}
_MOST_BIASES_KEPT = 1 << 24  # every layer has the same masks, but those of a long prompt grow with its square

Tokens = tuple[int, ...]


class PrefixTree:
    """A node for each distinct prefix, in depth-first order, so a node's descendants follow it without a gap."""

    def __init__(self, sequences: Iterable[Tokens], device: torch.device) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: dict[Tokens, list[int]] = {(): []}  # the nodes of each sequence
        for previous, sequence in pairwise([(), *sorted(set(sequences))]):
            shared, start = shared_prefix_length(previous, sequence), len(self.tokens)
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.paths[sequence] = [*self.paths[previous][:shared], *range(start, len(self.tokens))]
        last_below = torch.empty(len(self.tokens), dtype=torch.long)
        for path in filter(None, self.paths.values()):
            last_below[path] = path[-1]
        # A block of nodes sees only itself and the ancestors of its first node.
        nodes, self._blocks = torch.arange(len(self.tokens)), []
        self._biases: dict[torch.device, list[torch.Tensor]] = {}
        for block in nodes.split(_QUERIES_AT_ONCE[device.type]):
            seen = nodes[(nodes <= block[-1]) & (last_below >= block[0])]
            mask = (seen <= block[:, None]) & (block[:, None] <= last_below[seen])
            self._blocks.append((slice(int(block[0]), int(block[-1]) + 1), seen.to(device), mask.to(device)))
        self._mask_size = sum(mask.numel() for *_, mask in self._blocks)

    def attend(
        self, _layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        (heads, count, size), groups, device = query.shape, len(key), query.device
        output = query.new_empty(count, heads, size)
        masks = (mask.to(device).repeat(heads // groups, 1) for *_, mask in self._blocks)
        if device not in self._biases and self._mask_size * heads // groups <= _MOST_BIASES_KEPT:
            self._biases[device] = [torch.where(mask, 0.0, -torch.inf).to(query.dtype) for mask in masks]
        # In memory a token's heads lie side by side, so tokens are picked in that layout.
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        for (block, seen, _), bias in zip(self._blocks, self._biases.get(device, masks), strict=True):
            # Query heads that share their keys become more queries, so that the keys are not copied for each.
            output[block] = (
                scaled_dot_product_attention(
                    query[:, block].reshape(1, groups, -1, size),
                    key.index_select(0, seen.to(device)).transpose(0, 1)[None],
                    value.index_select(0, seen.to(device)).transpose(0, 1)[None],
                    attn_mask=bias,
                    scale=scale,
                )
                .reshape(heads, -1, size)
                .transpose(0, 1)
            )
        return output


def score(model: Any, continuations: Sequence[Continuation]) -> Work[list[float]]:
    return in_batches(
        continuations,
        lambda ordered: new_tokens([each.read for each in ordered]),
        sorted(range(len(continuations)), key=lambda n: continuations[n].read),
        # Each pass reads a shared start again, which for few-shot examples is most of a sequence.
        max(TOKENS_A_PASS[model.device.type], 2 * max(len(each.read) for each in continuations)),
        lambda batch: _score_batch(model, batch),
    )


def new_tokens(ordered: Sequence[Tokens]) -> list[int]:
    """How many nodes each of the sorted sequences adds to a tree."""
    return [len(sequence) - shared_prefix_length(previous, sequence) for previous, sequence in pairwise([(), *ordered])]


@torch.inference_mode()
def _score_batch(model: Any, batch: list[Continuation]) -> Work[list[float]]:
    yield
    device = model.device
    tree = PrefixTree((each.read for each in batch), device)
    asked = torch.tensor([node for each in batch for node in tree.paths[each.read][-len(each.tokens) :]])
    wanted, rows = asked.unique(return_inverse=True)
    logits = run_packed(model, tree.tokens, tree.positions, wanted.tolist(), tree.attend)
    totals = torch.cat([some.float().logsumexp(-1) for some in logits.split(_LOGITS_AT_ONCE[device.type])])
    rows, tokens = rows.to(device), torch.tensor([token for each in batch for token in each.tokens], device=device)
    log_probs = (logits[rows, tokens].float() - totals[rows]).cpu()
    return [part.sum().item() for part in log_probs.split([len(each.tokens) for each in batch])]
