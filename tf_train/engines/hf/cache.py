"""Keys and values for decoding: one copy of a prompt's for all of its samples, and each sample's own, in place."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

import torch

from tf_train.engines.hf.mixed_lora import Lora, Shares
from tf_train.engines.hf.packing import run_packed
from tf_train.engines.hf.prefix_tree import PrefixTree, Tokens
from tf_train.engines.hf.swapping import SwappableModel

ROWS_THAT_REPAY_A_MERGE = 128


class CachedPrompt(NamedTuple):
    lora: Lora | None  # each adapter gives a prompt other keys and values
    tokens: Tokens


class _KeyValueBuffer:
    """Each layer's keys and values, as (2, slots, heads, tokens, size). It grows when it must."""

    def __init__(self, most_tokens: int | None = None) -> None:
        self.layers: dict[int, torch.Tensor] = {}
        self._most_tokens = most_tokens

    def holding(self, layer: int, slots: int, tokens: int, like: torch.Tensor) -> torch.Tensor:
        old = self.layers.get(layer)
        had_slots, had_tokens = (0, 0) if old is None else (old.shape[1], old.shape[3])
        if slots > had_slots or tokens > had_tokens:
            room = min(2 * tokens + 62, self._most_tokens or tokens) if tokens > had_tokens else had_tokens
            self.layers[layer] = like.new_zeros(2, max(slots, had_slots), len(like), room, like.shape[-1])
            if old is not None:
                self.layers[layer][:, :had_slots, :, :had_tokens] = old
        return self.layers[layer][:, :slots, :, :tokens]


class Cache:
    def __init__(self, held: SwappableModel, max_tokens: int) -> None:
        self._held, self._model = held, held.model
        self._shared, self._own = _KeyValueBuffer(), _KeyValueBuffer(max_tokens)
        self.slots: dict[CachedPrompt, int] = {}
        self._first_logits: dict[int, torch.Tensor] = {}
        self._lengths: dict[int, int] = {}  # of the prompt in each slot
        self._rows: list[tuple[int, int]] = []  # each sample's slot, and how many tokens of its own are cached

    def add(self, prompts: Sequence[CachedPrompt]) -> torch.Tensor:
        """A new row for each prompt. Returns the logits of their first tokens."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.slots]
        for lora in dict.fromkeys(prompt.lora for prompt in new):
            self._read(lora, sorted(prompt.tokens for prompt in new if prompt.lora is lora))
        slots = [self.slots[prompt] for prompt in prompts]
        self._rows += [(slot, 0) for slot in slots]
        return torch.stack([self._first_logits[slot] for slot in slots])

    def keep(self, rows: Sequence[int]) -> list[int]:
        """Drop the other rows. The last rows fill the gaps, and the new order is returned."""
        kept, movers = set(rows), (row for row in rows if row >= len(rows))
        order = [row if row in kept else next(movers) for row in range(len(rows))]
        if moves := [(to, row) for to, row in enumerate(order) if to != row and self._rows[row][1]]:
            targets, sources = map(list, zip(*moves, strict=True))
            length = max(self._rows[row][1] for row in sources)
            for own in self._own.layers.values():
                own[:, targets, :, :length] = own[:, sources, :, :length]
        self._rows = [self._rows[row] for row in order]
        used = {slot for slot, _ in self._rows}
        self.slots = {prompt: slot for prompt, slot in self.slots.items() if slot in used}
        return order

    def advance(self, tokens: Sequence[int]) -> torch.Tensor:
        """Each row reads one more token. Returns the logits of the next."""
        places, samples = [], Counter[int]()
        for row, (slot, written) in enumerate(self._rows):
            places.append((row, slot, samples[slot], self._lengths[slot], written))
            samples[slot] += 1
        table = torch.tensor(places, device=self._model.device).T
        order, shares = self._by_adapter()
        to_pass = torch.tensor(order, device=table.device)
        to_rows, is_reordered = to_pass.argsort(), order != sorted(order)
        slots, width = max(samples) + 1, max(samples.values())
        prompt_length, own_length = int(table[3].max()), int(table[4].max()) + 1
        steps = torch.arange(max(prompt_length, own_length), device=table.device)
        hidden = torch.cat([steps[:prompt_length] >= table[3, :, None], steps[:own_length] > table[4, :, None]], 1)

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            row, slot, sample, _, written = table.to(query.device)
            if is_reordered:
                query, key, value = (each[:, to_rows.to(each.device)] for each in (query, key, value))
            groups, rows, size = key.shape
            shared = self._shared.holding(layer, slots, prompt_length, key)
            own = self._own.holding(layer, rows, own_length, key)
            own[0][row, :, written], own[1][row, :, written] = key.transpose(0, 1), value.transpose(0, 1)

            def times_shared(each_row: torch.Tensor, each_prompt: torch.Tensor) -> torch.Tensor:
                by_prompt = each_row.new_zeros(slots, groups, width, *each_row.shape[2:])
                by_prompt[slot, :, sample] = each_row
                return (by_prompt.flatten(2, 3) @ each_prompt).unflatten(2, (width, -1))[slot, :, sample]

            query = query.transpose(0, 1).reshape(rows, groups, -1, size)
            scores = torch.cat([times_shared(query, shared[0].mT), query @ own[0].mT], -1)
            scores.masked_fill_(hidden.to(query.device)[:, None, None], -torch.inf)
            weights = scores.softmax(-1, dtype=torch.float32).to(query.dtype)
            output = times_shared(weights[..., :prompt_length], shared[1]) + weights[..., prompt_length:] @ own[1]
            return (output[to_pass.to(output.device)] if is_reordered else output).flatten(1, 2)

        positions = [length + written for *_, length, written in places]
        tokens, positions = ([values[row] for row in order] for values in (tokens, positions))
        repays_a_merge = len(shares) == 1 and len(tokens) >= ROWS_THAT_REPAY_A_MERGE
        with self._held.alone(shares[0][0]) if repays_a_merge else self._held.mixing(shares):
            logits = run_packed(self._model, tokens, positions, range(len(tokens)), attend)
        self._rows = [(slot, written + 1) for slot, written in self._rows]
        return logits[to_rows] if is_reordered else logits

    def _by_adapter(self) -> tuple[list[int], Shares]:
        """The order in which the rows go through the model, with those of one adapter side by side."""
        loras, rows_of = {slot: prompt.lora for prompt, slot in self.slots.items()}, defaultdict(list)
        for row, (slot, _) in enumerate(self._rows):
            rows_of[loras[slot]].append(row)
        ends = pairwise(accumulate(map(len, rows_of.values()), initial=0))
        return list(chain(*rows_of.values())), [(lora, slice(*own)) for lora, own in zip(rows_of, ends, strict=True)]

    def _read(self, lora: Lora | None, prompts: list[Tokens]) -> None:
        tree, taken = PrefixTree(prompts, self._model.device), set(self.slots.values())
        slots = dict(zip(prompts, (slot for slot in count() if slot not in taken), strict=False))
        table = torch.tensor([(slots[p], place, node) for p in prompts for place, node in enumerate(tree.paths[p])]).T

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            slot, place, node = table.to(key.device)
            shared = self._shared.holding(layer, max(slots.values()) + 1, max(map(len, prompts)), key)
            for buffer, new in zip(shared, (key, value), strict=True):
                buffer[slot, :, place] = new.transpose(0, 1)[node]
            return tree.attend(layer, query, key, value)

        with self._held.mixing([(lora, slice(None))]):
            logits = run_packed(self._model, tree.tokens, tree.positions, [tree.paths[p][-1] for p in prompts], attend)
        for prompt, first in zip(prompts, logits, strict=True):
            self._first_logits[slots[prompt]], self._lengths[slots[prompt]] = first.clone(), len(prompt)
        self.slots |= {CachedPrompt(lora, prompt): slot for prompt, slot in slots.items()}
