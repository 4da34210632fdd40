"""vLLM, started once. Adapters share a batch over one base, and full weights are reloaded in place."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# In this process, so that the GPU is free again whenever the worker dies, and so that we can see vLLM's queue.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# vLLM counts the token that it predicts, and never reads, against the model's context.
os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.weights import ADAPTER_CONFIG, tensor_shapes
from tf_train.data.json_file import read_json
from tf_train.engines.added_tokens import EngineTokenizer
from tf_train.engines.compatibility import architecture, check_adapter_fits, check_complete
from tf_train.engines.interface import EngineJob, EngineSpec, NeedsNewProcess
from tf_train.engines.vllm_limits import RANKS, adapter_obstacle, vllm_adapts
from tf_train.engines.vllm_options import device_options
from tf_train.errors import UserError, first_line
from tf_train.prompting.requests import Continuation, Decoding, Generation, Passage, PassageScore, Prompt
from tf_train.runtime.environment import prepare_process

_ADAPTERS_A_BATCH = 8
_WAY_OUT = "Set eval.engine=transformers."


@dataclass
class _RunningJob:
    job: EngineJob
    replies: dict[int, Any] = field(default_factory=dict)


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        prepare_process()
        self._spec = spec
        self._tokens = EngineTokenizer(spec)
        self._tokenizer = self._tokens.tokenizer
        self._llm: Any = None  # started by the first job, whose checkpoint says what to load
        self._rank = 0
        self._layout: object = None
        self._weights: str | None = None
        self._adapters: dict[str, LoRARequest] = {}
        self._requests: dict[str, tuple[_RunningJob, Callable[[Any], dict[int, Any]]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def has_room(self) -> bool:
        if not self.busy:
            return True
        waiting = self._llm.llm_engine.engine_core.engine_core.scheduler.get_request_counts()[1]
        # One more adapter would push a running one out of the GPU.
        served = {opened.job.checkpoint.weights for opened, _ in self._requests.values()}
        return not waiting and len(served) < self._spec.options.get("max_loras", _ADAPTERS_A_BATCH) + (not self._rank)

    def submit(self, job: EngineJob) -> None:
        job = self._tokens.readable(job)
        adapter, opened = self._serve(job.checkpoint), _RunningJob(job)
        if job.decoding:
            requests = [self._generation(n, prompt, job.decoding) for n, prompt in enumerate(job.requests)]
        elif job.has_passages:
            requests = [_passage_scoring(number, passage) for number, passage in enumerate(job.requests)]
        else:
            requests = [_scoring(group) for group in _reading_the_same(job)]
        for number, (tokens, settings, read) in enumerate(requests):
            name, settings = f"{job.key}-{number}", SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)
            self._llm.llm_engine.add_request(name, {"prompt_token_ids": list(tokens)}, settings, lora_request=adapter)
            self._requests[name] = opened, read

    def step(self) -> dict[int, list[Any]]:
        done = {}
        for output in self._llm.llm_engine.step():
            opened, read = self._requests.pop(output.request_id)
            if (reason := output.outputs[0].finish_reason) not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with '{reason}'")
            opened.replies |= read(output)
            if len(opened.replies) == len(opened.job.requests):
                done[opened.job.key] = [reply for _, reply in sorted(opened.replies.items())]
        return done

    def _generation(self, number: int, prompt: Prompt, decoding: Decoding) -> tuple[Any, dict[str, Any], Any]:
        def read(output: Any) -> dict[int, Generation]:
            (response,) = output.outputs
            tokens = list(response.token_ids)
            log_probs = [each[token].logprob for token, each in zip(tokens, response.logprobs, strict=True)]
            cut_off = response.finish_reason == "length"
            return {number: Generation.of(tokens, log_probs, cut_off, self._tokenizer, decoding)}

        # One request a sample: with n > 1, vLLM would take seed + i, which neighbouring seeds share.
        settings = {
            "max_tokens": decoding.max_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p or 1e-9,
            "top_k": decoding.top_k,
            "seed": prompt.seed,
            "ignore_eos": True,
            "stop_token_ids": list(decoding.stop_tokens),
            "stop": list(decoding.stop_texts),
            "detokenize": bool(decoding.stop_texts),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            "flat_logprobs": True,
        }
        return prompt.tokens, settings, read

    def _serve(self, checkpoint: Checkpoint) -> LoRARequest | None:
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
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(checkpoint.folder)})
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
        if unused := self._llm.collective_rpc(_after_adding, args=(request.lora_int_id,))[0]:
            raise UserError(f"{name}: vLLM would ignore {len(unused)} of its modules (first: {unused[0]}). {_WAY_OUT}")
        checkpoint.check_unchanged()
        return self._adapters.setdefault(checkpoint.weights, request)

    def _start(self, checkpoint: Checkpoint, rank: int) -> None:
        spec, options = self._spec, device_options(bool(self._spec.gpus), adapters=rank > 0)
        if rank:
            self._rank = next((each for each in RANKS if each >= rank), RANKS[-1])
            options |= {"enable_lora": True, "max_lora_rank": self._rank, "max_loras": _ADAPTERS_A_BATCH}
        self._llm = LLM(
            model=str(spec.base if checkpoint.adapter else checkpoint.folder),
            tokenizer=str(spec.tokenizer or spec.base),
            dtype=spec.dtype,
            max_model_len=spec.longest,
            max_logprobs=MAX_LOGPROB_TOKEN_IDS,
            tensor_parallel_size=max(1, spec.gpus),
            distributed_executor_backend="mp" if spec.gpus > 1 else "uni",
            load_format="safetensors",
            generation_config="vllm",
            trust_remote_code=False,
            use_tqdm_on_load=False,
            **options | dict(spec.options),
        )


def _reading_the_same(job: EngineJob) -> list[list[tuple[int, Continuation]]]:
    """Choices that differ only in their last token, such as letters, need one request between them."""
    groups: dict[tuple[int, ...], list[tuple[int, Continuation]]] = {}
    for number, each in enumerate(job.requests):
        groups.setdefault(each.read, []).append((number, each))
    size = MAX_LOGPROB_TOKEN_IDS
    return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]


def _scoring(group: list[tuple[int, Continuation]]) -> tuple[Any, dict[str, Any], Any]:
    def read(output: Any) -> dict[int, float]:
        scores = {}
        for number, each in group:
            steps = [*(output.prompt_logprobs or [])[len(each.context) :], *output.outputs[0].logprobs]
            scores[number] = sum(step[token].logprob for token, step in zip(each.tokens, steps, strict=True))
        return scores

    settings = {
        "max_tokens": 1,
        "temperature": 0.0,
        "detokenize": False,
        "logprob_token_ids": sorted({each.tokens[-1] for _, each in group}),
        # These bypass the prefix cache, so they are asked for only where needed.
        "prompt_logprobs": 0 if any(len(each.tokens) > 1 for _, each in group) else None,
    }
    return group[0][1].read, settings, read


def _passage_scoring(number: int, passage: Passage) -> tuple[Any, dict[str, Any], Any]:
    def read(output: Any) -> dict[int, PassageScore]:
        steps = [*(output.prompt_logprobs or [])[len(passage.context) :], *output.outputs[0].logprobs]
        scores = [step[token] for token, step in zip(passage.tokens, steps, strict=True)]
        return {number: PassageScore.of([each.logprob for each in scores], [each.rank for each in scores])}

    # The last token may lie past the model's context, so it is generated, with no other choice. vLLM takes its
    # log-probability and its rank before it removes the other choices.
    settings = {
        "max_tokens": 1,
        "temperature": 0.0,
        "detokenize": False,
        "allowed_token_ids": passage.tokens[-1:],
        "logprobs": 0,
        "prompt_logprobs": 0 if len(passage.tokens) > 1 else None,
    }
    return passage.read, settings, read


def _after_adding(worker: Any, adapter: int) -> list[str]:
    """Runs in each of vLLM's workers. Returns the adapter's modules that the model lacks."""
    manager = worker.model_runner.lora_manager._adapter_manager
    # Adding one can move the others to new slots. vLLM would keep its table of slots until the batch changes, and
    # meanwhile answer with the wrong adapters.
    manager._last_mapping = None
    return sorted(manager.get_adapter(adapter).loras.keys() - manager.modules.keys())
