"""A vLLM platform for tests only. `plain_plugin.py` registers it."""

import os
from inspect import getmembers, isfunction
from unittest import mock

import torch


def plugin():
    return "plain_platform.Platform"


def __getattr__(name):
    """vLLM calls `plugin` while its platforms are still being imported."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    class Platform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            import plain_kernels

            for name, kernel in getmembers(plain_kernels, isfunction):
                setattr(torch.ops._C, name, kernel)

        @classmethod
        def pre_register_and_update(cls, parser=None):
            """vLLM inspects each architecture in a new process, which takes half a minute, to keep CUDA unstarted."""
            from vllm.model_executor.models import registry

            registry._run_in_subprocess = lambda inspect: inspect()

        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER  # on x86, newer versions insist on a build of Triton for CPUs

        @classmethod
        def check_and_update_config(cls, config):
            with mock.patch.dict(os.environ):  # it would preload libraries into every later process
                super().check_and_update_config(config)
            config.compilation_config.custom_ops = ["none"]

        @classmethod
        def update_block_size_for_backend(cls, config):
            """As on a GPU, so that the prefix cache saves the same tokens."""
            from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

            CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [16])
            config.cache_config.block_size = 16

        @classmethod
        def get_punica_wrapper(cls):
            return "plain_punica.Punica"

    return Platform
