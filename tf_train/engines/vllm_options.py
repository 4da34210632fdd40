"""What vLLM is started with, in sweeps and in GRPO's rollouts. Importing this does not import vLLM."""

from typing import Any

_ADAPTED_ON_A_CPU = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]


def device_options(on_gpus: bool, adapters: bool) -> dict[str, Any]:
    if on_gpus:
        # For Qwen3.5's linear attention on an H100, vLLM would pick a FlashInfer kernel that needs nvcc.
        return {"gdn_prefill_backend": "triton"}
    # Without the last, vLLM's CPU sampler ignores every seed in a batch that has one greedy request.
    options: dict[str, Any] = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "use_fp64_gumbel": True}
    return options | ({"lora_target_modules": _ADAPTED_ON_A_CPU} if adapters else {})
