"""The CPU as a VERL platform. VERL imports this in every process, so it imports little of VERL in turn."""

import functools
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


class _DeviceModule(ModuleType):
    """`torch.cpu`, with the parts of `torch.cuda` that VERL calls on any device."""

    set_rng_state = staticmethod(torch.set_rng_state)  # on resuming

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, *_: Any) -> str:
        return "CPU"

    def empty_cache(self) -> None:
        pass

    def mem_get_info(self, *_: Any) -> tuple[int, int]:
        return 0, 0

    def memory_allocated(self, *_: Any) -> int:
        return 0

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = _DeviceModule("cpu")

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        """VERL passes this to `Tensor.to`, where a number would mean a GPU."""
        return "cpu"

    def device_count(self) -> int:
        return 1

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_resource_name(self) -> str:
        """Each trainer process takes one of Ray's logical GPUs."""
        return "GPU"

    def ray_noset_envvars(self) -> list[str]:
        return []

    def is_ipc_supported(self) -> bool:
        return False

    def nvtx_range(self, msg: str) -> nullcontext[None]:
        return nullcontext()

    def _nothing_to_do(self, *_: Any) -> None:
        pass

    manual_seed_all = manual_seed
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing_to_do
    profiler_start = profiler_stop = cudart = _nothing_to_do


def _init_process_group(real: Any, backend: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """VERL asks for "cpu:gloo,<device>:<backend>". torch refuses to hear of the CPU twice."""
    return real("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *args, **kwargs)


torch.distributed.init_process_group = functools.partial(_init_process_group, torch.distributed.init_process_group)
