"""The keys and values of responses, in pages, so that each response takes memory and time only for what it has."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

PAGE_TOKENS = {"cpu": 64, "cuda": 256}


class KeyValueBuffer:
    """Each layer's keys and values, as (slots, heads, tokens, size). It grows when it must.

    It then keeps only what is asked for, or the slots of many short prompts would all get a later long one's length.
    Keys are in float32, so that their scores are. torch has no product from 16 bits to 32 on every device.
    """

    def __init__(self) -> None:
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def holding(self, layer: int, slots: int, tokens: int, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        old = self.layers.get(layer, ())
        had_slots, _, had_tokens, _ = old[0].shape if old else (0, 0, 0, 0)
        if slots > had_slots or tokens > had_tokens:
            room = max(slots, had_slots + had_slots // 4) if slots > had_slots else slots
            shape = room, len(like), tokens, like.shape[-1]
            self.layers[layer] = like.new_zeros(shape, dtype=torch.float32), like.new_zeros(shape)
            for new, kept in zip(self.layers[layer], old, strict=False):
                new[:had_slots, :, :had_tokens] = kept[:room, :, :tokens]
        keys, values = self.layers[layer]
        return keys[:slots, :, :tokens], values[:slots, :, :tokens]


@dataclass(eq=False)
class Row:
    """One response, or several that are the same so far."""

    slot: int  # of its prompt
    written: int = 0  # how many of its own tokens are cached
    pages: list[int] = field(default_factory=list)


class Pages:
    """Those in use are the first of the buffer, with no gaps, so one product reads them all."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.buffer = tokens, KeyValueBuffer()
        self.owners: list[Row] = []

    def needed(self, rows: Sequence[Row]) -> int:
        """For each of these to take one more token."""
        return sum(row.written // self.tokens + 1 for row in rows)

    def make_room(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.written == len(row.pages) * self.tokens:
                row.pages.append(len(self.owners))
                self.owners.append(row)

    def copy(self, originals: Mapping[Row, Row]) -> None:
        """Give each of these new rows what its original has."""
        first, sources = len(self.owners), [page for original in originals.values() for page in original.pages]
        for row, original in originals.items():
            row.pages = [*range(len(self.owners), len(self.owners) + len(original.pages))]
            self.owners += [row] * len(row.pages)
        filled = max((row.written for row in originals), default=0)
        for layer, (_, values) in list(self.buffer.layers.items()) if sources else ():
            for each in self.buffer.holding(layer, len(self.owners), self.tokens, values[0]):
                each[first:, :, :filled] = each[sources, :, :filled]

    def release(self, rows: Iterable[Row]) -> None:
        """The last pages fill the gaps."""
        freed = {page for row in rows for page in row.pages}
        used = len(self.owners) - len(freed)
        gaps = [page for page in freed if page < used]
        movers = [page for page in range(used, len(self.owners)) if page not in freed]
        for gap, page in zip(gaps, movers, strict=True):
            owner = self.owners[gap] = self.owners[page]
            owner.pages[owner.pages.index(page)] = gap
        for keys, values in self.buffer.layers.values() if freed else ():
            keys[gaps], values[gaps] = keys[movers], values[movers]
            values[used : len(self.owners)] = 0  # a weight of 0 would not hide the NaN of a diverged adapter
        del self.owners[used:]
