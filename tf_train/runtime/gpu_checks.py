"""Whether torch can use a node's GPUs, and whether they suit the job."""

from collections import Counter
from collections.abc import Iterator

from tf_train.runtime.diagnosis import Diagnosis, Needs, Severity
from tf_train.runtime.node_facts import NodeFacts, TorchFacts
from tf_train.terminal import number_of

# By CUDA's major version. Within one, a driver also runs the later minor versions.
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}
_BFLOAT16_CAPABILITY = 80
_VLLM_MEMORY_SHARE = 0.92  # its default gpu_memory_utilization. It does not start if less is free
_NEARLY_FULL_SHARE = 0.1
_INSTALL = "Install tf-train in a new environment with its [vllm] extra, which brings a CUDA build."


def check_gpus(facts: NodeFacts, needs: Needs) -> Iterator[Diagnosis]:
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
    if _hides_every_gpu(facts):
        return (
            f"{listed}, but CUDA_VISIBLE_DEVICES='{facts.visible_devices}' hides every one from torch",
            "Unset it, or ask your scheduler for GPUs.",
        )
    if "802" in str(torch.error):
        return f"CUDA does not start ({torch.error})", "Start nvidia-fabricmanager, at the driver's own version."
    return (
        f"{listed}, but CUDA does not start ({torch.error})",
        "Look for another libcuda.so on LD_LIBRARY_PATH, and for a missing /dev/nvidia-uvm.",
    )


def _hides_every_gpu(facts: NodeFacts) -> bool:
    """CUDA stops reading the list at the first entry that names no GPU."""
    if facts.visible_devices is None:
        return False
    first = facts.visible_devices.partition(",")[0].strip()
    if first.startswith("GPU-"):
        return not any(gpu.uuid.startswith(first) for gpu in facts.gpus)
    return not first.startswith("MIG-") and first not in [gpu.index for gpu in facts.gpus]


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
