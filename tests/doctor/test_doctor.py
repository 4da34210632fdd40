"""The command, for real."""

import subprocess
from contextlib import chdir, redirect_stderr

import pytest
from commands import TF_TRAIN, snapshot
from nodes import TWO_GPUS, put_on_path
from tiny import make_run, write_rows

from tf_train.cli import execute
from tf_train.config.schema import Config, Eval
from tf_train.doctor import checkup, trial
from tf_train.doctor.checkup import Checkup
from tf_train.doctor.stage import StageRun
from tf_train.doctor.trial import Trial
from tf_train.engines.resources import WorkerResources
from tf_train.runtime.diagnosis import Severity
from tf_train.runtime.machine import Machine
from tf_train.training.rollout_gap import GAP


def check_it_passes_and_leaves_a_run_alone(model, tmp_path, *keys):
    run = make_run(tmp_path / "run", model)
    before = snapshot(run.path)
    done = subprocess.run([*TF_TRAIN, "doctor", f"out={run.path}", *keys], capture_output=True, text=True)
    report = run.path / "tf-train-doctor.txt"
    assert done.returncode == 0, report.read_text()
    for words in ("the loss fell", "from the current weights", "4 models score differently", "1 of 1 scored"):
        assert words in done.stdout and words in report.read_text()
    report.unlink()
    assert snapshot(run.path) == before
    return done.stdout


@pytest.mark.trainer
@pytest.mark.extended
def test_the_cpu_path(model, tmp_path):
    assert "with transformers in float32" in check_it_passes_and_leaves_a_run_alone(model, tmp_path)


@pytest.mark.trainer
@pytest.mark.vllm
@pytest.mark.extended
def test_the_gpu_users_path(vllm_on_cpu, model, tmp_path):
    """SFT on their torch, GRPO of all weights on vLLM, which starts from random ones, and a sweep on both engines."""
    said = check_it_passes_and_leaves_a_run_alone(model, tmp_path, "train.rollout=vllm", "eval.engine=vllm")
    assert "with vllm in float32" in said
    assert "vLLM is within" in said


@pytest.fixture
def doctor(tmp_path, monkeypatch, computed):
    """`doctor()` gives each check's result. Its stages are the real commands, but run in this process."""

    def run_here(command, folder, log, limit_seconds):
        with chdir(folder), log.open("w") as file, redirect_stderr(file):
            status = execute(command[len(TF_TRAIN) :])
        return StageRun(status, 0, log.read_text())

    def doctor():
        found = {each.check: each for each in Checkup(Config(), set(), tmp_path / "out").run()}
        assert list((tmp_path / "out").iterdir()) == []
        return found

    monkeypatch.setattr(trial, "run_stage", run_here)
    return doctor


@pytest.mark.verl
def test_the_trial_verifies_each_stage_and_sweeps_the_checkpoints_of_both(doctor, trained, computed):
    def train(job, step):
        """The loss falls, and GRPO's last rollouts come from other weights."""
        rollouts = {"grad_norm": 1, "response_length/mean": 8}
        lines = [{"step": n, "loss": 5 - n, GAP: 0.5 * (n == 2), **rollouts} for n in (1, 2)]
        write_rows(job.run.metrics, lines)
        return {"seed": step, "size": 0.05}

    trained.adapter = train
    found = doctor()
    assert [job.plan.method for job in trained] == ["sft", "grpo"]
    assert [found[check].failed for check in ("SFT", "GRPO", "sweep", "workers")] == [False, True, False, False]
    assert "do not come from the current weights" in found["GRPO"].cause
    assert {job.checkpoint.step: job.checkpoint.adapter for job in computed} == {0: False, 1: True, 2: False, 3: False}


def test_without_verl_the_trial_is_a_sweep_and_a_worker_that_needed_a_retry_fails_it(doctor, computed, monkeypatch):
    monkeypatch.setattr(checkup, "can_train", lambda: False)
    losses = iter([True])
    computed.interfere = lambda job: next(losses, False)
    found = doctor()
    assert [found[check].severity for check in ("training", "sweep", "workers")] == [
        Severity.WARNING,
        Severity.OK,
        Severity.FAILURE,
    ]
    assert "SFT" not in found


@pytest.mark.verl
def test_a_stage_that_fails_is_explained_and_its_log_kept(tmp_path):
    tried = Trial(tmp_path, {"train.processes": 3}, 2, False, WorkerResources.of(Eval(), Machine(0, 1)))
    found = tried.sft()
    assert found.failed and "3 processes cannot share equally" in found.cause
    assert "error: train.batch_size=8" in tried.logs["SFT: output"]


def test_a_dry_run_checks_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(["doctor", "dry_run=true", "out=runs/first"]) == 0
    assert f"free for {tmp_path}/runs/first" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_gpus_that_would_go_unused_fail_it(tmp_path, monkeypatch, capsys):
    put_on_path(monkeypatch, tmp_path, "nvidia-smi", TWO_GPUS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert execute(["doctor", f"out={tmp_path}/out"]) == 1
    said = capsys.readouterr()
    assert "FAILED  GPUs           the work would run on the CPU" in said.out
    assert said.err.endswith("error: these checks failed: GPUs.\n")
    assert "NVIDIA A100" in (tmp_path / "out/tf-train-doctor.txt").read_text()


def test_a_folder_that_cannot_be_made_fails_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert execute(["doctor", f"out={tmp_path}/file/out"]) == 1
    (report,) = tmp_path.glob("tf-train-*/tf-train-doctor.txt")
    assert str(report) in capsys.readouterr().err
    assert f"cannot write {tmp_path}/file/out" in report.read_text()
