"""Sequences that share their start are run once up to where they differ: a question serves all of its choices.

What all sequences of a pass share, such as a system prompt or few-shot examples, is kept for the passes that follow.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch.nn.functional import scaled_dot_product_attention

from tf_train.engines.hf.batching import Result, RunBatch, Work, in_batches
from tf_train.engines.hf.packing import run_packed
from tf_train.prompting.requests import Continuation, shared_prefix_length

TOKENS_PER_PASS = {"cpu": 512, "cuda": 8192}
_QUERIES_AT_ONCE = {"cpu": 64, "cuda": 1024}
_ROWS_REDUCED_AT_ONCE = {"cpu": 16, "cuda": 1024}
_MOST_BIASES_KEPT = 1 << 24  # every layer has the same masks, but those of a long prompt grow with its square

Tokens = tuple[int, ...]
Scored = TypeVar("Scored", bound=Continuation)


@dataclass
class CachedPrefix:
    """Of one checkpoint: some first tokens, and each layer's keys and values for them, as (tokens, heads, size)."""

    tokens: Tokens = ()
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


class PrefixTree:
    """A node for each distinct prefix, in depth-first order, so a node's descendants follow it without a gap."""

    def __init__(self, sequences: Iterable[Tokens]) -> None:
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self.paths: dict[Tokens, list[int]] = {(): []}  # the nodes of each sequence
        ordered = sorted(set(sequences))
        for previous, sequence in pairwise([(), *ordered]):
            shared, start = shared_prefix_length(previous, sequence), len(self._tokens)
            self._tokens += sequence[shared:]
            self._positions += range(shared, len(sequence))
            self.paths[sequence] = [*self.paths[previous][:shared], *range(start, len(self._tokens))]
        self._trunk = ordered[0][: shared_prefix_length(ordered[0], ordered[-1])]

    def predicting(self, continuations: Iterable[Continuation]) -> list[int]:
        """The node before each token that is scored."""
        return [node for each in continuations for node in self.paths[each.read][-len(each.tokens) :]]

    def run(
        self,
        model: Any,
        wanted: Sequence[int],
        start: CachedPrefix,
        keep: Callable[[int, torch.Tensor, torch.Tensor], None] | None = None,
    ) -> torch.Tensor:
        """The logits after the `wanted` nodes. `keep` gets each layer's keys and values of all nodes."""
        known = min(shared_prefix_length(start.tokens, self._trunk), *wanted)
        attention, trunk = _TreeAttention(self.paths.values(), len(self._tokens), known, model.device), {}
        is_new = start.tokens[: len(self._trunk)] != self._trunk

        def attend(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            # In memory a token's heads lie side by side, so tokens are picked in that layout.
            key, value = key.transpose(0, 1), value.transpose(0, 1)
            if known:
                keys, values = start.layers[layer]
                key, value = torch.cat([keys[:known], key]), torch.cat([values[:known], value])
            if is_new:
                trunk[layer] = key[: len(self._trunk)].clone(), value[: len(self._trunk)].clone()
            if keep:
                keep(layer, key, value)
            return attention(query, key, value, scale)

        places = [node - known for node in wanted]
        logits = run_packed(model, self._tokens[known:], self._positions[known:], places, attend)
        if is_new:
            start.tokens, start.layers = self._trunk, trunk
        return logits


class _TreeAttention:
    """From each node but the first `known` to itself and its ancestors."""

    def __init__(self, paths: Iterable[list[int]], count: int, known: int, device: torch.device) -> None:
        last_below = torch.empty(count, dtype=torch.long)
        for path in filter(None, paths):
            last_below[path] = path[-1]
        # A block of nodes sees only itself and the ancestors of its first node.
        nodes, self._blocks = torch.arange(count), []
        self._biases: dict[torch.device, list[torch.Tensor]] = {}
        for block in nodes[known:].split(_QUERIES_AT_ONCE[device.type]):
            seen = nodes[(nodes <= block[-1]) & (last_below >= block[0])]
            mask = (seen <= block[:, None]) & (block[:, None] <= last_below[seen])
            queries = slice(int(block[0]) - known, int(block[-1]) + 1 - known)
            self._blocks.append((queries, seen.to(device), mask.to(device)))
        self._mask_size = sum(mask.numel() for *_, mask in self._blocks)

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
        (heads, count, size), groups, device = query.shape, key.shape[1], query.device
        output = query.new_empty(count, heads, size)
        masks = (mask.to(device).repeat(heads // groups, 1) for *_, mask in self._blocks)
        if device not in self._biases and self._mask_size * heads // groups <= _MOST_BIASES_KEPT:
            self._biases[device] = [torch.where(mask, 0.0, -torch.inf).to(query.dtype) for mask in masks]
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


def score(model: Any, continuations: Sequence[Continuation], start: CachedPrefix) -> Work[list[float]]:
    # A pass may cut a question off from its choices, and the next then reads that question again.
    budget = max(TOKENS_PER_PASS[model.device.type], 2 * max(len(each.read) for each in continuations))
    return in_tree_order(continuations, budget, partial(_score_batch, model, start))


def in_tree_order(requests: Sequence[Scored], budget: int, run: RunBatch[Scored, Result]) -> Work[list[Result]]:
    """Sorted, so that requests with the same start share a batch. Only their new tokens count against `budget`."""
    order = sorted(range(len(requests)), key=lambda n: requests[n].read)
    return in_batches(requests, order, new_tokens([requests[n].read for n in order]), budget, run)


def new_tokens(ordered: Sequence[Tokens]) -> list[int]:
    """How many nodes each of the sorted sequences adds to a tree."""
    return [len(sequence) - shared_prefix_length(previous, sequence) for previous, sequence in pairwise([(), *ordered])]


@torch.inference_mode()
def _score_batch(model: Any, start: CachedPrefix, batch: list[Continuation]) -> Work[list[float]]:
    yield
    device = model.device
    tree = PrefixTree(each.read for each in batch)
    wanted, rows = torch.tensor(tree.predicting(batch)).unique(return_inverse=True)
    logits = tree.run(model, wanted.tolist(), start)
    totals = torch.cat([some.float().logsumexp(-1) for some in logits.split(_ROWS_REDUCED_AT_ONCE[device.type])])
    rows, tokens = rows.to(device), torch.tensor([token for each in batch for token in each.tokens], device=device)
    log_probs = (logits[rows, tokens].float() - totals[rows]).cpu()
    return [part.sum().item() for part in log_probs.split([len(each.tokens) for each in batch])]
