"""What each special path of the transformers engine gains: the same work with it and without it, in one process.

python benchmarks/engine_paths.py [MODEL]

The tokens are random, and no response ends early. Each side runs twice, in turns, and its better time counts.
"""

import gc
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from trajectories import as_checkpoint, make_checkpoints

from tf_train.checkpoints.base_model import folder_without_download
from tf_train.engines.hf import cache, engine, onednn, pages, prefix_tree, swapping
from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.prompting.requests import Continuation, Decoding, Passage, Prompt
from tf_train.runtime.machine import KEEP_FREED_MEMORY

Job = tuple[Path, list[Any], Decoding | None]
CHANCE = random.Random(0)


def text(length: int) -> list[int]:
    return [CHANCE.randrange(100, 5000) for _ in range(length)]


def samples(prompts: int, each: int, start: list[int], length: int = 40) -> list[Prompt]:
    return [Prompt(own, seed) for own in (start + text(length) for _ in range(prompts)) for seed in range(each)]


def choices(questions: int, start: list[int]) -> list[Continuation]:
    return [Continuation(own, text(6)) for own in (start + text(40) for _ in range(questions)) for _ in range(4)]


def cases(base: Path, adapters: list[Path], full: list[Path]) -> Iterator[tuple[str, list[Job], Callable[[], Any]]]:
    """A path, work that it is meant for, and a patch that turns it off."""
    short, long, examples, patch = Decoding(8, 0.6), Decoding(16, 0.6), text(250), mock.patch.object

    add = cache.Cache.add

    def apart(own: cache.Cache, prompts: list[cache.CachedPrompt]) -> torch.Tensor:
        logits = add(own, prompts)
        own.rows[-len(prompts) :] = [pages.Row(row.slot) for row in own.rows[-len(prompts) :]]
        return logits

    can_serve = engine.TransformersEngine._can_serve

    def unpacked() -> AbstractContextManager[Any]:
        return patch(engine, "can_pack", lambda *_: False)

    def in_turn() -> AbstractContextManager[Any]:
        return patch(engine.TransformersEngine, "_can_serve", lambda own, job: not own._batch and can_serve(own, job))

    def forgetting() -> AbstractContextManager[Any]:
        return patch(swapping.SwappableModel, "cached_prefix", lambda *_: prefix_tree.CachedPrefix())

    yield "Choices share their question", [(base, choices(8, []), None)], unpacked
    yield (
        "Texts share their start",
        [(base, [Passage(examples[:40] + text(20), text(40)) for _ in range(12)], None)],
        unpacked,
    )
    yield "Samples share their prompt", [(base, samples(4, 8, []), long)], unpacked
    alike = [(base, samples(4, 16, []), Decoding(8, 0.2))]
    yield "Samples are one row until they differ", alike, lambda: patch(cache.Cache, "add", apart)
    yield "A start of 250 tokens is kept: choices", [(base, choices(8, examples), None) for _ in range(2)], forgetting
    yield "The same: generation", [(base, samples(8, 1, examples), Decoding(2)) for _ in range(3)], forgetting
    yield "Four adapters of 8 rows share a batch", [(each, samples(1, 8, []), long) for each in adapters], in_turn
    yield "The same, of 64 rows", [(each, samples(2, 32, []), short) for each in adapters], in_turn
    if not torch.cuda.is_available():
        yield "oneDNN", [(base, choices(12, []), None)], lambda: patch(onednn, "adopt", lambda *_, **__: None)
        yield (
            "Its reordered weights",
            [(base, samples(1, 8, []), long)],
            lambda: patch(onednn, "_MOST_BYTES_REORDERED", 0),
        )
        merging = lambda: patch(onednn, "can_merge", lambda _: False)  # noqa: E731
        yield "An adapter is merged: choices", [(adapters[0], choices(64, []), None) for _ in range(3)], merging
    in_place = lambda: patch(swapping.SwappableModel, "_copy_in", lambda *_: False)  # noqa: E731
    yield "Full weights are copied in place", [(each, choices(1, []), None) for each in full], in_place


def seconds(base: Path, jobs: list[Job]) -> float:
    gpus = int(torch.cuda.is_available())
    running = EngineSpec("transformers", base, "bfloat16" if gpus else "float32", gpus).start()

    def run(jobs: list[Job]) -> None:
        for key, (folder, requests, decoding) in enumerate(jobs):
            running.submit(EngineJob(key, as_checkpoint(folder), requests, decoding))
        while running.busy:
            running.step()

    run([(base, [Continuation([1], [2])], None)])
    gc.collect()
    started = time.perf_counter()
    run(jobs)
    return time.perf_counter() - started


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    base = folder_without_download(model)
    with tempfile.TemporaryDirectory() as scratch:
        adapters = make_checkpoints(model, Path(scratch, "adapters"), 4, False, "float32")
        full = make_checkpoints(model, Path(scratch, "full"), 2, True, "bfloat16")
        for name, jobs, turned_off in cases(base, adapters, full):
            times: dict[Any, list[float]] = {nullcontext: [], turned_off: []}
            for side in [*times] * 2:
                with side():
                    times[side].append(seconds(base, jobs))
            ours, plain = map(min, times.values())
            print(f"{name}: {ours:.1f} s, and {plain:.1f} s without, a gain of {plain / ours:.2f}", flush=True)


if __name__ == "__main__":
    if os.environ | KEEP_FREED_MEMORY != dict(os.environ):  # as in a worker. They are read when a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_FREED_MEMORY)
    main(*sys.argv[1:])
