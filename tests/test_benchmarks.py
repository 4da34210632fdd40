"""The benchmark that is meant for a GPU, at a tiny size, so that it still works on the day when there is one."""

import re
import subprocess
import sys

from commands import CHECKOUT


def test_the_sweep_of_random_weights_runs_beside_lm_eval(tmp_path):
    command = [sys.executable, CHECKOUT / "benchmarks/random_sweep.py", "--tiny", "--work", "arc"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed its probe") == 3
    assert float(re.search(r"Ratio: ([\d.]+)", done.stdout)[1]) > 0
    assert "Largest difference in accuracy: 0.0000" in done.stdout
