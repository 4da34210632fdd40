"""What each `train.algorithm` sets among VERL's keys. Sizes and the optimiser stay the user's, so that they compare."""

import math
from collections.abc import Mapping
from typing import Any

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
DYNAMIC_SAMPLING = "algorithm.filter_groups"
# The keys of VERL's own DAPO recipe. Our rollouts read them, since VERL's reward manager does not run.
LENGTH_PENALTY = "reward.reward_kwargs.overlong_buffer_cfg"
MOST_BATCHES = 10  # that dynamic sampling draws for one step

_OWN_KEYS: dict[str | None, dict[str, Any]] = {
    None: {f"{ACTOR}.use_kl_loss": True},
    # Shao et al. 2024, arXiv:2402.03300
    "grpo": {
        f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean",
        f"{ACTOR}.use_kl_loss": True,
        f"{ACTOR}.kl_loss_coef": 0.04,
    },
    # Yu et al. 2025, arXiv:2503.14476
    "dapo": {
        f"{ACTOR}.clip_ratio_high": 0.28,
        f"{ACTOR}.clip_ratio_c": 10.0,
        f"{DYNAMIC_SAMPLING}.enable": True,
        f"{LENGTH_PENALTY}.enable": True,
    },
    # Zheng et al. 2025, arXiv:2507.18071
    "gspo": {
        f"{ACTOR}.policy_loss.loss_mode": "gspo",
        f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean",
        f"{ACTOR}.clip_ratio_low": 3e-4,
        f"{ACTOR}.clip_ratio_high": 4e-4,
    },
    # Liu et al. 2025, arXiv:2503.20783
    "dr_grpo": {
        f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm",
        "algorithm.norm_adv_by_std_in_grpo": False,
    },
}
# With one update a batch, the policy is still the one that sampled, and nothing is ever clipped.
_UPDATES_A_BATCH: dict[str | None, int] = {"dapo": 16, "gspo": 4}


def algorithm_keys(algorithm: str | None, batch_size: int, max_tokens: int, has_own_reward: bool) -> dict[str, Any]:
    shared = {
        "algorithm.adv_estimator": "grpo",
        f"{ACTOR}.use_kl_loss": False,
        # VERL would divide by the longest response of each micro-batch.
        f"{ACTOR}.loss_scale_factor": max_tokens,
        MINI_BATCH: batch_size // _updates(batch_size, _UPDATES_A_BATCH.get(algorithm, 1)),
        f"{DYNAMIC_SAMPLING}.enable": False,
        f"{DYNAMIC_SAMPLING}.metric": "acc",
        f"{DYNAMIC_SAMPLING}.max_num_gen_batches": MOST_BATCHES,
        f"{LENGTH_PENALTY}.enable": False,
        f"{LENGTH_PENALTY}.len": math.ceil(max_tokens / 5),
        # DAPO's penalty of 1 goes with rewards of -1 and 1. The grader's are 0 and 1.
        f"{LENGTH_PENALTY}.penalty_factor": 1.0 if has_own_reward else 0.5,
    }
    return shared | _OWN_KEYS[algorithm]


def overridden(algorithm: str | None, keys: Mapping[str, Any]) -> list[str]:
    """Those of a user's or a preset's `keys` that make it another algorithm."""
    published = {f"{ACTOR}.use_kl_loss": False} | _OWN_KEYS[algorithm] if algorithm else {}
    return [key for key, value in published.items() if keys.get(key, value) != value]


def _updates(batch_size: int, wanted: int) -> int:
    """The nearest number that divides the batch. Where several are wanted, it is never 1 if it can be more."""
    dividing = [count for count in range(2, batch_size + 1) if batch_size % count == 0 and wanted > 1]
    return min(dividing, key=lambda count: max(count / wanted, wanted / count), default=1)
