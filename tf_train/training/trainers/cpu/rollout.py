"""Rollouts without vLLM: a transformers copy of the policy inside each trainer process, with no server in between.

It gets its weights by the path that feeds vLLM and a step's requests all at once, and decodes with evaluation's code.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from tf_train.engines.hf import onednn, plain
from tf_train.engines.hf.batching import finish
from tf_train.engines.hf.continuous_batch import ContinuousBatch
from tf_train.engines.hf.loading import load_model
from tf_train.engines.hf.packing import can_pack
from tf_train.engines.hf.swapping import SwappableModel
from tf_train.engines.interface import EngineSpec, require_numbers
from tf_train.prompting.requests import Decoding, Generation, Prompt
from tf_train.training.verl_config import CPU_ROLLOUT

# Only where several processes run VERL's agent loop does one get fewer requests than a step has.
_SECONDS_TO_WAIT_FOR_MORE = 1.0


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


class TransformersReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        # It stays out of `self.servers`, whose members VERL puts to sleep to free their GPU memory.
        self._server_handle = self.workers[0]
        self._server_address = f"{CPU_ROLLOUT}-{self.replica_rank}"


RolloutReplicaRegistry.register(CPU_ROLLOUT, lambda: TransformersReplica)


class BatchingClient:
    """In the place of VERL's client, which makes three of Ray's calls for each rollout."""

    def __init__(self, workers: Sequence[Any], rollouts_a_step: int) -> None:
        self._workers, self._rollouts_a_step = workers, rollouts_a_step
        self._waiting: list[tuple[list[int], dict[str, Any]]] = []
        self._batch: asyncio.Task[list[Any]] | None = None
        self._deadline = 0.0

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        place, self._deadline = len(self._waiting), time.monotonic() + _SECONDS_TO_WAIT_FOR_MORE
        self._waiting.append((prompt_ids, sampling_params))
        self._batch = self._batch or asyncio.create_task(self._run_once_all_have_come())
        return (await self._batch)[place]

    async def _run_once_all_have_come(self) -> list[Any]:
        while len(self._waiting) < self._rollouts_a_step and time.monotonic() < self._deadline:
            await asyncio.sleep(0.01)
        requests, self._waiting, self._batch = self._waiting, [], None
        size = math.ceil(len(requests) / len(self._workers))
        shares = zip(self._workers, range(0, len(requests), size), strict=False)
        calls = (worker.roll_out.remote(requests[start : start + size]) for worker, start in shares)
        return list(chain.from_iterable(await asyncio.gather(*calls)))
