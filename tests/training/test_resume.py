"""One SFT study, stopped in every way, against the same study left alone."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest
import torch
from commands import CHECKOUT, PATH, TF_TRAIN, metrics, snapshot, tf_train, wait_until
from safetensors.torch import load_file
from tiny import make_model, sums, write_rows

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.run_folder.folder import RunFolder
from tf_train.training.checkpoint_commit import last_step, read_state
from tf_train.training.job import TrainerJob

pytestmark = pytest.mark.trainer

# An epoch is 10 steps, so every checkpoint falls on an epoch's end.
STUDY = """\
train: {{data: {data}, batch_size: 2, lr: 0.003, save_every: 30, verl: {{sft: {{optim.lr_scheduler_type: cosine}}}}}}
phases:
  first: {{method: sft, steps: 160}}
  second: {{method: sft, steps: 5, data: {more}}}
"""


@contextmanager
def running(command, **options):
    """Afterwards, nothing that it started may be left."""
    process = psutil.Popen([str(part) for part in command], **options)
    process.family = []
    try:
        yield process
        process.wait(120)
        assert psutil.wait_procs([p for p in process.family if p.is_running() and p.status() != "zombie"], 10)[1] == []
    finally:
        for each in [*process.family, process]:
            if each.is_running():
                each.kill()


def stop(process, number, condition):
    wait_until(condition, process)
    process.family = process.children(recursive=True)
    assert process.family
    process.send_signal(number)


def test_any_stop_resumes_to_the_same_weights(tmp_path, refused, capsys):
    model = make_model(tmp_path / "model", attention_dropout=0.1)  # so that the random state matters too
    data = write_rows(tmp_path / "sums.jsonl", sums((a, b) for a in range(4) for b in range(5)))
    (tmp_path / "study.yaml").write_text(
        STUDY.format(data=data, more=write_rows(tmp_path / "more.jsonl", sums([(9, 9)])))
    )
    keys = ["train", f"study={tmp_path / 'study.yaml'}", f"model={model}"]
    run, whole = RunFolder(tmp_path / "stopped"), RunFolder(tmp_path / "whole")
    command = [*TF_TRAIN, *keys, f"out={run.path}"]
    tf_train(*keys, f"out={whole.path}")

    def status():
        capsys.readouterr()
        tf_train("status", f"out={run.path}")
        return capsys.readouterr().out

    # The command is killed in a step. Its trainer goes with it, and while they live nobody else may train.
    with running(command) as process:
        wait_until(lambda: (run.logs / "train.log").exists(), process)
        assert f"Training: running (process {process.pid}" in status()
        assert "in use by another tf-train train" in refused(*keys, f"out={run.path}")
        stop(process, signal.SIGKILL, lambda: last_step(run) >= 30 and len(run.read_metrics()[0]) > 33)
    assert "Training: stopped" in status()
    assert f"it would resume after step {last_step(run)}" in status()
    published = snapshot(run.checkpoints)

    # The trainer is killed in a save.
    before = last_step(run)
    with running(command) as process:
        wait_until(lambda: TrainerJob.read(run.trainer / "first").resume_step == before and process.children(), process)
        (trainer,) = process.children()
        wait_until((run.trainer / f"first/global_step_{before + 30}").exists, process)
        trainer.kill()
    assert (process.returncode, last_step(run), snapshot(run.checkpoints)) == (1, before, published)
    assert "Training: failed: training failed: the trainer was killed" in status()

    # Slurm warns, and the job saves between two checkpoints and asks to be requeued.
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >"{tmp_path}/asked"\n')
    (tmp_path / "scontrol").chmod(0o755)
    slurm = os.environ | {"PATH": f"{tmp_path}:{PATH}", "SLURM_JOB_ID": "17", "SLURM_JOB_NUM_NODES": "1"}
    with running([CHECKOUT / "launch/slurm.sh", *keys, f"out={run.path}"], env=slurm) as process:
        stop(process, signal.SIGUSR1, lambda: len(run.read_metrics()[0]) > before)
    assert (process.returncode, (tmp_path / "asked").read_text()) == (75, "requeue 17\n")
    assert before < read_state(run).step == len(metrics(run.path))

    # Ctrl-C at an epoch's end, then SIGTERM between the phases.
    before = len(saved_steps(run))
    with running(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        stop(process, signal.SIGINT, lambda: len(saved_steps(run)) > before)
    assert (process.returncode, last_step(run) % 10) == (130, 0)
    with running(command) as process:
        stop(process, signal.SIGTERM, lambda: (run.trainer / "second/verl.yaml").exists() and process.children())
    assert (process.returncode, last_step(run)) == (143, 160)

    tf_train(*keys, f"out={run.path}")
    assert "Training: done" in status()
    assert saved_steps(run) == saved_steps(whole) == [30, 60, 90, 120, 150, 160, 165]
    assert published.items() <= snapshot(run.checkpoints).items()
    assert [path.name for path in run.trainer.glob("*/global_step_*")] == ["global_step_5"]
    for step in saved_steps(run):
        ours, theirs = (load_file(each.checkpoints / f"step_{step}/model.safetensors") for each in (run, whole))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    losses = [[line["loss"] for line in metrics(each.path)] for each in (run, whole)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
