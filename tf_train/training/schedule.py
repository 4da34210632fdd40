"""Every row that a phase trains on, in order, decided before the trainer starts.

VERL sees the whole phase as one unshuffled epoch. So the order depends on the seed alone, not on the number
of GPUs, and no resume can land on an epoch's end, where VERL's data loader loses its place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tf_train import atomic
from tf_train.digest import derive_seed
from tf_train.errors import UserError
from tf_train.tasks.renderer import Renderer
from tf_train.training.encoding import Encoded, encode_conversation, encode_prompt
from tf_train.training.examples import Example
from tf_train.training.plan import PhasePlan

_ROWS = pa.schema({"tokens": pa.large_list(pa.int32()), "learn": pa.large_list(pa.bool_()), "reference": pa.string()})


@dataclass
class Schedule:
    """Only the rows that are drawn get tokenised, each once."""

    plan: PhasePlan
    renderer: Renderer
    token_limit: int  # on the sequence in SFT, on the prompt in GRPO
    chat: bool = False
    order: list[int] = field(default_factory=list)
    cut: int = 0
    skipped: int = 0
    longest: int = 0
    _rows: list[tuple[np.ndarray, np.ndarray, str]] = field(default_factory=list)

    def fill(self, examples: Sequence[Example]) -> None:
        self.chat = self.renderer.uses_chat(self.plan.chat_template, examples[0].multiple_choice)
        self.order = list(islice(self._draw(examples), self.plan.steps * self.plan.batch_size))

    def _draw(self, examples: Sequence[Example]) -> Iterator[int]:
        places: dict[int, int | None] = {}
        for epoch in count():
            # RandomState's stream is frozen across NumPy releases, and Generator's is not.
            shuffle = np.random.RandomState(derive_seed(self.plan.seed, self.plan.name, epoch) % 2**32)
            for index in shuffle.permutation(len(examples)).tolist():
                if index not in places:
                    places[index] = self._add(examples[index])
                if (place := places[index]) is not None:
                    yield place
            if not self._rows:
                raise UserError(f"train.data={self.plan.data}: no row is usable: each {self._skip_reason}")

    def _add(self, example: Example) -> int | None:
        sft = self.plan.method == "sft"
        row: Encoded = (encode_conversation if sft else encode_prompt)(example, self.renderer, self.chat)
        too_long = len(row.tokens) > self.token_limit
        if sft:
            usable = bool(example.messages[-1]["content"]) and any(row.learn[: self.token_limit])
        else:
            usable = bool(row.reference) and not too_long
        if not usable:
            self.skipped += 1
            return None
        tokens, learn = np.array(row.tokens[: self.token_limit], np.int32), np.array(row.learn[: self.token_limit])
        self.cut += too_long
        self.longest = max(self.longest, len(tokens))
        self._rows.append((tokens, learn, row.reference))
        return len(self._rows) - 1

    @property
    def _skip_reason(self) -> str:
        key = "train.max_tokens" if self.plan.method == "sft" else "train.verl.grpo.data.max_prompt_length"
        return f"has no answer, or a prompt that does not fit in {self.token_limit} tokens ({key})."

    def warnings(self) -> Iterator[str]:
        drawn = f"of the {len(self._rows) + self.skipped} rows drawn from {self.plan.data}"
        if self.skipped:
            yield f"{self.skipped} {drawn} are left out: each {self._skip_reason}"
        if self.cut:
            yield f"{self.cut} {drawn} are cut at {self.token_limit} tokens."

    def write(self, folder: Path) -> None:
        with atomic.replacing(folder / "rows.parquet") as scratch:
            columns = dict(zip(_ROWS.names, zip(*self._rows, strict=True), strict=True))
            pq.write_table(pa.table(columns, schema=_ROWS), scratch)
        with atomic.replacing(folder / "order.parquet") as scratch:
            pq.write_table(pa.table({"row": self.order}), scratch)


class ScheduledRows:
    """A written schedule, by position."""

    def __init__(self, folder: Path) -> None:
        self._rows = pq.read_table(folder / "rows.parquet")
        self._order = pq.read_table(folder / "order.parquet")["row"].to_numpy()

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, position: int) -> Encoded:
        return Encoded(**self._rows.slice(int(self._order[position]), 1).to_pylist()[0])
