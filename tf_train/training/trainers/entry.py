"""Where a trainer process starts: `python -m tf_train.training.trainers.entry JOB_FOLDER`.

Standard input is a socket to the command that started it. The cause of a failure goes back on it, which works
on a full disk too, and its closing says that the command has died.
"""

import os
import sys
import threading
import traceback
from importlib import import_module

from omegaconf import OmegaConf

from tf_train.checkpoints.transformers_faults import mend_transformers
from tf_train.errors import root_cause
from tf_train.runtime.environment import importing_libraries, prepare_process
from tf_train.training.job import TrainerJob
from tf_train.training.processes import kill_family


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        prepare_process()
        job = TrainerJob.read(sys.argv[1])
        config = OmegaConf.load(job.folder / "verl.yaml")
        OmegaConf.set_struct(config, True)
        with importing_libraries():
            trainer = import_module(f"tf_train.training.trainers.{job.plan.method}")
            mend_transformers()
        trainer.train(config, job)
    except BaseException as error:
        try:
            os.write(0, f"{root_cause(error)[:1000]}\n".encode(errors="replace"))
            traceback.print_exc()
        finally:
            os._exit(1)  # a clean exit would wait for peers that are stuck in a collective


def _die_with_parent() -> None:
    try:
        os.read(0, 1)
    finally:
        kill_family(os.getpid())


if __name__ == "__main__":
    main()
