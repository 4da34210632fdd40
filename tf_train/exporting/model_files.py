"""Write a checkpoint's weights, tokenizer and stop tokens, and check the result against the checkpoint.

One float32 model is in memory at a time. All predictions are computed in float32, so they differ by the weights alone.
"""

import gc
import math
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from tf_train.checkpoints.tokenizer_files import chat_template, write_generation_config
from tf_train.checkpoints.weights import PROCESSOR_FILES, stored_dtype
from tf_train.data.json_file import read_json
from tf_train.engines.hf.adapters import merged, tie_if_equal
from tf_train.engines.hf.loading import load_model
from tf_train.errors import RunError, UserError
from tf_train.exporting import merging
from tf_train.exporting.destination import TOLERANCE, WrittenModel, describe_distance, tolerated_distance
from tf_train.exporting.source import ExportSource
from tf_train.prompting.renderer import Renderer, declared_stop_tokens

# Past this share of the fine-tune's effect, a dtype has rounded the fine-tune away, even if the user asked for it.
_ROUNDED_AWAY = 0.5
_LICENCE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*")
_EXCHANGES = [
    ("What is 17 + 25?", "17 + 25 = 42, so the answer is 42."),
    ("My order has not arrived. What can I do?", "I am sorry to hear that. Please send the order number to the shop."),
    ("Write a Python function that doubles a number.", "def double(x):\n    return 2 * x"),
]
_PASSAGE = "The river rises in the hills north of the town, and reaches the sea after 120 kilometres."


def probe_tokens(renderer: Renderer, vocabulary: int) -> list[list[int]]:
    """Without tokens from `vocabulary` on, which the base model could not read."""
    texts = [_PASSAGE]
    for question, answer in _EXCHANGES:
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        has_template = renderer.tokenizer.chat_template
        texts.append(renderer.chat_text(turns, open_turn=False) if has_template else f"{question}\n{answer}")
    return [[each for each in renderer.encode(text) if each < vocabulary][: renderer.context_length] for text in texts]


@dataclass(frozen=True)
class Predictions:
    roots: torch.Tensor  # of each next token's probability, by position

    @classmethod
    def of(cls, model: Any, probes: list[list[int]]) -> "Predictions":
        with torch.no_grad():
            logits = [model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0] for tokens in probes]
        return cls(torch.cat([each.double().softmax(-1).sqrt().float() for each in logits]))

    @property
    def are_numbers(self) -> bool:
        return bool(self.roots.isfinite().all())

    def distance(self, other: "Predictions") -> float:
        """Hellinger's, from 0 to 1, as a root mean square. Unlike a KL, it doubles when a small update does."""
        width = max(self.roots.shape[1], other.roots.shape[1])
        ours, theirs = (pad(each.roots, (0, width - each.roots.shape[1])) for each in (self, other))
        return math.sqrt((ours - theirs).square().sum(1).mean().item() / 2)


@dataclass(frozen=True)
class _Reference:
    """What the checkpoint predicts, and how far that is from its base model, where that was measured."""

    name: str
    predictions: Predictions
    effect: float | None

    def require_close(self, found: Predictions, expected: Predictions, what: str) -> None:
        distance = found.distance(expected)
        if not distance <= tolerated_distance(self.effect):
            raise RunError(
                f"{what} does not predict what {self.name} does: it is off by "
                f"{describe_distance(distance, self.effect)}. Nothing was exported, and the checkpoint is intact."
            )

    def require_kept(self, rounded: Predictions, dtype: str) -> None:
        if not rounded.are_numbers:
            raise UserError(f"export.dtype={dtype} cannot hold the weights of {self.name}. Leave export.dtype out.")
        distance = rounded.distance(self.predictions)
        if self.effect and distance > _ROUNDED_AWAY * self.effect:
            raise UserError(
                f"export.dtype={dtype} would round the fine-tune away: it moves the predictions of {self.name} by "
                f"{describe_distance(distance, self.effect)}. Leave export.dtype out, to keep it in float32."
            )


def write_model(source: ExportSource, folder: Path, asked: str | None) -> WrittenModel:
    renderer = _renderer(source)
    config = read_json(source.model.prompting / "config.json")
    probes = probe_tokens(renderer, (config.get("text_config") or config).get("vocab_size") or len(renderer.tokenizer))
    model, reference, exact = (_load_merged if source.checkpoint.adapter else _load_full)(source, probes)
    source.checkpoint.check_unchanged()

    @cache
    def rounded_to(dtype: str) -> Predictions:
        with merging.as_if_rounded(model, dtype):
            return Predictions.of(model, probes)

    own = stored_dtype(source.model_folder)
    dtype = asked or own
    is_rounded = dtype != "float32" and (source.checkpoint.adapter or dtype != own)
    if is_rounded and asked:
        if source.checkpoint.kind == "blend":  # the card states its share of the update
            merging.round_keeping_update(model, dtype)
        reference.require_kept(rounded_to(dtype), dtype)
    elif is_rounded and not rounded_to(dtype).distance(exact) <= TOLERANCE * (reference.effect or 0):
        dtype, is_rounded = "float32", False
    expected = rounded_to(dtype) if is_rounded else exact
    bfloat16_distance = rounded_to("bfloat16").distance(exact) if dtype == "float32" else None
    merging.save(model, folder, dtype, exactly=not is_rounded)
    model = None  # to make room for the written one
    gc.collect()

    _write_small_files(source, renderer, folder)
    _check_tokenizer(renderer, folder)
    written = Predictions.of(merging.load_whole(folder, "the export"), probes)
    reference.require_close(written, expected, "the written model")
    return WrittenModel(
        dtype=dtype,
        stop_tokens=[renderer.token_text(token) or str(token) for token in declared_stop_tokens(folder)],
        checked_tokens=sum(map(len, probes)),
        distance=written.distance(reference.predictions),
        effect=reference.effect,
        bfloat16_distance=bfloat16_distance,
    )


def _renderer(source: ExportSource) -> Renderer:
    renderer = Renderer(source.model_folder, source.tokenizer_folder)
    if source.template != chat_template(source.tokenizer_folder):
        template = source.template  # tokenizer_config.json holds several as a list, and a tokenizer as a dict
        named = {each["name"]: each["template"] for each in template} if isinstance(template, list) else None
        renderer.tokenizer.chat_template = named or template
    return renderer


def _load_merged(source: ExportSource, probes: list[list[int]]) -> tuple[Any, _Reference, Predictions]:
    model = merging.load_whole(source.model_folder, str(source.model_folder))
    base = Predictions.of(model, probes)
    adapted = merging.with_adapter(model, source.model_folder, source.checkpoint)
    reference = _reference(source, Predictions.of(adapted, probes), base)
    model = merged(adapted, reference.name)
    exact = Predictions.of(model, probes)
    reference.require_close(exact, reference.predictions, "the merged model")
    return model, reference, exact


def _load_full(source: ExportSource, probes: list[list[int]]) -> tuple[Any, _Reference, Predictions]:
    base = None
    if source.base and source.checkpoint.step:
        base = Predictions.of(load_model(source.base.folder, "float32", name=source.base.name), probes)
        gc.collect()
    model = merging.load_whole(source.model_folder, source.checkpoint.name)
    reference = _reference(source, Predictions.of(model, probes), base)
    tie_if_equal(model, model.config)
    return model, reference, reference.predictions


def _reference(source: ExportSource, predictions: Predictions, base: Predictions | None) -> _Reference:
    name = source.checkpoint.name
    if not predictions.are_numbers:
        raise UserError(
            f"{name} predicts values that are not numbers, as after training diverged. Export another step."
        )
    return _Reference(name, predictions, predictions.distance(base) if base else None)


def _write_small_files(source: ExportSource, renderer: Renderer, folder: Path) -> None:
    renderer.tokenizer.save_pretrained(folder)
    origins = [source.model_folder, source.own_files, source.model.prompting]
    write_generation_config(folder, origins, renderer.stop_tokens(chat=True))
    for origin in reversed(origins):  # vLLM serves no vision model without its processor
        for path in (path for name in (*PROCESSOR_FILES, *_LICENCE_FILES) for path in origin.glob(name)):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)


def _check_tokenizer(expected: Renderer, folder: Path) -> None:
    written, size = Renderer(folder), len(expected.tokenizer)
    if written.vocabulary != expected.vocabulary or probe_tokens(written, size) != probe_tokens(expected, size):
        raise RunError("the written tokenizer does not give the checkpoint's tokens. Nothing was exported.")
