"""A save, stopped before each of its file operations in turn."""

import json
import os
import shutil
from itertools import count

import pytest
from commands import metrics

from tf_train.checkpoints.checkpoint import saved_steps, step_folder
from tf_train.config.compose import compose_config
from tf_train.errors import RunError
from tf_train.training import checkpoint_commit
from tf_train.training.checkpoint_commit import Saver
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.plan import plan_phases


class Killed(BaseException):
    pass


def job_in(folder, **settings):
    (plan,) = plan_phases(compose_config(["study=sft", "train.data=x", "train.save_every=2", "train.steps=8"])[0])
    job = TrainerJob(str(folder), plan, Placement("cpu", 1, 1), {}, "", 0, 0, **settings)
    job.folder.mkdir(parents=True)
    return job


def step(job, saver, number):
    def write_state():
        job.state_folder(number).mkdir()
        (job.state_folder(number) / "optimiser").write_text("state")

    def export(folder):
        folder.mkdir(parents=True)
        (folder / "weights").write_text(str(number))

    saver.save(number, write_state if saver.needs_state(number) else None, export)
    saver.end_step(number, {"loss": 1.0})


def steps(job, numbers):
    """Those of them at which the state was saved."""
    saver, states = Saver(job), []
    for number in numbers:
        step(job, saver, number)
        states += [number] if (job.state_folder(number) / "optimiser").exists() else []
    return states


@pytest.mark.parametrize(("has_large_state", "end"), [(False, 4), (True, 8)])
def test_a_crash_at_any_point_leaves_the_old_save_or_the_new_one(tmp_path, has_large_state, end):
    outcomes = set()
    for survived in count():
        job = job_in(tmp_path / str(survived), has_large_state=has_large_state)
        saver, calls = Saver(job), count()
        for number in range(1, end):
            if number == 2:
                job.save_request.touch()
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
                step(job, saver, end)
                break
            except Killed:
                pass
        assert max(saved_steps(job.run)) <= checkpoint_commit.read_state(job.run).step
        checkpoint_commit.recover(job.run)
        outcomes.add(last := checkpoint_commit.read_state(job.run).step)
        assert saved_steps(job.run) == list(range(2, last + 1, 2))
        for saved in saved_steps(job.run):
            manifest = json.loads((step_folder(job.run, saved) / "checkpoint.json").read_text())
            weights = (step_folder(job.run, saved) / "weights").read_text()
            assert (manifest["step"], manifest["parent"], weights) == (saved, saved - 2, str(saved))
        assert [line["step"] for line in metrics(job.run.path)] == list(range(1, last + 1))
        assert list(job.folder.glob("*/*")) == [job.state_folder(last) / "optimiser"]
    assert outcomes == {2, end}


def test_the_timer_and_a_request_save_state_but_no_checkpoint(tmp_path):
    timed, asked = job_in(tmp_path / "timed", state_minutes=0), job_in(tmp_path / "asked")
    asked.save_request.touch()
    for job in (timed, asked):
        step(job, Saver(job), 1)
        assert (checkpoint_commit.read_state(job.run).step, saved_steps(job.run)) == (1, [])
    assert not asked.save_request.exists()


def test_a_large_state_is_written_only_when_something_needs_it(tmp_path):
    assert steps(job_in(tmp_path / "small"), range(1, 9)) == [2, 4, 6, 8]
    assert steps(job := job_in(tmp_path / "alone", has_large_state=True), range(1, 9)) == [8]
    assert saved_steps(job.run) == [2, 4, 6, 8]
    assert Saver(job_in(tmp_path / "guarded", has_large_state=True, waits_at=[4])).needs_state(4)
    with (job := job_in(tmp_path / "watched", has_large_state=True)).run.working("eval"):
        assert steps(job, range(1, 9)) == [2, 4, 6, 8]


def test_no_checkpoint_is_published_that_a_resume_would_train_again(tmp_path):
    job = job_in(tmp_path, has_large_state=True)
    steps(job, [1, 2])
    assert saved_steps(job.run) == []
    job.save_request.touch()
    steps(job, range(3, 8))
    assert saved_steps(job.run) == [2]
    checkpoint_commit.recover(job.run)
    assert (checkpoint_commit.last_step(job.run), checkpoint_commit.can_resume(job.run)) == (3, True)
    steps(job, range(4, 9))
    assert (saved_steps(job.run), len(metrics(job.run.path))) == ([2, 4, 6, 8], 8)


def test_a_trainer_writes_nothing_once_another_holds_the_run(tmp_path):
    job = job_in(tmp_path, lease_token="an earlier holder's")
    with job.run.working("train"):
        for number in (1, 2):
            with pytest.raises(RunError, match="taken over"):
                step(job, Saver(job), number)
    assert not job.run.metrics.exists()
    assert list(job.folder.iterdir()) == []
