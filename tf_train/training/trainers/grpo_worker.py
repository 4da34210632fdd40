"""VERL's GRPO worker, seeded and able to export a checkpoint. One of these runs on each GPU."""

from functools import partial
from pathlib import Path
from typing import Any

from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.device import get_device_name
from verl.workers.engine_workers import ActorRolloutRefWorker

from tf_train.training.job import TrainerJob
from tf_train.training.trainers.export import export_checkpoint
from tf_train.training.trainers.single_update import has_dropout, loss_of_single_update
from tf_train.training.trainers.worker_setup import prepare_worker


class ExportingWorker(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        if get_device_name() == "cpu":
            import tf_train.training.trainers.cpu.rollout  # noqa: F401
        prepare_worker(self.config.rollout.seed)
        super().init_model()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def use_single_update_loss(self) -> bool:
        """Whether the model allows it. In VERL's own layouts, the entropy would keep a second copy of the logits."""
        engine = self.actor.engine
        if is_possible := not (has_dropout(engine.module) or engine.verl_lays_out):
            self.actor.set_loss_fn(partial(loss_of_single_update, self.loss_fn))
        return is_possible

    @register(dispatch_mode=Dispatch.DIRECT_ROLLOUT_METHOD)
    def roll_out(self, requests: list[Any]) -> list[Any]:
        """On a CPU. It runs on the thread that trains, since a second team of OpenMP threads would slow both."""
        return self.rollout.generate(requests)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def export_checkpoint(self, job: TrainerJob, folder: Path) -> None:
        export_checkpoint(self.actor.engine.module, job, folder)
