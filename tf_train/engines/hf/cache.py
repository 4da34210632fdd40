"""Keys and values for decoding: one copy of a prompt's for all of its samples, and each sample's own in pages.

Samples that have written the same so far are one row, and split where their tokens differ.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

import torch

from tf_train.engines.hf.mixed_lora import Lora, Shares
from tf_train.engines.hf.packing import run_packed
from tf_train.engines.hf.pages import KeyValueBuffer, Pages, Row
from tf_train.engines.hf.prefix_tree import PrefixTree, Tokens
from tf_train.engines.hf.swapping import SwappableModel


class CachedPrompt(NamedTuple):
    lora: Lora | None  # each adapter gives a prompt other keys and values
    tokens: Tokens


class Cache:
    def __init__(self, held: SwappableModel, page_tokens: int) -> None:
        self._held, self._model = held, held.model
        self._shared, self.pages = KeyValueBuffer(), Pages(page_tokens)
        self.slots: dict[CachedPrompt, int] = {}
        self.rows: list[Row] = []  # one for each response, so a row can stand several times
        self._first_logits: dict[int, torch.Tensor] = {}
        self._lengths: dict[int, int] = {}  # of the prompt in each slot

    def add(self, prompts: Sequence[CachedPrompt]) -> torch.Tensor:
        """A new row for each prompt. Returns the logits of their first tokens."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.slots]
        for lora in dict.fromkeys(prompt.lora for prompt in new):
            self._read(lora, sorted(prompt.tokens for prompt in new if prompt.lora is lora))
        slots = [self.slots[prompt] for prompt in prompts]
        rows = {slot: Row(slot) for slot in slots}
        self.rows += (rows[slot] for slot in slots)
        return torch.stack([self._first_logits[slot] for slot in slots])

    def keep(self, rows: Sequence[int]) -> None:
        """Drop the other rows."""
        kept = [self.rows[row] for row in rows]
        self.pages.release(set(self.rows).difference(kept))
        self.rows = kept
        used = {row.slot for row in self.rows}
        self.slots = {prompt: slot for prompt, slot in self.slots.items() if slot in used}

    def advance(self, tokens: Sequence[int]) -> torch.Tensor:
        """Each row reads one more token. Returns the logits of the next."""
        token_of = self._split_rows(tokens)
        rows, shares = self._by_adapter(token_of)
        self.pages.make_room(rows)
        step = _DecodingStep(rows, self._lengths, self._shared, self.pages)
        positions, place = [self._lengths[row.slot] + row.written for row in rows], dict(zip(rows, count()))
        with self._held.applying(shares):
            wanted = [place[row] for row in token_of]
            logits = run_packed(self._model, [token_of[row] for row in rows], positions, wanted, step.attend)
        for row in rows:
            row.written += 1
        number = dict(zip(token_of, count()))
        return logits if len(rows) == len(self.rows) else logits[[number[row] for row in self.rows]]

    def _split_rows(self, tokens: Sequence[int]) -> dict[Row, int]:
        """Responses that share a row, and now differ, get a copy of it. Returns the next token of each distinct row."""
        successors: dict[tuple[Row, int], Row] = {}
        taken, copies = set[Row](), dict[Row, Row]()
        for row, token in dict.fromkeys(zip(self.rows, tokens, strict=True)):
            own = successors[row, token] = Row(row.slot, row.written) if row in taken else row
            taken.add(row)
            if own is not row:
                copies[own] = row
        self.pages.copy(copies)
        self.rows = [successors[pair] for pair in zip(self.rows, tokens, strict=True)]
        return {row: token for (_, token), row in successors.items()}

    def _by_adapter(self, rows: Iterable[Row]) -> tuple[list[Row], Shares]:
        """The order in which the rows go through the model, with those of one adapter side by side."""
        loras, rows_of = {slot: prompt.lora for prompt, slot in self.slots.items()}, defaultdict(list)
        for row in rows:
            rows_of[loras[row.slot]].append(row)
        ends = pairwise(accumulate(map(len, rows_of.values()), initial=0))
        return list(chain(*rows_of.values())), [(lora, slice(*own)) for lora, own in zip(rows_of, ends, strict=True)]

    def _read(self, lora: Lora | None, prompts: list[Tokens]) -> None:
        tree, taken = PrefixTree(prompts), set(self.slots.values())
        slots = dict(zip(prompts, (slot for slot in count() if slot not in taken), strict=False))
        table = torch.tensor([(slots[p], place, node) for p in prompts for place, node in enumerate(tree.paths[p])]).T
        reused = [slot for slot in slots.values() if slot in self._lengths]
        in_use = max([*taken, *slots.values()]) + 1, max([*map(len, prompts), *(self._lengths[n] for n in taken)])

        def keep(layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
            slot, place, node = table.to(key.device)
            keys, values = self._shared.holding(layer, *in_use, key.transpose(0, 1))
            self._shared.layers[layer][1][reused] = 0  # a weight of 0 would not hide an earlier prompt's NaN
            keys[slot, :, place], values[slot, :, place] = key[node].float(), value[node]

        with self._held.applying([(lora, slice(None))]):
            logits = tree.run(self._model, [tree.paths[p][-1] for p in prompts], self._held.cached_prefix(lora), keep)
        for prompt, first in zip(prompts, logits, strict=True):
            self._first_logits[slots[prompt]], self._lengths[slots[prompt]] = first.clone(), len(prompt)
        self.slots |= {CachedPrompt(lora, prompt): slot for prompt, slot in slots.items()}


class _DecodingStep:
    """Attention from one new token of each row to its prompt and its pages, with one softmax across them."""

    def __init__(self, rows: Sequence[Row], lengths: dict[int, int], shared: KeyValueBuffer, pages: Pages) -> None:
        self._shared, self._pages = shared, pages
        by_row, by_page, samples = [], [(0, 0)] * len(pages.owners), Counter[int]()
        for number, row in enumerate(rows):
            by_row.append((row.slot, samples[row.slot], row.pages[-1], row.written % pages.tokens, lengths[row.slot]))
            samples[row.slot] += 1
            for place, page in enumerate(row.pages):
                by_page[page] = number, row.written + 1 - place * pages.tokens
        self._slots, self._most_samples = max(samples) + 1, max(samples.values())
        *places, prompt_lengths = torch.tensor(by_row).T
        owners, filled = torch.tensor(by_page).T
        self._prompt_length, self._page_length = int(prompt_lengths.max()), min(int(filled.max()), pages.tokens)
        past_prompt = torch.arange(self._prompt_length) >= prompt_lengths[:, None, None, None]
        past_page = torch.arange(self._page_length) >= filled[:, None, None, None]
        self._indices = {owners.device: [*places, owners, past_prompt, past_page]}

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if key.device not in self._indices:
            self._indices[key.device] = [each.to(key.device) for each in self._indices[torch.device("cpu")]]
        slot, sample, page, place, owner, past_prompt, past_page = self._indices[key.device]
        groups, rows, size = key.shape
        prompt_keys, prompt_values = self._shared.holding(layer, self._slots, self._prompt_length, key)
        own = self._pages.buffer.holding(layer, len(owner), self._pages.tokens, key)
        keys, values = (each[:, :, : self._page_length] for each in own)
        keys[page, :, place], values[page, :, place] = key.transpose(0, 1).float(), value.transpose(0, 1)

        def times_its_prompt(each_row: torch.Tensor, each_prompt: torch.Tensor) -> torch.Tensor:
            by_prompt = each_row.new_zeros(self._slots, groups, self._most_samples, *each_row.shape[2:])
            by_prompt[slot, :, sample] = each_row
            return (by_prompt.flatten(2, 3) @ each_prompt).unflatten(2, (self._most_samples, -1))[slot, :, sample]

        query = query.transpose(0, 1).reshape(rows, groups, -1, size).float() * scale
        on_prompt = times_its_prompt(query, prompt_keys.mT).masked_fill_(past_prompt, -torch.inf)
        on_pages = (query.index_select(0, owner) @ keys.mT).masked_fill_(past_page, -torch.inf)
        top_of_page = on_pages.amax(-1, keepdim=True)
        top = on_prompt.amax(-1, keepdim=True)
        top.scatter_reduce_(0, owner[:, None, None, None].expand_as(top_of_page), top_of_page, "amax")
        on_prompt.sub_(top).exp_(), on_pages.sub_(top.index_select(0, owner)).exp_()
        total = on_prompt.sum(-1, keepdim=True).index_add_(0, owner, on_pages.sum(-1, keepdim=True))
        on_prompt.div_(total), on_pages.div_(total.index_select(0, owner))  # first, or float16 could overflow
        output = times_its_prompt(on_prompt.to(value.dtype), prompt_values).float()
        return output.index_add_(0, owner, (on_pages.to(value.dtype) @ values).float()).to(value.dtype).flatten(1, 2)
