"""VERL's SFT trainers for one node and for a Ray cluster, with our seed, data order, loss and saving."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
import torch
from omegaconf import DictConfig
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer import sft_trainer, sft_trainer_ray
from verl.utils import tensordict_utils
from verl.utils.distributed import destroy_global_process_group, initialize_global_process_group
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig

from tf_train.runtime.ray_session import ray_session
from tf_train.training.checkpoint_commit import Saver
from tf_train.training.job import TrainerJob
from tf_train.training.trainers.export import export_checkpoint
from tf_train.training.trainers.losses import ANCHOR_LOSS, WEIGHS_BY_ENTROPY, sft_loss
from tf_train.training.trainers.worker_setup import prepare_worker


def _collate_sequences(collate: Callable[[list[Any]], Any], items: list[list[Any]]) -> Any:
    return collate([sequence for item in items for sequence in item])


class SavesAfterSteps:
    """For both of VERL's SFT trainers. Their loops have no hook after a step, so we wrap the call that makes one."""

    collate_fn: Any
    train_dataset: Any
    train_sampler: Any
    train_dataloader: Any
    training_client: Any
    ckpt_handler: Any

    def take_over_saving(self, job: TrainerJob) -> None:
        self._job, self._step, self._saver = job, job.resume_step, Saver(job)
        self.training_client.set_loss_fn(loss_fn=sft_loss)
        self.train_sampler.shuffle = False
        self.train_dataset.processes = job.placement.world_size
        self.train_dataloader.collate_fn = partial(_collate_sequences, self.collate_fn)
        # Starting to iterate draws a number. From the global generator, that would shift dropout after a resume.
        self.train_dataloader.generator = torch.Generator()
        # VERL takes the step from the first "global_step_N" anywhere in the state's path.
        self.resume_global_step = job.resume_step - job.plan.start
        self._train_batch, self.training_client.train_batch = self.training_client.train_batch, self._train_step
        self._state_handler, self.ckpt_handler = self.ckpt_handler, SimpleNamespace(save_checkpoint=lambda step: None)

    def _train_step(self, data: Any) -> Any:
        raise NotImplementedError

    def _start_step(self, data: Any) -> Any:
        self._step += 1
        tensordict_utils.assign_non_tensor(data, **{WEIGHS_BY_ENTROPY: self._job.plan.eaft})
        return self._train_batch(data)  # on a cluster, VERL deals out only a batch that is passed by position

    def _metrics(self, output: Any) -> dict[str, Any]:
        """Changed in place, since VERL logs them too. It gives the anchor's loss by process and micro-batch."""
        metrics = tensordict_utils.get(output, "metrics")
        if parts := metrics.pop(ANCHOR_LOSS, None):
            metrics["anchor_kl"] = float(np.hstack(parts).sum()) / self._job.plan.anchor
        return metrics

    def _save(self, with_state: bool, export: Callable[[Path], None]) -> None:
        write_state = partial(self._state_handler.save_checkpoint, step=self._step - self._job.plan.start)
        self._saver.save(self._step, write_state if with_state else None, export)


class NodeSftTrainer(SavesAfterSteps, sft_trainer.SFTTrainer):
    """One of these runs on each GPU."""

    def _train_step(self, data: Any) -> Any:
        output = self._start_step(data)
        # The first process decides, since timers differ.
        with_state = torch.tensor(self._saver.needs_state(self._step), dtype=torch.int32)
        torch.distributed.broadcast(with_state, src=0)
        self._save(bool(with_state), partial(export_checkpoint, self.engine.module, self._job))
        if self.rank == 0:
            self._saver.end_step(self._step, self._metrics(output))
        return output


class ExportingSftWorker(TrainingWorker):
    def __init__(self, config: TrainingWorkerConfig, seed: int) -> None:
        prepare_worker(seed)
        super().__init__(config)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def export_checkpoint(self, job: TrainerJob, folder: Path) -> None:
        export_checkpoint(self.engine.module, job, folder)


class ClusterSftTrainer(SavesAfterSteps, sft_trainer_ray.SFTTrainer):
    """The controller. A Ray worker runs on each GPU."""

    def _build_engine(self) -> None:
        """VERL's own reserves ten CPUs beside each GPU, and waits for ever on a node that has fewer."""
        trainer = self.config.trainer
        config = TrainingWorkerConfig(
            model_type="language_model",
            model_config=self.model_config,
            engine_config=self.engine_config,
            optimizer_config=self.optimizer_config,
            checkpoint_config=self.checkpoint_config,
            profiler_config=self.profiler_config,
        )
        self.training_client = RayWorkerGroup(
            resource_pool=RayResourcePool([trainer.n_gpus_per_node] * trainer.nnodes, max_colocate_count=1),
            ray_cls_with_init=RayClassWithInitArgs(ray.remote(ExportingSftWorker), config=config, seed=trainer.seed),
            device_name=trainer.device,
        )
        self.training_client.reset()

    def _train_step(self, data: Any) -> Any:
        output = self._start_step(data).get()
        self._save(self._saver.needs_state(self._step), partial(self.training_client.export_checkpoint, self._job))
        self._saver.end_step(self._step, self._metrics(output))
        return SimpleNamespace(get=lambda: output)


def train(config: DictConfig, job: TrainerJob) -> None:
    if job.placement.address:
        _train_on_cluster(config, job)
        return
    initialize_global_process_group()
    prepare_worker(job.plan.seed)
    trainer = NodeSftTrainer(config)
    trainer.take_over_saving(job)
    trainer.fit()
    destroy_global_process_group()


def _train_on_cluster(config: DictConfig, job: TrainerJob) -> None:
    with ray_session(job.placement.address, 0, 0, job.worker_environment(), echo_workers=True):
        trainer = ClusterSftTrainer(config)
        trainer.take_over_saving(job)
        trainer.train_dataloader.num_workers = 0  # the rows are tokens already
        trainer.device_name = "cpu"  # the controller needs no GPU to add up token counts
        trainer.fit()
