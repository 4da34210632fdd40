"""The engine that runs anywhere: transformers and PEFT."""

from collections.abc import Sequence

import torch
from transformers import AutoTokenizer

from tf_train.engines import decoding as decoder
from tf_train.engines.batching import in_batches
from tf_train.engines.interface import Continuation, Decoding, EngineSpec, Generation, Prompt
from tf_train.engines.swapping import SwappableModel
from tf_train.trajectory.checkpoint import Checkpoint

_SCORED_TOKENS = {"cpu": 1024, "cuda": 16_384}


class TransformersEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._base = spec.base
        self._tokenizer = AutoTokenizer.from_pretrained(spec.base, trust_remote_code=False)
        self._held = SwappableModel(spec.dtype, spec.gpus)

    def switch(self, checkpoint: Checkpoint) -> None:
        if checkpoint.adapter:
            self._held.use_adapter(self._base, checkpoint.folder)
        elif checkpoint.folder == self._base:
            self._held.use_weights(self._base)
        else:
            self._held.use_weights(checkpoint.folder, checkpoint.weights)

    def score(self, continuations: Sequence[Continuation]) -> list[float]:
        budget = _SCORED_TOKENS[self._held.model.device.type]
        return in_batches(continuations, lambda c: len(c.context) + len(c.tokens), budget, self._score_batch)

    def generate(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Generation]:
        return decoder.generate(self._held.model, self._tokenizer, prompts, decoding)

    @torch.inference_mode()
    def _score_batch(self, batch: list[Continuation]) -> list[float]:
        model = self._held.model
        inputs = [(each.context + each.tokens)[:-1] for each in batch]
        width = max(map(len, inputs))
        # Padding on the right needs no mask: no real token looks ahead at it.
        padded = torch.tensor([row + [0] * (width - len(row)) for row in inputs], device=model.device)
        kept = width - min(len(each.context) for each in batch) + 1
        logits = model(input_ids=padded, use_cache=False, logits_to_keep=kept).logits
        sums = []
        for row, each in zip(logits, batch, strict=True):
            start = len(each.context) - 1 - (width - len(row))
            log_probs = row[start : start + len(each.tokens)].float().log_softmax(-1)
            sums.append(log_probs.gather(1, torch.tensor(each.tokens, device=row.device)[:, None]).sum())
        scores = torch.stack(sums)
        decoder.require_numbers(scores)
        return scores.tolist()
