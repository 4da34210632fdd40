"""VERL's GRPO trainer, with our saving. This process is its controller, and Ray runs the rest."""

import os
from functools import partial
from typing import Any

import ray
import torch
import transfer_queue
from omegaconf import DictConfig, OmegaConf
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils
from verl.utils.config import validate_config

from tf_train import atomic
from tf_train.errors import RunError
from tf_train.results.rollouts import RolloutStore
from tf_train.runtime.ray_session import ray_session
from tf_train.training import rollout_gap
from tf_train.training.checkpoint_commit import Saver
from tf_train.training.job import TrainerJob
from tf_train.training.trainers.cpu.rollout import BatchingClient
from tf_train.training.trainers.group_sampler import GroupSampler
from tf_train.training.trainers.grpo_worker import TOKEN_ENTROPY, ExportingWorker, is_single_update, name_as_usual
from tf_train.training.verl_config import AGENT_LOOP, grpo_cpus


class SavingGrpoTrainer(PPOTrainerSync):
    def __init__(self, config: DictConfig, job: TrainerJob) -> None:
        super().__init__(config)
        self._job = job
        buffer: Any = self.replay_buffer
        buffer.poll_interval = 0.2
        group_size = config.actor_rollout_ref.rollout.n
        self.replay_buffer: GroupSampler = GroupSampler(buffer, self._add_batch_to_generate, job.plan, group_size)

    @property
    def _step(self) -> int:
        return self._job.plan.start + self.global_steps

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        for role in self.role_worker_mapping:
            if role.name.startswith("Actor"):
                self.role_worker_mapping[role] = ray.remote(ExportingWorker)

    def get_llm_client(self) -> Any:
        if self._job.placement.rolls_out_on_vllm:
            return super().get_llm_client()
        rollouts = self._job.plan.batch_size * self.config.actor_rollout_ref.rollout.n
        return BatchingClient(self.llm_server_manager.server_handles, rollouts)

    def _fetch_one_gen_batch(self) -> Any:
        """Name each prompt by its place in the schedule. VERL's random names would shuffle the batch."""
        batch = super()._fetch_one_gen_batch()
        names = [f"{self.global_steps}-{position:012d}" for position in batch.pop("position").flatten().tolist()]
        tensordict_utils.assign_non_tensor_stack(batch, "uid", names)
        return batch

    def _resolve_filter_groups_metric(self) -> None:
        """Keeps VERL's buffer from filtering, which our sampler does."""

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """VERL averages its entropy as the algorithm does its loss, so that of two algorithms would not compare."""
        if self._is_single_update:
            return batch
        batch = super()._compute_old_log_prob(batch, metrics)
        if "actor/entropy" in metrics:
            own = transfer_queue.kv_batch_get(
                keys=batch.keys, partition_id=batch.partition_id, select_fields=["entropy"]
            )
            metrics[TOKEN_ENTROPY] = torch.cat(own["entropy"].unbind()).float().mean().item()
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        batch = super()._update_actor(batch, metrics)
        if self._is_single_update:
            name_as_usual(metrics)
        return batch

    def on_train_begin(self) -> None:
        self._is_single_update = is_single_update(self.config) and all(self.actor_rollout_wg.use_single_update_loss())
        if self._is_single_update:
            self.config.algorithm.rollout_correction = None  # it would only measure, which the loss now does
            self.config.actor_rollout_ref.actor.calculate_entropy = True
        self._saver = Saver(self._job)  # its clocks start after VERL's set-up

    def on_step_end(self) -> None:
        """Save before the rollout engine wakes and takes its memory back, as VERL does."""
        write_state = self._save_checkpoint if self._saver.needs_state(self._step) else None
        self._saver.save(self._step, write_state, partial(self.actor_rollout_wg.export_checkpoint, self._job))
        super().on_step_end()

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super()._compute_metrics(batch, metrics, *args, **kwargs)
        self._check_rollouts(metrics)
        metrics |= self.replay_buffer.metrics()
        RolloutStore(self._job.run, self._job.plan.name).append(self.replay_buffer.tally(self._step))
        self._saver.end_step(self._step, {k: v for k, v in metrics.items() if not isinstance(v, dict)})

    def _check_rollouts(self, metrics: dict[str, Any]) -> None:
        """Before the step is logged or its save is committed."""
        if rollout_gap.key_that_hides_gap(self._job.plan):
            return
        actor, rollout = self.config.actor_rollout_ref.actor, self.config.actor_rollout_ref.rollout
        dtypes = rollout.dtype, OmegaConf.select(actor, "fsdp_config.mixed_precision.param_dtype", default="bf16")
        in_16_bits = any("16" in dtype for dtype in dtypes)
        if cause := rollout_gap.mismatch(metrics, in_16_bits, rollout.temperature, rollout.top_p):
            raise RunError(
                f"at step {self._step}, {cause}. That step was not kept. Repeat the command to resume with a new "
                "rollout engine. If this comes back, check the machine with `tf-train doctor`, "
                f"or train on all the same with train.verl.grpo.{rollout_gap.SWITCH}=false"
            )


def validate(config: DictConfig) -> None:
    validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))


def train(config: DictConfig, job: TrainerJob) -> None:
    if job.placement.rolls_out_on_vllm:
        import tf_train.training.trainers.vllm_server  # noqa: F401
    validate(config)
    OmegaConf.resolve(config)
    loop = {"name": AGENT_LOOP, "_target_": "tf_train.training.trainers.rollout_loop.GradedRollout"}
    atomic.write_text(job.folder / "agent_loop.yaml", OmegaConf.to_yaml([loop]))
    environment = (
        get_ppo_ray_runtime_env(config)["env_vars"] | job.worker_environment() | {"TRANSFER_QUEUE_ENABLE": "1"}
    )
    placement = job.placement
    cpus = max(grpo_cpus(job.plan, placement), len(os.sched_getaffinity(0)))
    with ray_session(placement.address, cpus, placement.processes, environment, echo_workers=True):
        transfer_queue.init(config.transfer_queue)
        trainer = SavingGrpoTrainer(config, job)
        trainer.init()
        rollouts = AgentLoopManagerTQ.create(
            config=config,
            llm_client=trainer.get_llm_client(),
            teacher_client=None,
            reward_loop_worker_handles=None,
        )
        trainer.fit(rollouts)
        trainer.logger.finish()
        transfer_queue.close()
