"""Stages that hang, crash or compute the wrong thing, and what the doctor says of them."""

import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from commands import wait_until
from nodes import HEALTHY, is_alive

from tf_train.doctor import verification
from tf_train.doctor.bug_report import bug_report
from tf_train.doctor.stage import StageRun, explain, run_stage
from tf_train.doctor.verification import WrongResult

STARTS_A_TRAINER = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(2)
"""


@pytest.mark.parametrize(("ending", "status"), [("time.sleep(600)", None), ("os.kill(os.getpid(), 9)", -9)])
def test_a_stage_that_hangs_or_crashes_leaves_no_process(tmp_path, ending, status):
    run = run_stage([sys.executable, "-c", STARTS_A_TRAINER + ending], tmp_path, tmp_path / "log", 5)
    assert run.status == status
    assert not is_alive(int(run.output))


def test_a_stage_ends_with_a_doctor_that_is_killed(tmp_path):
    script = "import pathlib, tf_train.doctor.stage as s; s.run_stage(['sleep', '600'], '.', pathlib.Path('log'), 600)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as doctor:
        wait_until(lambda: len(psutil.Process(doctor.pid).children()) == 2, doctor)
        family = psutil.Process(doctor.pid).children()
        doctor.kill()
    deadline = time.monotonic() + 15
    while any(is_alive(each.pid) for each in family):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("status", "log", "words"),
    [
        (1, "NCCL error in: utils.cpp\ntorch.OutOfMemoryError: CUDA out of memory. Tried", "another process"),
        (1, "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error", "NCCL_DEBUG=INFO"),
        (1, "ncclSystemError\nError while creating shared memory segment /dev/shm/nccl-a: No space left", "--shm-size"),
        (1, "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda'", "FLASHINFER"),
        (1, "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "ninja on PATH"),
        (1, "RuntimeError: Failed to find C compiler. Please specify via CC", "Install gcc"),
        (1, "main.c:5:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        (1, "NCCL version 2.28.9", "training failed: KeyError: 1 |"),
        (None, "", "usually NCCL"),
        (-9, "", "lack of memory"),
    ],
)
def test_the_cause_is_read_from_the_log(status, log, words):
    run = StageRun(status, 900, "error: training failed: KeyError: 1. Log: /gone/train.log\n")
    assert words in " | ".join(explain(run, log, several_gpus=True))


def test_training_that_ends_well_can_still_be_wrong():
    def steps(name, values, grad_norm=1.0):
        same = {"grad_norm": grad_norm, "response_length/mean": 8}
        return [{"step": n, name: value, **same} for n, value in enumerate(values, 1)]

    gap = "rollout_corr/log_ppl_abs_diff"
    assert "current weights" in verification.verify_grpo(steps(gap, [0.01, 0.01]), "bfloat16")
    with pytest.raises(WrongResult, match="do not come from the current weights"):
        verification.verify_grpo(steps(gap, [0.0, 0.01]), "float32")
    with pytest.raises(WrongResult, match="every gradient was zero"):
        verification.verify_grpo(steps(gap, [0.0, 0.0], grad_norm=0), "float32")
    with pytest.raises(WrongResult, match="did not fall"):
        verification.verify_sft(steps("loss", [5.0, 5.0]))
    with pytest.raises(WrongResult, match="not finite at step 2"):
        verification.verify_sft(steps("loss", [5.0, None]))


def test_an_engine_that_ignores_a_checkpoint_is_caught():
    right = {0: np.array([-5.0, -9.0]), 1: np.array([-2.0, -11.0])}
    rounded, stale = {step: scores + 0.03 for step, scores in right.items()}, {0: right[0], 1: right[0] + 0.03}
    assert "within 0.03" in verification.verify_engines_agree(rounded, right, "bfloat16")
    for scores, dtype in ((rounded, "float32"), (stale, "bfloat16")):
        with pytest.raises(WrongResult, match="from those of transformers"):
            verification.verify_engines_agree(scores, right, dtype)
    with pytest.raises(WrongResult, match="checkpoint 1 scores like the base"):
        verification.verify_checkpoints_differ(stale, 1, "bfloat16")


def test_a_gpu_counts_once_and_only_if_it_scored():
    log = "".join(f"t worker {pid}: starting vllm on a with GPUs {gpu}\n" for pid, gpu in ((1, 0), (2, 1), (3, 0)))
    log += "t worker 1: loaded step 0\nt worker 3: loaded step 2\n"
    assert verification.workers_that_scored(log) == 1
    assert verification.workers_that_scored(log + "t worker 2: loaded step 1\n") == 2


def test_the_bug_report_has_the_first_and_last_errors_and_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijkl")
    monkeypatch.setenv("MY_PROJECT", "unlisted")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    log = "Traceback (most recent call last):\nthe first\n" + "noise\n" * 5000 + "the last, with hf_abcdefghijkl"
    report = bug_report(["FAILED SFT"], {}, [HEALTHY], {"SFT: train.log": log})
    for wanted in ("NCCL_P2P_DISABLE: '1'", "driver: 580.65.06", "the first", "the last, with [HF_TOKEN]"):
        assert wanted in report
    assert "hf_abc" not in report and "unlisted" not in report and report.count("noise") < 300
