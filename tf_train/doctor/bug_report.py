"""The file to attach to a bug report. It is meant to be posted, so it holds no token or key."""

import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime

import psutil
import yaml

from tf_train.runtime.node_facts import NodeFacts

_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "NVIDIA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "CC", "CXX", "TMPDIR", "RAY_TMPDIR", "OMP_NUM_THREADS"),
    *("NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_IB_HCA"),
    *("GLOO_SOCKET_IFNAME", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "TORCHDYNAMO_DISABLE"),
    *("TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ENABLE_CUDA_COMPATIBILITY"),
    *("SLURM_JOB_NUM_NODES", "SLURM_GPUS_ON_NODE", "SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE"),
)
_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8  # TOKENIZERS_PARALLELISM=false is none
_LOG_LINES, _LINE_CHARACTERS = 150, 500


def bug_report(
    lines: Sequence[str], keys: Mapping[str, object], nodes: Sequence[NodeFacts], logs: Mapping[str, str]
) -> str:
    here = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "keys": dict(keys),
        "python": f"{platform.python_version()} at {sys.executable}",
        "system": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    sections = [("tf-train doctor", "\n".join(lines)), ("Where the command ran", yaml.safe_dump(here, sort_keys=False))]
    sections += [(f"Node {facts.host}", yaml.safe_dump(asdict(facts), sort_keys=False)) for facts in nodes]
    sections += [(title, _end_of(_without_secrets(text))) for title, text in logs.items()]
    return _without_secrets("\n".join(f"== {title} ==\n{text.rstrip()}\n" for title, text in sections))


def _end_of(log: str) -> str:
    """With the first traceback too: those at the end often only follow from it."""
    lines = [line[:_LINE_CHARACTERS] for line in log.splitlines()]
    earlier, end = lines[:-_LOG_LINES], lines[-_LOG_LINES:]
    first = next((number for number, line in enumerate(earlier) if "Traceback (most recent" in line), len(earlier))
    return "\n".join([*earlier[first : first + _LOG_LINES // 2], "[...]", *end] if earlier else end)


def _without_secrets(text: str) -> str:
    """A library may print its environment into a log."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"[{name}]")
    return text
