"""Batched generation from a transformers model, with a random stream for each prompt.

`model.generate` draws a whole batch from one stream, so a sample would depend on its neighbours. It also
applies the model's generation_config.json.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tf_train.engines.batching import in_batches
from tf_train.engines.interface import Decoding, Generation, Prompt, up_to_stop

_CACHED_TOKENS = {"cpu": 24_576, "cuda": 131_072}


def generate(model: Any, tokenizer: Any, prompts: Sequence[Prompt], decoding: Decoding) -> list[Generation]:
    return in_batches(
        prompts,
        lambda prompt: len(prompt.tokens) + decoding.max_tokens,
        _CACHED_TOKENS[model.device.type],
        lambda batch: _generate_batch(model, tokenizer, batch, decoding),
    )


def require_numbers(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise FloatingPointError("the model's output is not a number: its weights diverged, or its dtype overflows")


class _Draft:
    """A response while it is being written."""

    def __init__(self, prompt: Prompt, tokenizer: Any, decoding: Decoding, device: torch.device) -> None:
        self.random = torch.Generator(device).manual_seed(prompt.seed)
        self._tokenizer, self._decoding = tokenizer, decoding
        self._tokens: list[int] = []
        self._log_probs: list[float] = []
        self._stopped = False
        # Every token has a byte or more, so a stop text lies within this many of the newest tokens.
        self._tail = max((len(text.encode()) for text in decoding.stop_texts), default=0) + 1

    def add(self, token: int, log_prob: float) -> bool:
        """Take the next token, and say whether the response goes on."""
        self._tokens.append(token)
        self._log_probs.append(log_prob)
        tail = self._tokenizer.decode(self._tokens[-self._tail :]) if self._decoding.stop_texts else ""
        self._stopped = token in self._decoding.stop_tokens or any(t in tail for t in self._decoding.stop_texts)
        return not self._stopped and len(self._tokens) < self._decoding.max_tokens

    def finish(self) -> Generation:
        spoken = [token for token in self._tokens if token not in self._decoding.stop_tokens]
        text = up_to_stop(self._tokenizer.decode(spoken, skip_special_tokens=True), self._decoding.stop_texts)
        return Generation(text, self._tokens, self._log_probs, cut_off=not self._stopped)


@torch.inference_mode()
def _generate_batch(model: Any, tokenizer: Any, prompts: list[Prompt], decoding: Decoding) -> list[Generation]:
    device, width = model.device, max(len(prompt.tokens) for prompt in prompts)
    tokens = torch.tensor([[0] * (width - len(p.tokens)) + p.tokens for p in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p.tokens)) + [1] * len(p.tokens) for p in prompts], device=device)
    positions, cache = (mask.cumsum(-1) - 1).clamp(min=0), None
    running = drafts = [_Draft(prompt, tokenizer, decoding, device) for prompt in prompts]
    while True:
        output = model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        log_probs = (output.logits[:, -1].to(device).float() / (decoding.temperature or 1.0)).log_softmax(-1)
        tokens = _draw(log_probs, [draft.random for draft in running], decoding)[:, None]
        chosen = log_probs.gather(1, tokens)
        require_numbers(chosen)
        news = zip(running, tokens[:, 0].tolist(), chosen[:, 0].tolist(), strict=True)
        going = [n for n, (draft, token, log_prob) in enumerate(news) if draft.add(token, log_prob)]
        if not going:
            return [draft.finish() for draft in drafts]
        cache = output.past_key_values
        if len(going) < len(running):
            rows = torch.tensor(going, device=device)
            cache.reorder_cache(rows)
            running, tokens, mask, positions = (
                [running[n] for n in going],
                tokens[rows],
                mask[rows],
                positions[rows],
            )
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        positions = positions[:, -1:] + 1


def _draw(log_probs: torch.Tensor, streams: list[torch.Generator], decoding: Decoding) -> torch.Tensor:
    if not decoding.temperature:
        return log_probs.argmax(-1)
    probs = log_probs.exp()
    if 0 < decoding.top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(decoding.top_k).values[:, -1:])
        probs = probs / probs.sum(-1, keepdim=True)
    if decoding.top_p < 1:
        ranked = probs.sort(descending=True).values
        last_kept = (ranked.cumsum(-1) < decoding.top_p).sum(-1, keepdim=True).clamp(max=probs.shape[-1] - 1)
        probs = probs * (probs >= ranked.gather(1, last_kept))
    # A race between exponential clocks is an exact draw. Unlike a walk along the cumulative sum, it picks the
    # same token when another batch shape moves the probabilities in their last digits.
    clocks = torch.empty_like(probs)
    for row, stream in zip(clocks, streams, strict=True):
        row.exponential_(generator=stream)
    return (probs / clocks.clamp(min=1e-30)).argmax(-1)
