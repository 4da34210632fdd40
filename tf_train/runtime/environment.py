"""The environment of a command's own process, and of every process that trains or scores on any node."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from tf_train.runtime import stop_request

_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def user_folder() -> Path:
    """For what tf-train notes about this user, outside any run."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "tf-train")


def prepare_command() -> None:
    """For a process that does nothing but run one command."""
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    _turn_off_hub_kernels()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    stop_request.listen()
    # Importing torch and transformers makes millions of lasting objects. Scanning them takes seconds, again at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def added_python_paths() -> str:
    """PYTHONPATH for a child, since this process may have found tf-train, or a grader's module, on a path of its own.

    Without the working folder, whose files must not stand in for libraries.
    """
    package_folder = str(Path(__file__).parents[2])
    paths = (path for path in sys.path if path and (Path(path).resolve() != Path.cwd() or path == package_folder))
    return os.pathsep.join(paths)


@contextmanager
def without_sklearn() -> Iterator[None]:
    """While transformers is imported. It would spend a second or more on that, for assisted generation alone."""
    is_hidden = sys.modules.setdefault("sklearn", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            sys.modules.pop("sklearn", None)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """For a process of our own that trains or scores.

    Its imports make millions of lasting objects. Once they are frozen no collection scans them, not even the full ones
    that VERL asks for.
    """
    gc.disable()
    try:
        with without_sklearn():
            yield
    finally:
        gc.freeze()
        gc.enable()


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
    # On H100s torch prefers cuDNN's attention, which builds a plan for every new length. Our rows have all lengths.
    os.environ.setdefault("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    _turn_off_hub_kernels()


def _turn_off_hub_kernels() -> None:
    """transformers would download code and run it, for some models as soon as they are imported or built."""
    if os.environ.setdefault("USE_HUB_KERNELS", "0") == "0":
        # So would bitsandbytes, which PEFT imports. It reads no setting, and does without if this import fails.
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
