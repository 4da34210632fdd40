"""Peak memory of a sweep over 50 adapters, against one over 5.

python benchmarks/sweep_memory.py DATA
"""

import sys
import tempfile
from pathlib import Path

from trajectories import make_checkpoints
from whole_command import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders, peaks = make_checkpoints(MODEL, Path(scratch), 50, full=False, dtype="float32"), []
        for count in (5, 50):
            command = [sys.executable, "-m", "tf_train", "eval", f"out={scratch}/out{count}", f"data_dir={sys.argv[1]}"]
            command += [f"checkpoints=[{','.join(map(str, folders[:count]))}]", "tasks=[arc_challenge,gsm8k]"]
            status, _, peak = measure([*command, "eval.limit=2", "eval.samples=2", "eval.max_tokens=2"])
            peaks.append(peak if status == 0 else sys.exit(status))
        print(
            f"5 adapters: {peaks[0] / 2**30:.2f} GiB. 50: {peaks[1] / 2**30:.2f} GiB. Ratio: {peaks[1] / peaks[0]:.3f}"
        )
