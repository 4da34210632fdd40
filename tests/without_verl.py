"""In the place of VERL, which takes half a minute to start: leaves an adapter or full weights, as the phase would."""

import shutil
import time
from pathlib import Path

from tiny import load_plainly, make_adapter
from transformers import AutoTokenizer

from tf_train.results.rollouts import RolloutStore
from tf_train.runtime import extras
from tf_train.training import checkpoint_commit, run_trainer
from tf_train.training.phase import Decision


class Trained(list):
    """The jobs that were started. `adapter(job, step)` gives the seed and size of a step's update, or raises."""

    def adapter(self, job, step):
        return {"seed": job.plan.seed + step, "size": job.plan.lr}


def install(patch):
    trained = Trained()

    def train_phase(job, schedule, lock, supervisor):
        trained.append(job)
        schedule.write(job.folder)
        if job.plan.method == "grpo":
            RolloutStore(job.run, job.plan.name).write_problems(schedule.problems())
        job.write()
        job.run.metrics.touch()
        for step in (each for each in job.plan.saved_steps if each > job.resume_step):
            folder, base = checkpoint_commit.staging_folder(job, step), Path(job.base_folder)
            make_adapter(folder, base, **trained.adapter(job, step))
            if not job.plan.lora_rank:
                merged = load_plainly(base, folder).merge_and_unload()
                shutil.rmtree(folder)
                merged.save_pretrained(folder)
                AutoTokenizer.from_pretrained(base).save_pretrained(folder)
            checkpoint_commit.commit(job, step)
            if step in job.waits_at:
                while (decision := supervisor.decide(is_waiting=True)) is Decision.WAIT:
                    time.sleep(0.1)
                if decision is Decision.END:
                    return

    patch.setattr(run_trainer, "train_phase", train_phase)
    patch.setattr(extras, "can_train", lambda: True)
    return trained
