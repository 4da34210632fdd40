"""The environment of every process that trains or scores, on any node."""

import os
import sys
from importlib import metadata
from pathlib import Path


def prepare_process() -> None:
    """Ray runs this as each worker starts, since a worker's environment is its node's and not the command's."""
    # Slurm sets these beside CUDA_VISIBLE_DEVICES on NVIDIA nodes too, and VERL's workers refuse the pair.
    if "rocm" not in metadata.version("torch"):
        os.environ.pop("ROCR_VISIBLE_DEVICES", None)
        os.environ.pop("HIP_VISIBLE_DEVICES", None)
    # An environment that was never activated still has its programs, such as ninja.
    programs, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    if programs not in path.split(os.pathsep):
        os.environ["PATH"] = f"{path}{os.pathsep}{programs}"
    # FlashInfer compiles its sampler with nvcc as vLLM warms up. It could not serve our seeded requests anyway.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
