"""The optimiser and its schedule, as VERL's FSDP engine reads them from the config that we hand it."""

from tf_train.terminal import number_of
from tf_train.training.job import TrainerJob
from tf_train.training.verl_config import build_config


def describe_optimiser(job: TrainerJob) -> str:
    config = build_config(job)
    optim = config.optim if job.plan.method == "sft" else config.actor_rollout_ref.actor.optim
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
