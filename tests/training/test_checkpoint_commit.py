"""A save, stopped before each of its file operations in turn."""

import os
import shutil
from itertools import count

import pytest
from commands import metrics

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.config.compose import compose_config
from tf_train.errors import RunError
from tf_train.training import checkpoint_commit
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.plan import plan_phases
from tf_train.training.trainers.saver import Saver


class Killed(BaseException):
    pass


def job_in(folder, **settings):
    (plan,) = plan_phases(compose_config(["study=sft", "train.data=x", "train.save_every=2"])[0])
    job = TrainerJob(str(folder), plan, Placement("cpu", 1, 1), {}, "", 0, 0, **settings)
    job.folder.mkdir(parents=True)
    return job


def step(job, saver, number):
    if saver.is_due(number):
        with saver.saving(number) as checkpoint:
            (checkpoint or job.state_folder(number)).mkdir(parents=True)
            (job.state_folder(number) / "optimiser").write_text("state")
    saver.end_step(number, {"loss": 1.0})


def test_a_crash_at_any_point_leaves_the_old_save_or_the_new_one(tmp_path):
    outcomes = set()
    for survived in count():
        job = job_in(tmp_path / str(survived))
        saver, calls = Saver(job), count()
        for number in (1, 2, 3):
            step(job, saver, number)

        def mortal(operation, calls=calls, survived=survived):
            def call(*args, **kwargs):
                if next(calls) >= survived:
                    raise Killed
                return operation(*args, **kwargs)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for module, name in [(os, "fsync"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")]:
                patch.setattr(module, name, mortal(getattr(module, name)))
            try:
                step(job, saver, 4)
                break
            except Killed:
                pass
        assert max(saved_steps(job.run)) <= checkpoint_commit.read_state(job.run).step
        checkpoint_commit.recover(job.run)
        outcomes.add(last := checkpoint_commit.read_state(job.run).step)
        assert saved_steps(job.run) == list(range(2, last + 1, 2))
        assert [line["step"] for line in metrics(job.run.path)] == list(range(1, last + 1))
        assert list(job.folder.glob("*/optimiser")) == [job.state_folder(last) / "optimiser"]
    assert outcomes == {2, 4}


def test_the_timer_and_a_request_save_state_but_no_checkpoint(tmp_path):
    timed, asked = job_in(tmp_path / "timed", state_minutes=0), job_in(tmp_path / "asked")
    asked.save_request.touch()
    for job in (timed, asked):
        step(job, Saver(job), 1)
        assert (checkpoint_commit.read_state(job.run).step, saved_steps(job.run)) == (1, [])
    assert not asked.save_request.exists()


def test_a_trainer_writes_nothing_once_another_holds_the_run(tmp_path):
    job = job_in(tmp_path, lease_token="an earlier holder's")
    with job.run.working("train"):
        for number in (1, 2):
            with pytest.raises(RunError, match="taken over"):
                step(job, Saver(job), number)
    assert not job.run.metrics.exists()
    assert list(job.folder.iterdir()) == []
