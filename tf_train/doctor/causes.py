"""From a failed stage's logs to a cause and a cure."""

import re
import signal

from tf_train.doctor.stage import StageRun

_NCCL_CURE = (
    "Repeat with NCCL_DEBUG=INFO. Try NCCL_P2P_DISABLE=1 on one node, and between nodes set NCCL_SOCKET_IFNAME to "
    "the network that joins them."
)
_MEMORY_CURE = "End other jobs, or ask your scheduler for more: GRPO takes about 6 GiB even for a tiny model."
_REPORT_CURE = "If that does not show the way out, attach the doctor's file to a bug report."

# The first match wins, so a cause comes before the errors that follow from it: NCCL fails whenever a peer does.
_KNOWN = (
    (
        r"CUDA out of memory|CUDA error: out of memory|less than desired GPU memory utilization"
        r"|No available memory for the cache blocks",
        "a GPU has too little free memory",
        "The model is tiny, so look in nvidia-smi for another process, and end it.",
    ),
    (
        r"driver on your system is too old|driver version is insufficient|compiled with an unsupported toolchain",
        "the NVIDIA driver is too old for these packages",
        "Upgrade the driver, or put NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH.",
    ),
    (
        r"no kernel image is available|Bfloat16 is only supported on GPUs",
        "these packages have no kernels for this GPU",
        "Use GPUs of compute capability 8.0 or more. A sweep may work with eval.dtype=float16.",
    ),
    (
        r"Python\.h: No such file",
        "Triton cannot find Python's headers",
        "Install them (apt install python3-dev), or use a Python from conda or uv.",
    ),
    (
        r"Failed to find C compiler|No working C\+\+ compiler",
        "a compiler is missing",
        "Install gcc and g++ (apt install build-essential), or set CC and CXX.",
    ),
    (
        r"libcuda\.so cannot found|cannot find -l:?(lib)?cuda",
        "Triton cannot find the driver's libcuda.so.1",
        "Run ldconfig, or set TRITON_LIBCUDA_PATH to its folder.",
    ),
    (
        r"Could not find nvcc|(nvcc|ninja): (command )?not found|No such file or directory: '\S*(nvcc|ninja)'"
        r"|Ninja (is required|build failed)",
        "a library tried to compile CUDA kernels, and nvcc or ninja is missing or failed",
        "Set VLLM_USE_FLASHINFER_SAMPLER=0, or install the CUDA toolkit and put nvcc and ninja on PATH.",
    ),
    (
        r"(Error while|failed to) (creating|extend).*/dev/shm|/dev/shm.*No space left|insufficient shared memory"
        r"|Bus error",
        "shared memory ran out",
        "Give Docker --shm-size=16g or --ipc=host.",
    ),
    (
        r"No space left on device|Disk quota exceeded|the disk is full",
        "a disk is full",
        "Free some space under out= and TMPDIR.",
    ),
    (
        r"AF_UNIX path (length|too long)",
        "the path of the temporary folder is too long for a socket",
        "Set TMPDIR to a short path, such as /tmp.",
    ),
    (r"Too many open files", "a process ran out of open files", "Raise the limit: ulimit -n 65536."),
    (
        r"can't start new thread|(pthread_create|thread).*Resource temporarily unavailable",
        "no more threads could be started",
        "Raise ulimit -u, or Docker's --pids-limit.",
    ),
    (
        r"ImportError: .*undefined symbol",
        "a compiled package was built for another torch",
        "Uninstall flash-attn if that is the one, or install tf-train again with its constraints file.",
    ),
    (
        r"the trainer was killed|node running low on memory",
        "a process was killed, most likely for lack of memory",
        _MEMORY_CURE,
    ),
    (
        r"NCCL error|nccl(System|Internal|UnhandledCuda|Remote)Error|Watchdog caught collective operation timeout",
        "the GPUs cannot reach each other through NCCL",
        _NCCL_CURE,
    ),
)
_QUOTED_CHARACTERS = 200


def explain(run: StageRun, logs: str, several_gpus: bool) -> tuple[str, str]:
    text = f"{run.output}\n{logs}"
    for pattern, cause, cure in _KNOWN:
        if found := re.search(pattern, text):
            quoted = text[found.start() :].partition("\n")[0][:_QUOTED_CHARACTERS].strip().rstrip(".")
            return f"{cause} ({quoted})", cure
    if run.status is None:
        cause = f"it hung, and was stopped after {run.seconds:.0f} s"
        if several_gpus:
            return f"{cause}. With several GPUs that is usually NCCL", _NCCL_CURE
        return cause, "See whether other jobs fill the machine or the cluster, and whether its file system is slow."
    if run.status == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory", _MEMORY_CURE
    lines = run.output.strip().splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    if run.status < 0 or not lines:
        return f"it crashed with status {run.status}", _REPORT_CURE
    # That log is about to be removed, and its end goes into the doctor's file.
    return (errors or lines)[-1].partition(" Log: ")[0].rstrip("."), _REPORT_CURE
