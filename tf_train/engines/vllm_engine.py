"""vLLM, started once. Adapters share a batch over one base, and full weights are reloaded in place."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from inspect import signature
from itertools import count
from pathlib import Path
from typing import Any

# In this process, so that the GPU is free again whenever the worker dies, and so that we can see vLLM's queue.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# vLLM counts the token that it predicts, and never reads, against the model's context.
os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"

import vllm
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.transformers_utils.config import get_config

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.transformers_faults import mend_transformers
from tf_train.checkpoints.weights import ADAPTER_CONFIG, tensor_shapes
from tf_train.data.json_file import read_json
from tf_train.engines.added_tokens import EngineTokenizer
from tf_train.engines.compatibility import check_adapter_fits, check_complete
from tf_train.engines.hf.loading import architecture, is_known, restore_config_class, unknown_kind
from tf_train.engines.interface import ADAPTERS_PER_BATCH, EngineJob, EngineSpec, NeedsNewProcess
from tf_train.engines.vllm_limits import RANKS, adapter_obstacle, vllm_adapts
from tf_train.engines.vllm_options import WITHOUT_SHORTCUTS, device_options
from tf_train.engines.vllm_requests import MOST_LAST_TOKENS, Replies, VllmRequest, generation_requests, scoring_requests
from tf_train.engines.vllm_worker import CHECKED_FORMAT, WorkerExtension
from tf_train.errors import UserError, first_line
from tf_train.runtime.environment import prepare_process

_WAY_OUT = "Set eval.engine=transformers."
# Without it, newer versions never read the prefix cache for a request that scores its prompt. Older ones always do.
_UNSUPPORTED_SETTINGS = {"prompt_logprob_start"} - signature(SamplingParams).parameters.keys()


@dataclass
class _RunningJob:
    job: EngineJob
    adapter: LoRARequest | None
    replies: Replies = field(default_factory=dict)


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        prepare_process()
        mend_transformers()
        self._spec = spec
        self._tokens = EngineTokenizer(spec)
        self._tokenizer = self._tokens.tokenizer
        self._llm: Any = None  # started by the first job, whose checkpoint says what to load
        self._options = {**spec.options, **({} if spec.shortcuts else WITHOUT_SHORTCUTS)}
        self._is_incomplete = False  # it started on weights that lack a tensor
        self._rank = 0
        self._layout: object = None
        self._weights: str | None = None
        self._adapters: dict[str, LoRARequest] = {}
        self._requests: dict[str, tuple[_RunningJob, VllmRequest]] = {}
        self._request_numbers = count()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def has_room(self) -> bool:
        if not self.busy:
            return True
        # vLLM's public count of unfinished requests includes those that are running.
        waiting = self._llm.llm_engine.engine_core.engine_core.scheduler.get_request_counts()[1]
        # One more adapter would push a running one out of the GPU.
        served = {running.job.checkpoint.weights for running, _ in self._requests.values()}
        return not waiting and len(served) < self._options.get("max_loras", ADAPTERS_PER_BATCH) + (not self._rank)

    def submit(self, job: EngineJob) -> None:
        job = self._tokens.spell_out_added_tokens(job)
        running = _RunningJob(job, self._serve(job.checkpoint))
        if job.decoding:
            self._add(running, generation_requests(job.requests, job.decoding, self._tokenizer, running.replies))
        else:
            cache = self._llm.llm_engine.vllm_config.cache_config
            block_size = cache.block_size if cache.enable_prefix_caching else None
            self._add(running, scoring_requests(job.requests, block_size, running.replies))

    def step(self) -> dict[int, list[Any]]:
        done = {}
        for output in self._llm.llm_engine.step():
            running, request = self._requests.pop(output.request_id)
            if (reason := output.outputs[0].finish_reason) not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with '{reason}'")
            self._add(running, request.read(output))
            if len(running.replies) == len(running.job.requests):
                done[running.job.key] = [reply for _, reply in sorted(running.replies.items())]
        return done

    def _add(self, running: _RunningJob, requests: Iterable[VllmRequest]) -> None:
        engine = self._llm.llm_engine
        for request in requests:
            name, prompt = f"{running.job.key}-{next(self._request_numbers)}", {"prompt_token_ids": request.tokens}
            known = {key: value for key, value in request.settings.items() if key not in _UNSUPPORTED_SETTINGS}
            # No other request has these settings, so vLLM need not copy them.
            settings = SamplingParams(
                **known, output_kind=RequestOutputKind.FINAL_ONLY, flat_logprobs=True, skip_clone=True
            )
            inner_name = engine.add_request(name, prompt, settings, lora_request=running.adapter)
            # With stop texts, vLLM would decode each token a second time, only to label its log-probability.
            engine.output_processor.request_states[inner_name].logprobs_processor.tokenizer = None
            self._requests[name] = running, request

    def _serve(self, checkpoint: Checkpoint) -> LoRARequest | None:
        if self._is_incomplete:
            raise NeedsNewProcess
        if checkpoint.adapter:
            return self._adapters.get(checkpoint.weights) or self._add_adapter(checkpoint)
        is_base = checkpoint.folder == self._spec.base
        if self._weights == checkpoint.weights or (self._rank and is_base):
            return None
        layout = architecture(checkpoint.folder), check_complete(checkpoint.folder, self._spec.base, checkpoint.name)
        if self._llm is None:
            self._start(checkpoint, self._spec.adapter_rank if is_base and vllm_adapts(checkpoint.folder) else 0)
        elif self._rank or layout != self._layout:
            raise NeedsNewProcess  # a reload fails once layers are wrapped for adapters, and ignores the config
        else:
            assert not self.busy, "other weights are in use"
            self._weights = None
            self._llm.collective_rpc("reload_and_keep_constants", args=(str(checkpoint.folder),))
            if not self._llm.reset_prefix_cache():
                raise NeedsNewProcess
        checkpoint.check_unchanged()
        self._weights, self._layout = checkpoint.weights, layout
        return None

    def _add_adapter(self, checkpoint: Checkpoint) -> LoRARequest:
        name = checkpoint.name
        check_adapter_fits(self._spec.base, checkpoint.folder, name)
        config = read_json(checkpoint.folder / ADAPTER_CONFIG)
        if obstacle := adapter_obstacle(self._spec.base, config, tensor_shapes(checkpoint.folder)):
            raise UserError(f"{name}: {obstacle}. {_WAY_OUT}")
        if self._spec.gpus and self._spec.dtype == "float32":
            raise UserError(f"{name}: on GPUs, vLLM applies adapters only in 16 bits. {_WAY_OUT}")
        if self._llm is None:
            check_complete(self._spec.base, self._spec.base, str(self._spec.base))
            self._start(checkpoint, max(self._spec.adapter_rank, checkpoint.rank))
        if checkpoint.rank > self._rank:
            raise NeedsNewProcess
        # vLLM caches an adapter's weights by its number, and its prompts by its name. Both come from the content.
        request = LoRARequest(checkpoint.weights, int(checkpoint.weights, 16) % (2**31 - 1) + 1, str(checkpoint.folder))
        if any(each.lora_int_id == request.lora_int_id for each in self._adapters.values()):
            raise NeedsNewProcess
        try:
            self._llm.llm_engine.add_lora(request)  # within a step, the same error would end the engine
        except (ValueError, RuntimeError) as error:
            raise UserError(f"{name}: vLLM refuses this adapter: {first_line(error)}. {_WAY_OUT}") from None
        if unused := self._llm.collective_rpc("finish_adding_adapter", args=(request.lora_int_id,))[0]:
            raise UserError(f"{name}: vLLM would ignore {len(unused)} of its modules (first: {unused[0]}). {_WAY_OUT}")
        checkpoint.check_unchanged()
        return self._adapters.setdefault(checkpoint.weights, request)

    def _start(self, checkpoint: Checkpoint, rank: int) -> None:
        spec, options = self._spec, device_options(bool(self._spec.gpus), adapters=rank > 0)
        folder, name = (spec.base, str(spec.base)) if checkpoint.adapter else (checkpoint.folder, checkpoint.name)
        if not is_known(folder):
            _check_vllm_knows(folder)
        if rank:
            self._rank = next((each for each in RANKS if each >= rank), RANKS[-1])
            options |= {"enable_lora": True, "max_lora_rank": self._rank, "max_loras": ADAPTERS_PER_BATCH}
        self._llm = LLM(
            model=str(folder),
            tokenizer=str(spec.tokenizer or spec.base),
            dtype=spec.dtype,
            max_model_len=spec.longest,
            max_logprobs=MOST_LAST_TOKENS,
            tensor_parallel_size=max(1, spec.gpus),
            distributed_executor_backend="mp" if spec.gpus > 1 else "uni",
            worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
            # `check_complete` can vouch only for a model that transformers builds.
            load_format="safetensors" if is_known(folder) else CHECKED_FORMAT,
            generation_config="vllm",
            trust_remote_code=False,
            use_tqdm_on_load=False,
            **options | self._options,
        )
        if is_known(folder):
            restore_config_class(folder)
        elif unloaded := sorted(set().union(*self._llm.collective_rpc("unloaded_tensors"))):
            self._is_incomplete = True
            raise UserError(
                f"{name}: {len(unloaded)} of the model's tensors are missing or not numbers "
                f"(first, by vLLM's name: {unloaded[0]})."
            )


def _check_vllm_knows(folder: Path) -> None:
    """Its own error advises running the model's code."""
    try:
        get_config(folder, trust_remote_code=False)
    except (ValueError, RuntimeError):
        raise unknown_kind(folder, f"and vLLM {vllm.__version__} cannot read it either. Upgrade both.") from None
