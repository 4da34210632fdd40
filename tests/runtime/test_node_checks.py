"""The quick checks, on stated facts."""

from dataclasses import replace

import pytest
from nodes import GIB, HEALTHY, TORCH, node

from tf_train.config.schema import Eval, Train
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.runtime.diagnosis import Needs, Severity, check_node, check_nodes
from tf_train.runtime.machine import Machine
from tf_train.runtime.node_facts import Folder, TorchFacts
from tf_train.runtime.preflight import SKIP_VARIABLE, preflight, training_needs

OK, WARNING, FAILURE, FATAL = Severity
MACHINE = Machine(gpus=2, cores=16)
SFT, GRPO = (training_needs(MACHINE, Train(), method, {}) for method in ("sft", "grpo"))
VLLM, TRANSFORMERS = (WorkerResources(2, 1, MACHINE, engine, "bfloat16").needs() for engine in ("vllm", "transformers"))
NO_CUDA = TorchFacts(cuda="13.0", error="No CUDA GPUs are available")
CPU_WHEEL = TorchFacts(error="Torch not compiled with CUDA enabled")


def worst(facts, needs):
    return max(check_node(facts, needs), key=lambda each: each.severity)


def with_versions(**versions):
    return node(versions=HEALTHY.versions | versions)


def with_free_memory(mib):
    return node(gpus=(HEALTHY.gpus[0], replace(HEALTHY.gpus[1], free_memory=mib)))


# The severity for SFT, GRPO, a sweep on vLLM and one on transformers, and a part of the worst message.
CASES = {
    "healthy": (HEALTHY, [OK] * 4, "2 x NVIDIA H100"),
    "old driver": (node(driver="535.183.01", torch=NO_CUDA), [FATAL] * 4, "needs 580 or newer"),
    "old driver with compatibility libraries": (node(driver="535.183.01"), [OK] * 4, "driver 535"),
    "older CUDA": (node(driver="470.1", torch=replace(NO_CUDA, cuda="12.8")), [FATAL] * 4, "needs 525 or newer"),
    "no fabric manager": (node(torch=replace(NO_CUDA, error="Error 802: not yet")), [FATAL] * 4, "fabricmanager"),
    "torch gives no answer": (node(torch=None), [WARNING] * 4, "crashed or hung"),
    "T4": (node(torch=replace(TORCH, capabilities=(75, 75))), [WARNING, FATAL, FATAL, WARNING], "eval.dtype=float16"),
    "V100": (node(torch=replace(TORCH, capabilities=(70, 70))), [FATAL] * 4, "needs 7.5"),
    "one old GPU": (node(torch=replace(TORCH, capabilities=(90, 61))), [FAILURE] * 4, "capability 6.1"),
    "half full": (with_free_memory(40000), [WARNING, FAILURE, FAILURE, WARNING], "GPU 1 has 39.1 of 79.6 GiB"),
    "full": (with_free_memory(500), [FAILURE] * 4, "End the process"),
    "full, but not ours": (replace(with_free_memory(500), torch=replace(TORCH, uuids=("GPU-a",))), [OK] * 4, "H100"),
    "old transformers": (with_versions(transformers="4.57.6"), [FAILURE] * 4, "is 4.57.6"),
    "too new for VERL": (with_versions(transformers="5.12.0"), [FAILURE, FAILURE, OK, OK], "'.[train]'"),
    "vLLM too new for VERL": (with_versions(vllm="0.31.0"), [OK, FAILURE, OK, OK], "made for vLLM 0.24"),
    "torch upgraded": (with_versions(torch="2.13.0"), [OK, FATAL, FATAL, OK], "torch==2.11.0"),
    "no vLLM": (node(versions={"torch": "2.11.0", "transformers": "5.10.4"}), [OK, FATAL, FATAL, OK], "vllm]"),
    "flash-attn": (
        node(torch=replace(TORCH, flash_attn_error="undefined symbol")),
        [FATAL, FATAL, FATAL, OK],
        "pip uninstall flash-attn",
    ),
    "no compiler": (node(compiler=None), [WARNING, FATAL, FATAL, OK], "apt install gcc"),
    "no headers": (node(compiler_error="Python.h: No such file"), [WARNING, FATAL, FATAL, OK], "python3-dev"),
    "Docker": (node(shared_memory=Folder("/dev/shm", 64 << 20, True)), [FAILURE, FAILURE, WARNING, WARNING], "64.0 M"),
    "small disk": (node(out=Folder("/runs", 5 * GIB, True)), [WARNING] * 4, "only 5.0 GiB"),
    "full TMPDIR": (node(temporary=Folder("/tmp", 1 << 20, True)), [FAILURE] * 4, "Set TMPDIR"),
    "long TMPDIR": (node(temporary=Folder("/x" * 30, 99 * GIB, True)), [OK, FATAL, FATAL, FATAL], "RAY_TMPDIR"),
    "few files": (node(open_files=1024), [WARNING] * 4, "ulimit"),
}


@pytest.mark.parametrize(("facts", "severities", "words"), CASES.values(), ids=CASES)
def test_a_fault_weighs_by_what_the_job_needs(facts, severities, words):
    assert [worst(facts, needs).severity for needs in (SFT, GRPO, VLLM, TRANSFORMERS)] == severities
    assert words in worst(facts, GRPO).message


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        (node(torch=CPU_WHEEL), "this build of torch has no CUDA"),
        (node(torch=NO_CUDA, visible_devices=""), "CUDA_VISIBLE_DEVICES=''"),
        (node(torch=NO_CUDA, visible_devices="2,0"), "CUDA_VISIBLE_DEVICES='2,0'"),
        (node(torch=NO_CUDA, visible_devices="0"), "CUDA does not start"),
    ],
)
def test_gpus_that_torch_cannot_see_fail_unless_the_cpu_was_chosen(facts, words):
    found = worst(facts, Needs())
    assert (found.severity, words in found.cause) == (FAILURE, True)
    assert worst(facts, Needs(cpu_chosen=True)).severity == OK


def test_a_cluster_names_the_nodes_that_differ():
    found = check_nodes([HEALTHY, node(host="two", compiler=None)], VLLM)
    assert [each.cause[:30] for each in found if each.failed] == ["on two: there is no C compiler"]
    assert [each.check for each in found].count("GPUs") == 1


def test_a_job_is_refused_only_for_what_it_cannot_survive(monkeypatch, capsys):
    machine = replace(MACHINE, facts=(node(compiler=None, open_files=1000),))
    for _ in range(2):
        preflight(machine, TRANSFORMERS)
    assert capsys.readouterr().err.count("warning: a process may open only 1,000 files") == 1
    with pytest.raises(UserError, match=f"no C compiler.*{SKIP_VARIABLE}=1"):
        preflight(machine, VLLM)
    monkeypatch.setenv(SKIP_VARIABLE, "1")
    preflight(machine, VLLM)


def test_a_cpu_job_hears_only_of_idle_gpus(capsys):
    machine = Machine(0, 16, facts=(node(torch=CPU_WHEEL, open_files=999),))
    preflight(machine, training_needs(machine, Train(device="cpu"), "sft", {}))
    assert capsys.readouterr().err == ""
    preflight(machine, WorkerResources.of(Eval(), machine).needs())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: the work would run on the CPU, because nvidia-smi lists 2 GPUs")
