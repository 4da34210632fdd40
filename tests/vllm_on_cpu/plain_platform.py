"""A vLLM platform for tests only. `plain_plugin.py` registers it."""

import os
from unittest import mock

import torch


def plugin():
    return "plain_platform.Platform"


def __getattr__(name):
    """vLLM calls `plugin` while its platforms are still being imported."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            import plain_kernels

            torch.ops._C.init_cpu_memory_env = lambda *_: None
            torch.ops._C.get_scheduler_metadata = lambda *_: None
            torch.ops._C.compute_slot_mapping_kernel_impl = plain_kernels.slot_mapping
            torch.ops._C.cpu_attn_reshape_and_cache = plain_kernels.write_cache
            torch.ops._C.cpu_attention_with_kv_cache = plain_kernels.attention

        @classmethod
        def check_and_update_config(cls, config):
            with mock.patch.dict(os.environ):  # it would preload libraries into every later process
                super().check_and_update_config(config)
            config.compilation_config.custom_ops = ["none"]
            config.cache_config.block_size = 16  # as on a GPU, so that the prefix cache saves the same tokens

        @classmethod
        def get_punica_wrapper(cls):
            return "plain_punica.Punica"

    return Platform
