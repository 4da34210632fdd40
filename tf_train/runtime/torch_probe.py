"""A script that prints the fields of `TorchFacts`. It makes no CUDA context, so a full GPU does not trouble it."""

import json
import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def main() -> None:
    facts: dict[str, Any] = {}
    try:
        _ask_cuda(facts)
    except Exception as error:
        facts["error"] = _describe(error)
    if find_spec("flash_attn"):
        # Printed first, in case the import ends this process.
        _print(facts | {"flash_attn_error": "importing it crashes Python"})
        try:
            import_module("flash_attn")
        except Exception as error:
            facts["flash_attn_error"] = _describe(error)
    _print(facts)


def _ask_cuda(facts: dict[str, Any]) -> None:
    import torch

    facts.update(cuda=torch.version.cuda, rocm=torch.version.hip)
    # `device_count` alone would not do: it asks NVML, which counts GPUs under any driver.
    torch.cuda.init()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    facts["capabilities"] = [10 * gpu.major + gpu.minor for gpu in gpus]
    facts["uuids"] = [f"GPU-{gpu.uuid}" for gpu in gpus]
    facts["oldest_capability"] = min(built_for, default=0)


def _describe(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _print(facts: dict[str, Any]) -> None:
    print(f"\nfacts: {json.dumps(facts)}", flush=True)


if __name__ == "__main__":
    main()
