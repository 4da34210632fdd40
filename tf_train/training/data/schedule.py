"""Every row that a phase trains on, in order, decided before the trainer starts.

VERL sees the whole phase as one unshuffled epoch. So the order depends on the seed alone, not on the number
of GPUs, and no resume can land on an epoch's end, where VERL's data loader loses its place.

A conversation is one row of a batch, however many sequences it takes.
"""

import shutil
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tf_train import atomic
from tf_train.digest import derive_seed
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import ResponseFormat
from tf_train.terminal import warn
from tf_train.training.data.encoding import Encoded, encode_example
from tf_train.training.data.example import Example, Spool
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.replay import DrawnRows, ReplayRow
from tf_train.training.plan import TrainingPlan
from tf_train.training.verl_config import token_limit

_ROWS = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "learn": pa.large_list(pa.bool_()),
        "reference": pa.string(),
        "response_format": pa.string(),  # in JSON
        "likeliest": pa.large_binary(),
        "likeliest_log_probs": pa.large_binary(),
        "problem_id": pa.string(),
        "question": pa.large_string(),
        "columns": pa.large_string(),
    }
)
_BATCH_ROWS = 1024
_NOT_DRAWN, _SKIPPED = -1, -2


@dataclass
class Schedule:
    """Only the rows that are drawn get tokenised, each once. They wait in a temporary file."""

    plan: TrainingPlan
    renderer: Renderer
    token_limit: int  # on the sequence in SFT, on the prompt in GRPO
    chat: bool = False  # whether any of its data uses the template
    order: "array[int]" = field(default_factory=lambda: array("q"))
    longest: int = 0
    first_row: Sequence[Encoded] = ()
    loss_weights: "array[float]" = field(default_factory=lambda: array("f"))  # of each row's tokens, if not all 1
    _learned: "array[int]" = field(default_factory=lambda: array("q"))  # tokens, for each stored row
    _starts: "array[int]" = field(default_factory=lambda: array("q", [0]))  # of each stored row, among the sequences
    _spool: Spool = field(default_factory=Spool)
    _writer: Any = None
    _batch: list[dict[str, Any]] = field(default_factory=list)
    _tallies: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    _answers_in_chat: set[bool] = field(default_factory=set)  # of the sources whose answers are generated

    @classmethod
    def of(cls, data: PhaseData, renderer: Renderer, drawn: DrawnRows | None = None) -> "Schedule":
        plan, context = data.plan, renderer.context_length
        room = context if plan.method == "sft" else context - plan.max_tokens
        if room < 1:
            raise UserError(f"train.max_tokens={plan.max_tokens} leaves no room for a prompt in the model's {context}.")
        renderer = renderer.styled(None, plan.template_args, thinking=True)
        schedule = cls(plan, renderer, min(token_limit(plan) or room, room))
        with schedule._spool.writing() as file, pq.ParquetWriter(pa.PythonFile(file, "w"), _ROWS) as schedule._writer:
            schedule._fill(data.examples, drawn or DrawnRows())
            schedule._write_batch()
        for warning in schedule._warnings():
            warn(warning)
        return schedule

    def _fill(self, examples: dict[str, Sequence[Example]], drawn: DrawnRows) -> None:
        """Drawn rows leave the order of the others as it is, so runs with and without them see the same data."""
        plan, task_rows = self.plan, self._mixture(examples)
        replayed_rows = self._replayed(drawn.replay, "self-replay")
        anchor_rows = self._replayed(drawn.anchor, "the anchor")
        for first in range(0, plan.steps * plan.most_batches_a_step * plan.batch_size, plan.batch_size):
            replayed = plan.replayed_among(first + plan.batch_size) - plan.replayed_among(first)
            own, others = list(islice(task_rows, plan.batch_size - replayed)), list(islice(replayed_rows, replayed))
            anchored = list(islice(anchor_rows, plan.anchor_rows))
            self.order.extend(own + others + anchored)
            if plan.replay or plan.anchor:
                # VERL's loss is a mean over tokens. A replayed row is to count as much as the task's average row.
                typical = fmean(self._learned[row] for row in own or others)
                self.loss_weights.extend([1.0] * len(own) + [typical / self._learned[row] for row in others])
                self.loss_weights.extend(plan.anchor / len(anchored) / self._learned[row] for row in anchored)

    def _replayed(self, replay: Sequence[ReplayRow], purpose: str) -> Iterator[int]:
        self.chat |= self.renderer.uses_chat(self.plan.chat_template, False)
        usable = [row for row in replay if len(row.prompt_tokens) + len(row.response_tokens) <= self.token_limit]
        if not usable:
            raise UserError(f"no row of {purpose} fits in {self.token_limit} tokens (train.max_tokens).")
        yield from cycle(map(self._add_replayed, usable))

    def _add_replayed(self, row: ReplayRow) -> int:
        learn = [False] * len(row.prompt_tokens) + [True] * len(row.response_tokens)
        tokens, kept = row.prompt_tokens + row.response_tokens, (row.likeliest, row.likeliest_log_probs)
        return self._store([Encoded(tokens, learn, "", ResponseFormat(), *kept)])

    def _mixture(self, examples: dict[str, Sequence[Example]]) -> Iterator[int]:
        """Each row comes from the source that is furthest behind its share, so every batch has the mixture."""
        streams = {source: self._draw(n, source, rows) for n, (source, rows) in enumerate(examples.items())}
        owed = dict.fromkeys(streams, 0.0)
        while True:
            for source, share in self.plan.data.items():
                owed[source] += share
            source = max(owed, key=owed.__getitem__)
            owed[source] -= 1
            yield next(streams[source])

    def _draw(self, number: int, source: str, examples: Sequence[Example]) -> Iterator[int]:
        chat = self.renderer.uses_chat(self.plan.chat_template, examples[0].multiple_choice)
        self.chat |= chat
        if self.plan.template_args and not self.renderer.uses_chat(self.plan.chat_template, False):
            raise UserError("train.template_args has no effect, since no chat template is used. Leave it out.")
        if not examples[0].multiple_choice:
            self._answers_in_chat.add(chat)
        places = array("q", [_NOT_DRAWN]) * len(examples)
        # RandomState's stream is frozen across NumPy releases, and Generator's is not.
        shuffle = np.random.RandomState(derive_seed(self.plan.seed, self.plan.name, number) % 2**32)
        while True:
            for index in map(int, shuffle.permutation(len(examples))):
                if places[index] == _NOT_DRAWN:
                    places[index] = self._add(examples[index], source)
                if places[index] != _SKIPPED:
                    yield places[index]
            if self._tallies[source]["skipped"] == len(examples):
                raise UserError(f"{source}: no row is usable: each {self._skip_reason}")

    def _add(self, example: Example, source: str) -> int:
        try:
            sequences, too_long = encode_example(example, self.renderer, self.plan, self.token_limit)
        except UserError as error:
            raise UserError(f"{source}, in the row that asks {example.statement[:40]!r}: {error}") from None
        is_rewarded = example.reference or self.plan.reward
        if not sequences or not (any(sequences[0].learn) if self.plan.method == "sft" else is_rewarded):
            self._tallies[source]["skipped"] += 1
            return _SKIPPED
        self._tallies[source]["shortened" if too_long else "whole"] += 1
        return self._store(sequences)

    def _store(self, sequences: Sequence[Encoded]) -> int:
        self.first_row = self.first_row or sequences
        for each in sequences:
            self.longest = max(self.longest, len(each.tokens))
            form = msgspec.json.encode(each.response_format).decode()
            tokens, learn = np.array(each.tokens, np.int32), np.array(each.learn)
            self._batch.append(vars(each) | {"tokens": tokens, "learn": learn, "response_format": form})
        if len(self._batch) >= _BATCH_ROWS:
            self._write_batch()
        self._starts.append(self._starts[-1] + len(sequences))
        self._learned.append(sum(sum(each.learn) for each in sequences))
        return len(self._learned) - 1

    def _write_batch(self) -> None:
        if self._batch:
            self._writer.write_table(pa.Table.from_pylist(self._batch, _ROWS))
            self._batch.clear()

    @property
    def _skip_reason(self) -> str:
        subject = "does not fit" if self.plan.method == "sft" else "a prompt that does not fit"
        return f"has no answer, or {subject} in {self._limit_in_words}."

    @property
    def _limit_in_words(self) -> str:
        key = "train.max_tokens" if self.plan.method == "sft" else "train.verl.grpo.data.max_prompt_length"
        cause = key if self.token_limit == token_limit(self.plan) else "the model's context"
        return f"{self.token_limit} tokens ({cause})"

    def _warnings(self) -> Iterator[str]:
        for source, tallies in self._tallies.items():
            drawn = f"of the {tallies.total()} rows drawn from {source}"
            if tallies["skipped"]:
                yield f"{tallies['skipped']} {drawn} are left out: each {self._skip_reason}"
            if tallies["shortened"]:
                yield f"{tallies['shortened']} {drawn} lose the turns that end past {self._limit_in_words}."

    def end_of_turn_notice(self) -> str | None:
        """What the user of an adapter must know about where its responses end."""
        if not self.plan.lora_rank or not self._answers_in_chat:
            return None
        renderer, chat = self.renderer, any(self._answers_in_chat)
        usual = renderer.end_of_answer(chat)
        taught = renderer.end_of_answer(chat, adapter=self.plan.method == "sft")
        if usual is None or taught is None or usual in renderer.base_stop_tokens:
            return None
        cause = f"the base model does not stop at {renderer.token_text(usual)}, and an adapter cannot change that"
        if taught != usual:
            cause += f". So SFT with LoRA ends each answer with {renderer.token_text(taught)} instead"
        if taught in renderer.base_stop_tokens:
            return f"{cause}."
        return f"{cause}. Outside tf-train, generate with eos_token_id={list(renderer.stop_tokens(chat))}."

    def problems(self) -> pa.Table:
        self._spool.file.seek(0)
        return pq.read_table(pa.PythonFile(self._spool.file, "r"), columns=["problem_id", "question", "reference"])

    def write(self, folder: Path) -> None:
        with atomic.replacing(folder / "rows.parquet") as scratch, scratch.open("wb") as file:
            self._spool.file.seek(0)
            shutil.copyfileobj(self._spool.file, file)
        with atomic.replacing(folder / "order.parquet") as scratch:
            starts, order = np.asarray(self._starts), np.asarray(self.order)
            counts = np.diff(starts)[order]
            drawn = np.repeat(np.arange(len(order)), counts)  # for each sequence, its row's place in the order
            within = np.arange(len(drawn)) - (np.cumsum(counts) - counts)[drawn]
            columns = {
                "row": starts[order][drawn] + within,
                "step": drawn // (self.plan.batch_size + self.plan.anchor_rows),
            }
            weights = {"loss_weight": np.asarray(self.loss_weights)[drawn]} if self.loss_weights else {}
            pq.write_table(pa.table(columns | weights), scratch)


class ScheduledRows:
    """The sequences of a written schedule, by position."""

    def __init__(self, folder: Path) -> None:
        self._rows = pq.read_table(folder / "rows.parquet")
        order = pq.read_table(folder / "order.parquet")
        self._order = order["row"].to_numpy()
        self.steps = order["step"].to_numpy()  # of each, from 0
        self.loss_weights = order["loss_weight"].to_numpy() if "loss_weight" in order.column_names else None
        self.has_anchor = bool(pc.max(pc.binary_length(self._rows["likeliest"])).as_py())

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, position: int) -> Encoded:
        (row,) = self._rows.slice(int(self._order[position]), 1).to_pylist()
        return Encoded(**row | {"response_format": msgspec.json.decode(row["response_format"], type=ResponseFormat)})
