import os
import subprocess
import sys
import time

import psutil
from nodes import is_alive

from tf_train.runtime.ray_session import ray_session


def test_workers_get_the_real_home_and_a_job_id_that_no_other_run_has():
    with ray_session(None, 1, 0, {}, echo_workers=False):
        import ray

        seen = ray.remote(lambda: (os.environ["HOME"], ray.get_runtime_context().get_job_id()))
        home, job_id = ray.get(seen.remote())
    assert home == os.environ["HOME"]
    assert job_id != ray.JobID.from_int(1).hex()


def test_no_process_outlives_a_killed_command():
    script = (
        "import time; from tf_train.runtime.ray_session import ray_session\n"
        "with ray_session(None, 1, 0, {}, echo_workers=False):\n"
        "    time.sleep(1); print('started', flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as command:
        assert command.stdout.readline() == b"started\n"
        family = psutil.Process(command.pid).children(recursive=True)
        assert any("agent" in " ".join(each.cmdline()).lower() for each in family)
        command.kill()
    deadline = time.monotonic() + 15
    while (alive := [each for each in family if is_alive(each.pid)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert alive == []
