"""Stated facts of a healthy GPU node, and stand-ins for the programs that facts are gathered from."""

import os
from contextlib import suppress
from dataclasses import replace

import psutil

from tf_train.runtime.node_facts import Folder, Gpu, NodeFacts, TorchFacts

GIB = 1 << 30
TORCH = TorchFacts(cuda="13.0", capabilities=(90, 90), uuids=("GPU-a", "GPU-b"), oldest_capability=75)
HEALTHY = NodeFacts(
    host="one",
    driver="580.65.06",
    gpus=(Gpu("0", "GPU-a", "NVIDIA H100", 81559, 81000), Gpu("1", "GPU-b", "NVIDIA H100", 81559, 81000)),
    nvidia_smi_error=None,
    visible_devices=None,
    torch=TORCH,
    versions={"torch": "2.11.0+cu130", "transformers": "5.10.4", "vllm": "0.24.0"},
    required={"torch": ">=2.11,<2.17", "transformers": ">=5.5.3,<5.28", "vllm": ">=0.24,<0.37"},
    required_to_train={"torch": ">=2.11,<2.14", "transformers": ">=5.5.3,<5.11"},
    vllm_torch="==2.11.0",
    compiler="/usr/bin/gcc",
    compiler_error=None,
    shared_memory=Folder("/dev/shm", 64 * GIB, True),
    out=Folder("/runs", 900 * GIB, True),
    temporary=Folder("/tmp", 100 * GIB, True),
    open_files=65536,
)
TWO_GPUS = (
    "echo '535.183.01, 0, GPU-a, NVIDIA A100, 81920, 81000'; echo '535.183.01, 1, GPU-b, NVIDIA A100, [N/A], [N/A]'"
)


def node(**changes):
    return replace(HEALTHY, **changes)


def put_on_path(monkeypatch, folder, name, script):
    program = folder / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    return program


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
