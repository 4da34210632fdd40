"""VERL's SFT trainer for a Ray cluster. This process is its controller, and a Ray worker runs on each GPU."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from omegaconf import DictConfig
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer.sft_trainer_ray import SFTTrainer
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig

from tf_train.runtime.ray_session import ray_session
from tf_train.training.job import TrainerJob
from tf_train.training.trainers.export import export_checkpoint
from tf_train.training.trainers.sft import SavesAfterSteps
from tf_train.training.trainers.worker_setup import prepare_worker


class ExportingSftWorker(TrainingWorker):
    def __init__(self, config: TrainingWorkerConfig, seed: int) -> None:
        prepare_worker(seed)
        super().__init__(config)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def export_checkpoint(self, job: TrainerJob, folder: Path) -> None:
        export_checkpoint(self.engine.module, job, folder)


class ClusterSftTrainer(SavesAfterSteps, SFTTrainer):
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
    with ray_session(job.placement.address, 0, 0, job.worker_environment(), echo_workers=True):
        trainer = ClusterSftTrainer(config)
        trainer.take_over_saving(job)
        trainer.train_dataloader.num_workers = 0  # the rows are tokens already
        trainer.device_name = "cpu"  # the controller needs no GPU to add up token counts
        trainer.fit()
