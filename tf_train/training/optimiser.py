"""The optimiser, its schedule and the RL algorithm, as VERL reads them from the config that we hand it."""

from omegaconf import OmegaConf

from tf_train.terminal import number_of
from tf_train.training.algorithms import DYNAMIC_SAMPLING, LENGTH_PENALTY
from tf_train.training.job import TrainerJob
from tf_train.training.verl_config import SECTIONS, build_config


def describe_optimiser(job: TrainerJob) -> str:
    optim = OmegaConf.select(build_config(job), SECTIONS[job.plan.method].optim)
    given = {"lr": optim.lr, "weight_decay": optim.weight_decay, **(optim.override_optimizer_config or {})}
    steps = optim.lr_warmup_steps if optim.lr_warmup_steps > 0 else int(optim.lr_warmup_steps_ratio * job.plan.steps)
    warm_up = f"{number_of(steps, 'step')} of warm-up" if steps else "no warm-up"
    if (schedule := optim.warmup_style or optim.lr_scheduler_type) == "cosine":
        schedule = f"cosine to {given['lr'] * (optim.min_lr_ratio or 0):g}"
        schedule += f" (num_cycles {optim.num_cycles:g})" if optim.num_cycles != 0.5 else ""
    clip = optim.clip_grad if optim.get("grad_clip") is None else optim.grad_clip
    return (
        f"{optim.optimizer}: lr {given['lr']:g}, {schedule}, {warm_up}, weight decay {given['weight_decay']:g}, "
        f"gradient norm clipped to {clip:g}"
    )


def describe_algorithm(job: TrainerJob) -> str:
    config, plan = build_config(job), job.plan
    actor, rollout, keys = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, plan.verl_keys
    updates = plan.batch_size // actor.ppo_mini_batch_size * actor.ppo_epochs
    is_scaled = config.algorithm.norm_adv_by_std_in_grpo
    parts = [
        f"{number_of(rollout.n, 'rollout')} a prompt, of up to {plan.max_tokens:,} tokens",
        f"rewarded by {plan.reward or 'the built-in grader'}",
        f"{config.algorithm.adv_estimator} advantages" + ("" if is_scaled else ", unscaled"),
        f"{actor.policy_loss.loss_mode} loss, {actor.loss_agg_mode}",
        f"{number_of(updates, 'update')} a batch",
        f"clipped at -{actor.clip_ratio_low:g} and +{actor.clip_ratio_high:g}" if updates > 1 else "nothing is clipped",
        f"KL loss {actor.kl_loss_coef:g}" if actor.use_kl_loss else "no KL loss",
    ]
    if keys[f"{DYNAMIC_SAMPLING}.enable"]:
        parts.append(f"dynamic sampling from up to {plan.most_batches_a_step} batches a step")
    if keys[f"{LENGTH_PENALTY}.enable"]:
        parts.append(f"a length penalty over the last {keys[f'{LENGTH_PENALTY}.len']:,} tokens")
    return "; ".join(parts)
