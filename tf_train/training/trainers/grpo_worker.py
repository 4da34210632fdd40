"""VERL's GRPO worker, seeded and able to export a checkpoint. One of these runs on each GPU.

With one update a batch, the policy that sampled is the one that is updated, and needs no pass of its own. The update's
log-probabilities stand in for the old ones, and it measures what that pass would have: the entropy, and how far the
rollouts are from the policy.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from verl.single_controller.base.decorator import Dispatch, register
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_corr_metrics_from_logprobs
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import response_from_nested

import tf_train.training.trainers.cpu.rollout  # noqa: F401  # registers itself with VERL
from tf_train.training.job import TrainerJob
from tf_train.training.trainers.export import export_checkpoint
from tf_train.training.trainers.worker_setup import prepare_worker

TOKEN_ENTROPY = "actor/token_entropy"
_NOISE = ("dropout", "pdrop", "jitter")


class ExportingWorker(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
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


def is_single_update(config: DictConfig) -> bool:
    """And nothing but the loss reads the old log-probabilities."""
    actor, algorithm = config.actor_rollout_ref.actor, config.algorithm
    correction = algorithm.rollout_correction or {}
    return (
        (actor.ppo_epochs, actor.ppo_mini_batch_size) == (1, config.data.train_batch_size)
        and not any(correction.get(key) for key in ("bypass_mode", "rollout_is", "rollout_rs"))
        and not (algorithm.use_kl_in_reward or actor.calculate_sum_pi_squared or config.trainer.critic_warmup)
        and not algorithm.filter_groups.enable  # whose batches VERL may pad with rows that have no response
    )


def has_dropout(model: Any) -> bool:
    """Then its log-probabilities in training are not those that it sampled with."""
    settings = model.config.get_text_config().to_dict()
    rates = [value for key, value in settings.items() if any(name in key for name in _NOISE)]
    return any(rates) or any(each.p for each in model.modules() if isinstance(each, torch.nn.Dropout))


def loss_of_single_update(
    loss_function: Callable[..., Any], model_output: dict[str, Any], data: Any, dp_group: Any = None
) -> tuple[torch.Tensor, dict[str, Any]]:
    """`loss_function` is VERL's."""
    mask = data["response_mask"]
    data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), mask)
    loss, metrics = loss_function(model_output=model_output, data=data, dp_group=dp_group)
    entropy = response_from_nested(model_output["entropy"].detach(), mask).values()
    metrics |= {"entropy_sum": entropy.float().sum().item(), "tokens": len(entropy)}
    if "rollout_log_probs" in data.keys():  # noqa: SIM118  # a TensorDict iterates over its rows
        padded = data.select("old_log_probs", "rollout_log_probs", "response_mask").to_padded_tensor()
        metrics |= compute_rollout_corr_metrics_from_logprobs(
            padded["old_log_probs"], padded["rollout_log_probs"], padded["response_mask"]
        )
    return loss, metrics


def name_as_usual(metrics: dict[str, Any]) -> None:
    """VERL has averaged what the loss returned over the micro-batches, and filed it under the actor."""
    metrics[TOKEN_ENTROPY] = metrics.pop("actor/entropy_sum") / metrics.pop("actor/tokens")
    metrics["actor/entropy"] = metrics["actor/entropy_loss"]
    for name in [name for name in metrics if name.startswith("actor/rollout_corr/")]:
        metrics[name.removeprefix("actor/")] = metrics.pop(name)
