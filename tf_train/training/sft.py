"""VERL's SFT trainer, with our seed, data order and saving. One of these runs on each GPU."""

from types import SimpleNamespace
from typing import Any

import torch
from omegaconf import DictConfig
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils import tensordict_utils
from verl.utils.distributed import destroy_global_process_group, initialize_global_process_group

from tf_train.training import ledger
from tf_train.training.export import export_checkpoint
from tf_train.training.job import Job
from tf_train.training.safe_loading import allow_trainer_state


class SavingSftTrainer(SFTTrainer):
    def __init__(self, config: DictConfig, job: Job) -> None:
        self._job, self._step = job, job.resume_step
        torch.manual_seed(job.plan.seed)  # LoRA's initial weights
        super().__init__(config)
        self.train_sampler.shuffle = False
        # VERL takes the step from the first "global_step_N" anywhere in the state's path.
        self.resume_global_step = job.resume_step - job.plan.start
        # The loop has no hook after a step, so we wrap the call that makes one, and save from there.
        self._train_batch, self.training_client.train_batch = self.training_client.train_batch, self._train_step
        self._state_handler: Any = self.ckpt_handler
        self.ckpt_handler: Any = SimpleNamespace(save_checkpoint=lambda step: None)

    def _train_step(self, data: Any) -> Any:
        output = self._train_batch(data=data)
        self._step += 1
        job, step = self._job, self._step
        if self.rank == 0:
            ledger.log_step(job, step, tensordict_utils.get(output, "metrics"))
        if job.plan.saves_at(step):
            self._state_handler.save_checkpoint(step=step - job.plan.start)
            export_checkpoint(self.engine.module, job, ledger.staging_folder(job, step))
            if self.rank == 0:
                ledger.commit(job, step)
        return output


def train(config: DictConfig, job: Job) -> None:
    if job.placement.device == "cpu":
        import tf_train.training.cpu.engine  # noqa: F401
    allow_trainer_state()
    initialize_global_process_group()
    SavingSftTrainer(config, job).fit()
    destroy_global_process_group()
