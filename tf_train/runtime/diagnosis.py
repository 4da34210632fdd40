"""The quick checks: whether a node with these facts can run a job with these needs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from packaging.specifiers import SpecifierSet

from tf_train.runtime.extras import INSTALL_TRAINING
from tf_train.runtime.node_facts import Folder, NodeFacts, TorchFacts
from tf_train.terminal import in_units, number_of

# By CUDA's major version. Within one, a driver also runs the later minor versions.
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}
_BFLOAT16_CAPABILITY = 80
_VLLM_MEMORY_SHARE = 0.92  # its default gpu_memory_utilization. It does not start if less is free
_NEARLY_FULL_SHARE = 0.1
_INSTALL = "Install tf-train in a new environment with its [vllm] extra, which brings a CUDA build."
_MAIN_PACKAGES = ("tf-train", "torch", "transformers", "verl", "ray", "vllm")
_ROLLOUT_VLLM = "0.24"  # no extra can say what holds only beside another
_SCARCE_BYTES, _LOW_BYTES = 1 << 30, 10 << 30
_OPEN_FILES = 4096  # below this Ray itself warns
# A socket's path has 107 bytes at most. Ray's own part takes 61, and a process id from 1 to 7.
_SAFE_TMPDIR_BYTES, _MOST_TMPDIR_BYTES = 39, 45


@dataclass(frozen=True)
class Needs:
    gpus: int = 0  # on each node
    cpu_chosen: bool = False  # so GPUs that go unused are no surprise
    trainer: bool = False
    nccl: bool = False  # several GPU processes work as one
    bfloat16: bool = False
    vllm_dtype: str | None = None  # None where vLLM does not run
    starts_ray: bool = False


class Severity(IntEnum):
    OK = 0
    WARNING = 1
    FAILURE = 2  # fails `doctor`. A job may still work, so it is only warned
    FATAL = 3  # the job would certainly fail, so it is refused


@dataclass(frozen=True)
class Diagnosis:
    check: str
    severity: Severity
    cause: str
    cure: str = ""

    @property
    def failed(self) -> bool:
        return self.severity >= Severity.FAILURE

    @property
    def message(self) -> str:
        return f"{self.cause}. {self.cure}".rstrip()


def check_nodes(nodes: Sequence[NodeFacts], needs: Needs) -> list[Diagnosis]:
    """What holds on every node is said once, and anything else with the names of its nodes."""
    hosts: dict[Diagnosis, list[str]] = {}
    for facts in nodes:
        for diagnosis in check_node(facts, needs):
            hosts.setdefault(diagnosis, []).append(facts.host)
    return [
        each if len(names) == len(nodes) else replace(each, cause=f"on {', '.join(names)}: {each.cause}")
        for each, names in hosts.items()
    ]


def check_node(facts: NodeFacts, needs: Needs) -> list[Diagnosis]:
    return [
        *_check_gpus(facts, needs),
        _check_versions(facts, needs),
        *_check_vllm(facts, needs),
        *_check_flash_attn(facts, needs),
        _check_compiler(facts, needs),
        _check_shared_memory(facts.shared_memory, needs),
        _check_disk("disk", facts.out, "Set out= to a folder on a larger disk that you can write to."),
        _check_temporary_folder(facts.temporary, needs),
        _check_open_files(facts.open_files),
    ]


def _check_gpus(facts: NodeFacts, needs: Needs) -> Iterator[Diagnosis]:
    torch = facts.torch
    if needs.cpu_chosen and not needs.gpus:
        yield Diagnosis("GPUs", Severity.OK, "not used, as asked")
    elif torch and torch.capabilities:
        yield Diagnosis("GPUs", Severity.OK, _describe(facts, torch))
        if needs.gpus and not torch.rocm:
            yield from _check_generation(torch, needs)
            yield from _check_memory(facts, torch, needs)
    elif not (facts.gpus or facts.nvidia_smi_error or needs.gpus):
        yield Diagnosis("GPUs", Severity.OK, "none, so the CPU does the work")
    elif torch is None:
        # Other makers' GPUs are not asked about.
        if facts.gpus or facts.nvidia_smi_error:
            cure = "See whether `python -c 'import torch; torch.cuda.init()'` works."
            yield Diagnosis("GPUs", Severity.WARNING, "torch crashed or hung when asked about them", cure)
    elif needs.gpus:
        yield Diagnosis("GPUs", Severity.FATAL, *_why_unusable(facts, torch))
    else:
        cause, cure = _why_unusable(facts, torch)
        # An image can have nvidia-smi on a node that has no GPU.
        severity = Severity.FAILURE if facts.gpus else Severity.WARNING
        yield Diagnosis("GPUs", severity, f"the work would run on the CPU, because {cause}", cure)


def _describe(facts: NodeFacts, torch: TorchFacts) -> str:
    usable = len(torch.capabilities)
    parts = [", ".join(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in facts.gpus).items())]
    if usable != len(facts.gpus):
        parts.append(f"torch sees {usable}")
    if facts.driver:
        parts.append(f"driver {facts.driver}")
    parts.append(f"torch built for ROCm {torch.rocm}" if torch.rocm else f"torch built for CUDA {torch.cuda}")
    return ", ".join(filter(None, parts))


def _why_unusable(facts: NodeFacts, torch: TorchFacts) -> tuple[str, str]:
    """Asked only once CUDA has failed to start, so an old driver with compatibility libraries never gets here."""
    if facts.nvidia_smi_error:
        cure = "If this node has GPUs, load the driver: reboot after an upgrade, and give Docker --gpus=all."
        return f"nvidia-smi fails ({facts.nvidia_smi_error})", cure
    listed = f"nvidia-smi lists {number_of(len(facts.gpus), 'GPU')}"
    if not torch.cuda:
        not_compiled = "not compiled with CUDA" in str(torch.error)
        fault = "this build of torch has no CUDA" if not_compiled else f"torch does not work ({torch.error})"
        return f"{listed}, but {fault}", _INSTALL
    oldest = _OLDEST_DRIVER.get(torch.cuda.partition(".")[0], 0)
    major = (facts.driver or "").partition(".")[0]
    if major.isdigit() and int(major) < oldest:
        return (
            f"driver {facts.driver} is too old for torch's CUDA {torch.cuda}, which needs {oldest} or newer",
            "Upgrade the driver. Or, on data-centre GPUs, put the libraries of NVIDIA's "
            f"cuda-compat-{torch.cuda.replace('.', '-')} package on LD_LIBRARY_PATH.",
        )
    if "802" in str(torch.error):
        return f"CUDA does not start ({torch.error})", "Start nvidia-fabricmanager, at the driver's own version."
    cause = f"{listed}, but CUDA does not start ({torch.error})"
    cure = "Look for another libcuda.so on LD_LIBRARY_PATH, and for a missing /dev/nvidia-uvm."
    if facts.visible_devices is not None:
        cause += f" with CUDA_VISIBLE_DEVICES='{facts.visible_devices}'"
        cure = f"If that names no GPU of this node, unset it, or ask your scheduler for GPUs. {cure}"
    return cause, cure


def _check_generation(torch: TorchFacts, needs: Needs) -> Iterator[Diagnosis]:
    oldest, newest = min(torch.capabilities), max(torch.capabilities)
    has = f"a GPU has compute capability {oldest / 10}"
    if oldest < torch.oldest_capability:
        # Among mixed GPUs, the job may get only the newer ones.
        yield Diagnosis(
            "GPU kernels",
            Severity.FATAL if newest < torch.oldest_capability else Severity.FAILURE,
            f"{has}, and this build of torch needs {torch.oldest_capability / 10}",
            "Leave it out of CUDA_VISIBLE_DEVICES, or install a build of torch for an older CUDA.",
        )
    elif oldest < _BFLOAT16_CAPABILITY and needs.vllm_dtype == "bfloat16":
        yield Diagnosis(
            "bfloat16",
            Severity.FATAL if newest < _BFLOAT16_CAPABILITY else Severity.FAILURE,
            f"{has}, and vLLM needs 8.0 for bfloat16",
            "Set eval.dtype=float16 to score, and train.verl.grpo.actor_rollout_ref.rollout.dtype=float16 for GRPO.",
        )
    elif oldest < _BFLOAT16_CAPABILITY and needs.bfloat16:
        cause = f"{has}, so torch has to emulate bfloat16, which is slow"
        yield Diagnosis("bfloat16", Severity.WARNING, cause, "Set eval.dtype=float16, and train on newer GPUs.")


def _check_memory(facts: NodeFacts, torch: TorchFacts, needs: Needs) -> Iterator[Diagnosis]:
    """Never fatal: the other process may end in time, and a cluster's Ray waits for its own jobs."""
    in_use, least_free = [], 1.0
    for gpu in facts.gpus:
        if gpu.uuid not in torch.uuids or not gpu.total_memory or gpu.free_memory is None:
            continue
        if (free := gpu.free_memory / gpu.total_memory) < _VLLM_MEMORY_SHARE:
            in_use.append(f"GPU {gpu.index} has {gpu.free_memory / 1024:.1f} of {gpu.total_memory / 1024:.1f} GiB free")
            least_free = min(least_free, free)
    if not in_use:
        yield Diagnosis("GPU memory", Severity.OK, "no other process fills a GPU")
        return
    cure = "End the process that nvidia-smi shows there, or leave that GPU out of CUDA_VISIBLE_DEVICES."
    if needs.vllm_dtype:
        cure += f" A sweep on vLLM needs {_VLLM_MEMORY_SHARE:.0%} free, or a lower eval.vllm.gpu_memory_utilization."
    severity = Severity.FAILURE if needs.vllm_dtype or least_free < _NEARLY_FULL_SHARE else Severity.WARNING
    yield Diagnosis("GPU memory", severity, f"another process is at work: {', '.join(in_use)}", cure)


def _allows(versions: str, installed: str) -> bool:
    return SpecifierSet(versions).contains(installed, prereleases=True)


def _check_versions(facts: NodeFacts, needs: Needs) -> Diagnosis:
    wrong = []
    for name, versions in (facts.required | (facts.required_to_train if needs.trainer else {})).items():
        installed = facts.versions.get(name)
        if installed is None and name != "vllm":
            wrong.append(f"{name} is missing")
        elif installed and not _allows(versions, installed):
            wrong.append(f"{name} is {installed}, and tf-train needs {versions}")
    if wrong:
        cure = "Install tf-train again in a new environment."
        return Diagnosis("versions", Severity.FAILURE, "; ".join(wrong), INSTALL_TRAINING if needs.trainer else cure)
    listed = (f"{name} {facts.versions[name]}" for name in _MAIN_PACKAGES if name in facts.versions)
    return Diagnosis("versions", Severity.OK, ", ".join(listed))


def _check_vllm(facts: NodeFacts, needs: Needs) -> Iterator[Diagnosis]:
    if not needs.vllm_dtype:
        return
    torch = facts.versions.get("torch")
    if "vllm" not in facts.versions:
        cure = INSTALL_TRAINING if needs.trainer else "In a clone of tf-train, run `pip install '.[vllm]'`."
        yield Diagnosis("vLLM", Severity.FATAL, "vLLM is not installed", cure)
    elif facts.vllm_torch and torch and not _allows(facts.vllm_torch, torch):
        # Compiled kernels outlive a patch release of torch, but not a minor one.
        same_minor = facts.vllm_torch.lstrip("=").split(".")[:2] == torch.split(".")[:2]
        cause = f"vLLM {facts.versions['vllm']} was built for torch{facts.vllm_torch}, and torch is {torch}"
        cure = f"Run `pip install 'torch{facts.vllm_torch}'`."
        yield Diagnosis("vLLM", Severity.FAILURE if same_minor else Severity.FATAL, cause, cure)
    elif needs.trainer and not _allows(f"=={_ROLLOUT_VLLM}.*", facts.versions["vllm"]):
        cause = f"VERL's rollouts are made for vLLM {_ROLLOUT_VLLM}, and this is {facts.versions['vllm']}"
        yield Diagnosis("vLLM", Severity.FAILURE, cause, INSTALL_TRAINING)


def _check_flash_attn(facts: NodeFacts, needs: Needs) -> Iterator[Diagnosis]:
    """Training takes it up wherever it is installed, and vLLM's rotary embedding survives only a missing module."""
    error = facts.torch and facts.torch.flash_attn_error
    if error and needs.gpus and (needs.trainer or needs.vllm_dtype):
        yield Diagnosis(
            "flash-attn",
            Severity.FATAL if needs.trainer or "No module named" not in error else Severity.FAILURE,
            f"flash-attn is installed, but does not import ({error})",
            "It is optional: run `pip uninstall flash-attn`, or build it again for this torch.",
        )


def _check_compiler(facts: NodeFacts, needs: Needs) -> Diagnosis:
    if facts.compiler and not facts.compiler_error:
        return Diagnosis("compiler", Severity.OK, f"{facts.compiler} compiles against Python.h")
    cure = "Install gcc (apt install gcc libc6-dev), or set CC to a compiler's path."
    if not facts.compiler:
        cause = "there is no C compiler"
    else:
        cause = f"the C compiler {facts.compiler} does not work ({facts.compiler_error})"
        if "Python.h" in str(facts.compiler_error):
            cure = "Install this Python's headers (apt install python3-dev), or use a Python from conda or uv."
    if needs.gpus and needs.vllm_dtype:
        return Diagnosis("compiler", Severity.FATAL, f"{cause}, and Triton needs one for vLLM's kernels", cure)
    if needs.gpus and needs.trainer:
        return Diagnosis("compiler", Severity.WARNING, f"{cause}, and Triton needs one if training uses it", cure)
    return Diagnosis("compiler", Severity.OK, f"{cause}, but this work needs none")


def _check_shared_memory(folder: Folder, needs: Needs) -> Diagnosis:
    """Never fatal: Ray falls back on the disk, and how much NCCL takes depends on how the GPUs are wired."""
    path = folder.path
    cause = f"{path} has {in_units(folder.free_bytes)} free" if folder.writable else f"cannot write {path}"
    if folder.writable and folder.free_bytes >= _SCARCE_BYTES:
        return Diagnosis("shared memory", Severity.OK, cause)
    cure = "Give Docker --shm-size=16g or --ipc=host. In Kubernetes, mount an emptyDir with medium: Memory there."
    if needs.nccl:
        return Diagnosis("shared memory", Severity.FAILURE, f"{cause}, and NCCL needs it to join GPUs", cure)
    return Diagnosis("shared memory", Severity.WARNING, f"{cause}, so Ray will be slower", cure)


def _check_disk(check: str, folder: Folder, cure: str) -> Diagnosis:
    """Never fatal: training counts the bytes that it needs by itself, and a sweep needs few."""
    if not folder.writable:
        return Diagnosis(check, Severity.FAILURE, f"cannot write {folder.path}", cure)
    cause = f"{in_units(folder.free_bytes)} free for {folder.path}"
    if folder.free_bytes >= _LOW_BYTES:
        return Diagnosis(check, Severity.OK, cause)
    severity = Severity.FAILURE if folder.free_bytes < _SCARCE_BYTES else Severity.WARNING
    return Diagnosis(check, severity, f"only {cause}", cure)


def _check_temporary_folder(folder: Folder, needs: Needs) -> Diagnosis:
    length = len(folder.path.rstrip("/").encode())
    if needs.starts_ray and length > _SAFE_TMPDIR_BYTES:
        return Diagnosis(
            "TMPDIR",
            Severity.FATAL if length > _MOST_TMPDIR_BYTES else Severity.WARNING,
            f"{folder.path} is a long path for Ray, whose sockets go under it",
            f"Set RAY_TMPDIR to a folder whose path has at most {_SAFE_TMPDIR_BYTES} characters.",
        )
    return _check_disk("TMPDIR", folder, "Ray and the compilers write there. Set TMPDIR to a larger local disk.")


def _check_open_files(limit: int) -> Diagnosis:
    if limit >= _OPEN_FILES:
        return Diagnosis("open files", Severity.OK, f"up to {limit:,} for a process")
    cause = f"a process may open only {limit:,} files, and Ray can run out of them"
    return Diagnosis("open files", Severity.WARNING, cause, "Raise the hard limit (ulimit -Hn) to 8192 or more.")
