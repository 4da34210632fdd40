"""Scoring and generation in padded batches, through the model's own attention. It suits any architecture."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tf_train.engines.hf.batching import Work, longest_first, right_padded
from tf_train.engines.hf.token_sampling import Draft, extend
from tf_train.prompting.requests import Continuation, Decoding, Generation, Prompt

_SCORED_TOKENS = {"cpu": 1024, "cuda": 16_384}
_CACHED_TOKENS = {"cpu": 24_576, "cuda": 131_072}


def score(model: Any, continuations: Sequence[Continuation]) -> Work[list[float]]:
    budget = _SCORED_TOKENS[model.device.type]
    return longest_first(continuations, lambda each: len(each.read), budget, partial(_score_batch, model))


def generate(model: Any, tokenizer: Any, prompts: Sequence[Prompt], decoding: Decoding) -> Work[list[Generation]]:
    budget, run = _CACHED_TOKENS[model.device.type], partial(_generate_batch, model, tokenizer, decoding)
    return longest_first(prompts, lambda each: len(each.tokens) + decoding.max_tokens, budget, run)


@torch.inference_mode()
def _score_batch(model: Any, batch: list[Continuation]) -> Work[list[float]]:
    yield
    padded = right_padded([each.read for each in batch], model.device)
    width = padded.shape[1]
    kept = width - min(len(each.context) for each in batch) + 1
    logits = model(input_ids=padded, use_cache=False, logits_to_keep=kept).logits
    sums = []
    for row, each in zip(logits, batch, strict=True):
        start = len(each.context) - 1 - (width - len(row))
        log_probs = row[start : start + len(each.tokens)].float().log_softmax(-1)
        sums.append(log_probs.gather(1, torch.tensor(each.tokens, device=row.device)[:, None]).sum())
    return torch.stack(sums).tolist()


@torch.inference_mode()
def _generate_batch(model: Any, tokenizer: Any, decoding: Decoding, prompts: list[Prompt]) -> Work[list[Generation]]:
    device, width = model.device, max(len(prompt.tokens) for prompt in prompts)
    tokens = torch.tensor([[0] * (width - len(p.tokens)) + p.tokens for p in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p.tokens)) + [1] * len(p.tokens) for p in prompts], device=device)
    positions, cache = (mask.cumsum(-1) - 1).clamp(min=0), None
    running = drafts = [Draft(prompt, tokenizer, decoding) for prompt in prompts]
    while True:
        yield
        output = model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        extend(running, output.logits[:, -1].to(device))
        if not (going := [n for n, draft in enumerate(running) if not draft.ended]):
            return [draft.finish() for draft in drafts]
        cache = output.past_key_values
        if len(going) < len(running):
            rows = torch.tensor(going, device=device)
            cache.reorder_cache(rows)
            running, mask, positions = [running[n] for n in going], mask[rows], positions[rows]
        tokens = torch.tensor([draft.tokens[-1:] for draft in running], device=device)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        positions = positions[:, -1:] + 1
