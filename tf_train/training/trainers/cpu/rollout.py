"""Rollouts without vLLM: a transformers copy of the policy inside each trainer process.

It gets its weights by the path that feeds vLLM, and decodes with evaluation's code.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import TokenOutput

from tf_train.engines.hf import onednn, plain
from tf_train.engines.hf.batching import finish
from tf_train.engines.hf.continuous_batch import ContinuousBatch
from tf_train.engines.hf.loading import load_model
from tf_train.engines.hf.packing import can_pack
from tf_train.engines.hf.swapping import SwappableModel
from tf_train.engines.interface import EngineSpec, require_numbers
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.training.verl_config import CPU_ROLLOUT


class TransformersRollout(BaseRollout):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._spec = EngineSpec(CPU_ROLLOUT, Path(self.model_config.local_path), self.config.dtype, gpus=0)
        self._model = load_model(self._spec.base, self._spec.dtype)
        self._version: int | None = None

    async def resume(self, tags: list[str]) -> None:
        """A CPU has no memory to take turns with."""

    async def release(self) -> None:
        """As `resume`."""

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        peft_config: dict[str, Any] | None = None,
        **details: Any,
    ) -> None:
        if peft_config is None:
            self._model.load_state_dict(dict(weights))
        elif details["base_sync_done"]:
            from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

            if not hasattr(self._model, "peft_config"):
                self._model = get_peft_model(self._model, LoraConfig(**peft_config)).eval()
            set_peft_model_state_dict(self._model, dict(weights))
        self._version = details["global_steps"]

    def generate(self, requests: list[tuple[list[int], dict[str, Any]]]) -> list[TokenOutput]:
        """Requests differ only in their prompt and seed."""
        shared = requests[0][1]
        decoding = Decoding(
            shared["max_tokens"],
            shared["temperature"],
            shared["top_p"],
            shared["top_k"],
            tuple(shared["stop_token_ids"]),
        )
        prompts = [Prompt(tokens, sampling["seed"]) for tokens, sampling in requests]
        responses = require_numbers(self._decode(prompts, decoding), "the policy")
        return [
            TokenOutput(
                token_ids=each.tokens,
                log_probs=each.log_probs if shared["logprobs"] else None,
                stop_reason="completed",
                extra_fields=dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"], self._version),
            )
            for each in responses
        ]

    def _decode(self, prompts: list[Prompt], decoding: Decoding) -> list[Generation]:
        model, tokenizer = self._model, self.model_config.tokenizer
        if not can_pack(model, max(len(each.tokens) for each in prompts) + decoding.max_tokens):
            return finish(plain.generate(model, tokenizer, prompts, decoding))
        onednn.adopt(model)
        try:
            batch = ContinuousBatch(SwappableModel(self._spec, model), tokenizer)
            batch.add(0, prompts, decoding, None)
            while not (done := batch.step()):
                pass
            return done[0]
        finally:
            onednn.release(model)


_ROLLOUT_REGISTRY[CPU_ROLLOUT, "async"] = f"{__name__}.{TransformersRollout.__name__}"
