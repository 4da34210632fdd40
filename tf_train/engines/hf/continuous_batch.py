"""A batch of responses in progress, in which a new one starts as soon as another ends."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tf_train.engines.hf.batching import is_out_of_memory
from tf_train.engines.hf.cache import Cache, CachedPrompt
from tf_train.engines.hf.mixed_lora import Lora
from tf_train.engines.hf.pages import PAGE_TOKENS
from tf_train.engines.hf.prefix_tree import TOKENS_PER_PASS
from tf_train.engines.hf.swapping import SwappableModel
from tf_train.engines.hf.token_sampling import Draft, extend
from tf_train.prompting.requests import Decoding, Generation, Prompt, shared_prefix_length

_MOST_ROWS = 512
_CACHE_BYTES_ON_A_CPU = 2 << 30
_FULL_FOR_NEW_ROWS = 0.75  # of the cache. The rest is for those in it to grow


@dataclass(frozen=True)
class _Request:
    job: int
    number: int
    prompt: Prompt
    decoding: Decoding
    cached: CachedPrompt


class ContinuousBatch:
    def __init__(self, held: SwappableModel, tokenizer: Any) -> None:
        self._held, self._tokenizer, self._cache = held, tokenizer, Cache(held, page_tokens=1)
        self._most_rows, self._most_tokens = _MOST_ROWS, _tokens_that_fit(held.model)
        self.waiting: deque[_Request] = deque()
        self._running: list[tuple[_Request, Draft]] = []  # oldest first
        self._replies: dict[int, list[Any]] = {}
        self._newest = CachedPrompt(None, ())  # the last to have joined

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    @property
    def adapters(self) -> int:
        return len({prompt.lora for prompt in self._cache.slots} - {None})

    def add(self, job: int, prompts: Sequence[Prompt], decoding: Decoding, lora: Lora | None) -> None:
        # Pages that no response can fill would only take room, in the memory and in the processor's cache.
        if (page := min(PAGE_TOKENS[self._held.model.device.type], decoding.max_tokens)) > self._cache.pages.tokens:
            self._start_again(page)
        self._replies[job] = [None] * len(prompts)
        self.waiting += (
            _Request(job, n, each, decoding, CachedPrompt(lora, tuple(each.tokens))) for n, each in enumerate(prompts)
        )

    @torch.inference_mode()
    def step(self) -> dict[int, list[Generation]]:
        """One more token for every response. Returns the jobs that are complete."""
        try:
            self._write()
            self._cache.keep(going := [row for row, (_, draft) in enumerate(self._running) if not draft.ended])
        except RuntimeError as error:
            if len(self._running) == 1 or not is_out_of_memory(error):
                raise
            self._most_rows = len(self._running) // 2
            self._start_again(self._cache.pages.tokens)
            return {}
        ended = [(request, draft) for request, draft in self._running if draft.ended]
        self._running = [self._running[row] for row in going]
        for request, draft in ended:
            self._replies[request.job][request.number] = draft.finish()
        return {job: self._replies.pop(job) for job in {each.job for each, _ in ended} if all(self._replies[job])}

    def _start_again(self, page_tokens: int) -> None:
        """Put the running responses back in the queue. Their seeds will give the same tokens."""
        self.waiting.extendleft(request for request, _ in reversed(self._running))
        self._running, self._cache = [], Cache(self._held, page_tokens)

    def _write(self) -> None:
        self._put_back_what_does_not_fit()
        logits = [self._cache.advance([draft.tokens[-1] for _, draft in self._running])] if self._running else []
        if joining := self._admit():
            self._running += [(each, Draft(each.prompt, self._tokenizer, each.decoding)) for each in joining]
            logits.append(self._cache.add([each.cached for each in joining]))
        extend([draft for _, draft in self._running], torch.cat(logits) if logits[1:] else logits[0])

    def _put_back_what_does_not_fit(self) -> None:
        """The newest have the least to lose. They start again from their seeds."""
        cache, pages = self._cache, self._cache.pages
        while (
            len(cache.rows) > 1 and pages.needed(cache.rows) * pages.tokens + _padded(cache.slots) > self._most_tokens
        ):
            self.waiting.appendleft(self._running.pop()[0])
            cache.keep(range(len(self._running)))

    def _admit(self) -> list[_Request]:
        """Up to about one pass's worth of new prompts. Few responses reach max_tokens, so no room is held for it."""
        joining: list[_Request] = []
        if not self.waiting:
            return joining
        prompts, pages, unread = set(self._cache.slots), self._cache.pages, 0
        longest, taken = max((len(each.tokens) for each in prompts), default=0), pages.needed(self._cache.rows)
        slots = max(self._cache.slots.values(), default=-1) + 1  # free ones below the last in use take room too
        while self.waiting:
            prompt, rows = self.waiting[0].cached, len(self._running) + len(joining) + 1
            new, longest = prompt not in prompts, max(longest, len(prompt.tokens))
            cached = (taken + len(joining) + 1) * pages.tokens + max(slots, len(prompts) + new) * longest
            full = rows > self._most_rows or cached > _FULL_FOR_NEW_ROWS * self._most_tokens
            if rows > 1 and (full or (new and unread >= TOKENS_PER_PASS[self._held.model.device.type])):
                break
            prompts.add(prompt)
            before = self._newest.tokens if self._newest.lora is prompt.lora else ()
            unread += new * (len(prompt.tokens) - shared_prefix_length(before, prompt.tokens))
            self._newest = prompt
            joining.append(self.waiting.popleft())
        return joining


def _padded(prompts: Collection[CachedPrompt]) -> int:
    return len(prompts) * max(len(each.tokens) for each in prompts)


def _tokens_that_fit(model: Any) -> int:
    config, heads = model.config, model.config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * size
    each = width * (torch.float32.itemsize + model.dtype.itemsize)  # a key and a value
    if model.device.type == "cpu":
        return _CACHE_BYTES_ON_A_CPU // each
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    free = min(torch.cuda.get_device_properties(d).total_memory - torch.cuda.memory_allocated(d) for d in devices)
    return int(0.6 * free) * len(devices) // each
