"""What vLLM is started with, in sweeps and in GRPO's rollouts. Importing this does not import vLLM."""

from collections.abc import Mapping
from typing import Any

WITHOUT_SHORTCUTS = {"enforce_eager": True, "enable_prefix_caching": False, "max_loras": 1}

_ADAPTED_ON_A_CPU = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
_RESERVED_SHARE = 0.92  # vLLM's default gpu_memory_utilization
_CUDA_CONTEXT_BYTES = 1 << 29
_BYTES_PER_LOGIT = 16  # the logit, its log-probability in float32, and the comparisons that rank a token
_SMALLEST_GPU_BYTES = 24 << 30
_SCORED_AT_ONCE = (8192, 4096, 2048, 1024, 512, 256, 128)


def device_options(on_gpus: bool, adapters: bool) -> dict[str, Any]:
    # Prompts are text. Otherwise vLLM loads a model's towers, and insists on a batch that holds a whole video.
    options: dict[str, Any] = {"language_model_only": True}
    if on_gpus:
        # For Qwen3.5's linear attention on an H100, vLLM would pick a FlashInfer kernel that needs nvcc.
        return options | {"gdn_prefill_backend": "triton"}
    # Without the last, vLLM's CPU sampler ignores every seed in a batch that has one greedy request.
    options |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "use_fp64_gumbel": True}
    return options | ({"lora_target_modules": _ADAPTED_ON_A_CPU} if adapters else {})


def with_room_to_score(
    options: Mapping[str, Any], longest: int, vocabulary: int, gpu_bytes: int | None
) -> dict[str, Any]:
    """`options` for scoring texts of up to `longest` tokens.

    vLLM makes the logits of all of a text's tokens in a batch at once, outside the memory that it has set aside.
    """
    share = 1 - options.get("gpu_memory_utilization", _RESERVED_SHARE)
    room = (share * (gpu_bytes or _SMALLEST_GPU_BYTES) - _CUDA_CONTEXT_BYTES) / (vocabulary * _BYTES_PER_LOGIT)
    tokens = next((each for each in _SCORED_AT_ONCE if each <= room), _SCORED_AT_ONCE[-1])
    if longest <= tokens:
        return dict(options)
    # vLLM refuses a batch with fewer tokens than sequences.
    return {"max_num_batched_tokens": max(tokens, options.get("max_num_seqs", 0)), **options}
