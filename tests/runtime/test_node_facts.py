"""Gathering facts from stand-in programs, and where the commands act on them."""

import os
import shutil

import pytest
import workers
from commands import tf_train
from nodes import TWO_GPUS, node, put_on_path
from tiny import make_run, sums, write_rows

from tf_train import TemporalSampler
from tf_train.errors import UserError
from tf_train.runtime.machine import Machine
from tf_train.runtime.node_facts import Gpu, TorchFacts, gather


def test_gpus_that_only_nvidia_smi_sees_and_a_broken_flash_attn(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "nvidia-smi", TWO_GPUS)
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    facts = gather(tmp_path / "not/yet")
    assert facts.driver == "535.183.01"
    assert facts.gpus == (Gpu("0", "GPU-a", "NVIDIA A100", 81920, 81000), Gpu("1", "GPU-b", "NVIDIA A100", None, None))
    assert facts.torch.error and not facts.torch.capabilities
    assert facts.torch.flash_attn_error == "undefined symbol: _ZN3c10"
    assert "vllm" in facts.required and not {"pytest", "verl"} & facts.required.keys()
    assert "verl" in facts.required_to_train
    assert {">=5.5.3", "<5.11"} <= set(facts.required_to_train["transformers"].split(","))
    assert facts.out.writable and not (tmp_path / "not").exists()


def test_a_failing_nvidia_smi_is_quoted(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert gather(tmp_path).nvidia_smi_error == "Driver/library version mismatch"


def test_the_compiler_is_found_as_triton_finds_it(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gather(tmp_path).compiler is None
    put_on_path(monkeypatch, tmp_path, "clang", "echo 'a.c:1: fatal error: Python.h: No such file' >&2; exit 1")
    assert "Python.h: No such file" in gather(tmp_path).compiler_error
    monkeypatch.setenv("CC", "/no/such/cc")
    assert "/no/such/cc" in gather(tmp_path).compiler_error


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_real_compiler_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    assert gather(tmp_path).compiler_error is None


def test_a_broken_node_stops_new_work_but_not_a_command_that_is_done(model, tmp_path, monkeypatch, refused, capsys):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "out", model, steps=[2])
    write_rows(tmp_path / "sums.jsonl", sums([(1, 1), (1, 2)]))
    keys = ["tasks=[sums.jsonl]", "eval.max_tokens=2", "eval.engine=transformers", "eval.dtype=float32"]
    with pytest.MonkeyPatch.context() as patch:
        workers.watch(patch)
        tf_train("eval", "out=out", *keys, "eval.limit=1")
    facts = node(driver="535.1", torch=TorchFacts(cuda="13.0", error="too old"))
    monkeypatch.setattr(Machine, "here", lambda: Machine(2, 2, facts=(facts,)))
    capsys.readouterr()
    tf_train("eval", "out=out", *keys, "eval.limit=1")
    assert "already done" in capsys.readouterr().err
    tf_train("eval", "out=out", *keys, "eval.limit=2", status=2)
    assert "driver 535.1 is too old" in capsys.readouterr().err
    training = ["study=sft", f"model={model}", "train.data=sums.jsonl", "train.batch_size=2"]
    assert "driver 535.1 is too old" in refused("train", "out=new", *training)
    with pytest.raises(UserError, match=r"driver 535\.1 is too old"), TemporalSampler("out", k=1) as sampler:
        sampler.sample("1+1=")
