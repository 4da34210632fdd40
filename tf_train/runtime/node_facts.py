"""What a node has: GPUs, driver, packages, a compiler, shared memory and disk. `diagnosis` judges it."""

import csv
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tf_train.errors import first_line

_TOOL_SECONDS = 20
_TORCH_SECONDS = 90
_NO_ANSWER = "no answer in time"
_ALSO_LISTED = ("tf-train", "vllm", "triton", "flash-attn")
_C_SOURCE = "#include <Python.h>\nPyObject *one(void) { return PyLong_FromLong(1); }\n"


@dataclass(frozen=True)
class Gpu:
    """As nvidia-smi lists it, whatever CUDA_VISIBLE_DEVICES says. Memory is in MiB, and None under MIG."""

    index: str
    uuid: str
    name: str
    total_memory: int | None
    free_memory: int | None


@dataclass(frozen=True)
class TorchFacts:
    cuda: str | None = None  # the version that it was built for
    rocm: str | None = None
    error: str | None = None  # from importing it, or from starting CUDA
    capabilities: tuple[int, ...] = ()  # of each GPU that it can use: 80 for an A100
    uuids: tuple[str, ...] = ()
    oldest_capability: int = 0  # that it has kernels for
    flash_attn_error: str | None = None


@dataclass(frozen=True)
class Folder:
    path: str
    free_bytes: int
    writable: bool


@dataclass(frozen=True)
class NodeFacts:
    host: str
    driver: str | None
    gpus: tuple[Gpu, ...]
    nvidia_smi_error: str | None
    visible_devices: str | None
    torch: TorchFacts | None  # None where there is no sign of a GPU, or where it gave no answer in time
    versions: dict[str, str]
    required: dict[str, str]  # the versions that tf-train declares, with its [vllm] extra
    required_to_train: dict[str, str]  # with its [train] extra
    vllm_torch: str | None  # the versions of torch that vLLM declares
    compiler: str | None
    compiler_error: str | None
    shared_memory: Folder
    out: Folder
    temporary: Folder
    open_files: int  # the hard limit, to which Ray raises the soft one


def gather(out: Path) -> NodeFacts:
    """A tool that is broken or hangs is a fact too, so this does not raise."""
    driver, gpus, nvidia_smi_error = _ask_nvidia_smi()
    may_have_gpus = bool(gpus or nvidia_smi_error) or Path("/dev/nvidiactl").exists()
    required, to_train = (_requirements("tf-train", extra) for extra in ("vllm", "train"))
    # Triton's own order.
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return NodeFacts(
        host=socket.gethostname(),
        driver=driver,
        gpus=gpus,
        nvidia_smi_error=nvidia_smi_error,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        torch=_ask_torch() if may_have_gpus else None,
        versions={name: own for name in (*required, *to_train, *_ALSO_LISTED) if (own := installed_version(name))},
        required=required,
        required_to_train=to_train,
        vllm_torch=_requirements("vllm").get("torch"),
        compiler=compiler,
        compiler_error=None if compiler is None else _try_compiling(compiler),
        shared_memory=_folder("/dev/shm"),
        out=_folder(str(out)),
        temporary=_folder(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"),
        open_files=sys.maxsize if open_files == resource.RLIM_INFINITY else open_files,
    )


def _run(command: list[str], seconds: float = _TOOL_SECONDS) -> tuple[str, str | None]:
    """Its output, and its complaint if it fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return "", _NO_ANSWER
    except OSError as error:
        return "", first_line(error)
    if not done.returncode:
        return done.stdout, None
    lines = [line.strip() for line in (done.stderr + done.stdout).splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return done.stdout, next(iter(errors or lines), f"it ended with status {done.returncode}").rstrip(".")


def _ask_nvidia_smi() -> tuple[str | None, tuple[Gpu, ...], str | None]:
    if not shutil.which("nvidia-smi"):
        return None, (), None
    query = "--query-gpu=driver_version,index,uuid,name,memory.total,memory.free"
    output, complaint = _run(["nvidia-smi", query, "--format=csv,noheader,nounits"])
    rows = [row for row in csv.reader(output.splitlines(), skipinitialspace=True) if len(row) == 6]
    if complaint or not rows:
        return None, (), complaint or "it lists no GPU"
    gpus = tuple(Gpu(index, uuid, name, _number(total), _number(free)) for _, index, uuid, name, total, free in rows)
    return rows[0][0], gpus, None


def _number(text: str) -> int | None:
    return int(text) if text.isdigit() else None


def _ask_torch() -> TorchFacts | None:
    """In a process of its own: a bad driver can crash it, and a process that has started CUDA cannot fork."""
    output, _ = _run([sys.executable, "-P", str(Path(__file__).with_name("torch_probe.py"))], _TORCH_SECONDS)
    answers = re.findall(r"^facts: (.*)", output, re.MULTILINE)
    return msgspec.json.decode(answers[-1], type=TorchFacts) if answers else None


def installed_version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def _requirements(package: str, extra: str = "") -> dict[str, str]:
    declared = [Requirement(line) for line in (metadata.requires(package) or [] if installed_version(package) else [])]
    applying = [each for each in declared if not each.marker or each.marker.evaluate({"extra": extra})]
    versions: dict[str, SpecifierSet] = {}
    for each in applying:  # an extra may narrow a range
        versions[each.name] = each.specifier & versions.get(each.name, "")
    return {name: str(allowed) for name, allowed in versions.items()}


def _try_compiling(compiler: str) -> str | None:
    """As Triton builds the launcher of each kernel."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme=scheme)["include"]
    try:
        with tempfile.TemporaryDirectory(prefix="tf-train-") as folder:
            (source := Path(folder, "check.c")).write_text(_C_SOURCE)
            _, complaint = _run([compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/check.so"])
    except OSError as error:
        return first_line(error)
    # A slow file server is no proof of a fault.
    return complaint.replace(f"{folder}/", "") if complaint and complaint != _NO_ANSWER else None


def _folder(path: str) -> Folder:
    """A folder that does not exist yet is as good as the one that it would be made in."""
    wanted = Path(path).absolute()
    try:
        nearest = next(each for each in (wanted, *wanted.parents) if each.exists())
        return Folder(path, shutil.disk_usage(nearest).free, nearest.is_dir() and os.access(nearest, os.W_OK))
    except OSError:
        return Folder(path, 0, False)
