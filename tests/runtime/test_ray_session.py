import os

from tf_train.runtime.ray_session import ray_session


def test_workers_get_the_real_home_and_a_job_id_that_no_other_run_has():
    with ray_session(None, 1, 0, {}, echo_workers=False):
        import ray

        seen = ray.remote(lambda: (os.environ["HOME"], ray.get_runtime_context().get_job_id()))
        home, job_id = ray.get(seen.remote())
    assert home == os.environ["HOME"]
    assert job_id != ray.JobID.from_int(1).hex()
