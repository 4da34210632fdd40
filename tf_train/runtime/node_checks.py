"""The quick checks: whether a node with these facts can run a job with these needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from tf_train.runtime.diagnosis import Diagnosis, Needs, Severity
from tf_train.runtime.extras import INSTALL_TRAINING
from tf_train.runtime.gpu_checks import check_gpus
from tf_train.runtime.node_facts import Folder, NodeFacts

_GIB = 1 << 30
_MAIN_PACKAGES = ("tf-train", "torch", "transformers", "verl", "ray", "vllm")
_ROLLOUT_VLLM = "0.24"  # no extra can say what holds only beside another
_SCARCE_BYTES, _LOW_BYTES = _GIB, 10 * _GIB
_OPEN_FILES = 4096  # below this Ray itself warns
# A socket's path has 107 bytes at most. Ray's own part takes 61, and a process id from 1 to 7.
_SAFE_TMPDIR_BYTES, _MOST_TMPDIR_BYTES = 39, 45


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
        *check_gpus(facts, needs),
        _check_versions(facts, needs),
        *_check_vllm(facts, needs),
        *_check_flash_attn(facts, needs),
        _check_compiler(facts, needs),
        _check_shared_memory(facts.shared_memory, needs),
        _check_disk("disk", facts.out, "Set out= to a folder on a larger disk that you can write to."),
        _check_temporary_folder(facts.temporary, needs),
        _check_open_files(facts.open_files),
    ]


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


def _size(size: int) -> str:
    return f"{size / _GIB:,.0f} GiB" if size >= _GIB else f"{size >> 20} MiB"


def _check_shared_memory(folder: Folder, needs: Needs) -> Diagnosis:
    """Never fatal: Ray falls back on the disk, and how much NCCL takes depends on how the GPUs are wired."""
    cause = f"{folder.path} has {_size(folder.free_bytes)} free" if folder.writable else f"cannot write {folder.path}"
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
    cause = f"{_size(folder.free_bytes)} free for {folder.path}"
    if folder.free_bytes >= _LOW_BYTES:
        return Diagnosis(check, Severity.OK, cause)
    return Diagnosis(
        check, Severity.FAILURE if folder.free_bytes < _SCARCE_BYTES else Severity.WARNING, f"only {cause}", cure
    )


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
