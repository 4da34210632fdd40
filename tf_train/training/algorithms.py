"""GRPO's keys in VERL: what each `train.algorithm` sets, and which would change nothing or fail in mid-training.

An algorithm leaves sizes and the optimiser to the user, so that algorithms compare.
"""

import math
from collections.abc import Mapping
from typing import Any

from tf_train.errors import UserError, did_you_mean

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
_PREFIX, _ESTIMATOR = "train.verl.grpo.", "algorithm.adv_estimator"
_NO_VALIDATION = "VERL's validation does not run. Score a file with tasks= and eval.samples, or set train.holdout."
_OWN_REWARD = "VERL's rewards do not run. Use train.reward for a function, and train.algorithm=dapo for DAPO."
_ONE_TURN = "a rollout is one response, in our own loop."
_SYNCHRONOUS = "rollouts and updates take turns, and a failed rollout stops the run."
# The first that a key is, or lies in, decides. With None, it is read.
_UNREAD: dict[str, str | None] = {
    **dict.fromkeys(("data.max_prompt_length", "data.dataloader_num_workers"), None),
    **dict.fromkeys((f"{LENGTH_PENALTY}.{name}" for name in ("enable", "len", "penalty_factor")), None),
    **dict.fromkeys(("data.val_batch_size", "data.val_max_samples", "data.validation_shuffle"), _NO_VALIDATION),
    **dict.fromkeys(("trainer.validation_data_dir", "trainer.log_val_generations", "trainer.val_only"), _NO_VALIDATION),
    f"{ROLLOUT}.val_kwargs": _NO_VALIDATION,
    **dict.fromkeys(("reward", "reward_model", "custom_reward_function", "sandbox_fusion"), _OWN_REWARD),
    **dict.fromkeys(
        ("data.gen_batch_size", f"{DYNAMIC_SAMPLING}.max_inflight_gen_batches", f"{ROLLOUT}.over_sample_rate"),
        f"dynamic sampling draws whole batches, up to {_PREFIX}{DYNAMIC_SAMPLING}.max_num_gen_batches of them.",
    ),
    "data": "tf-train reads and tokenises the rows. Use train.data, train.columns and train.max_tokens.",
    f"{ROLLOUT}.multi_turn": _ONE_TURN,
    f"{ROLLOUT}.do_sample": f"rollouts are always sampled. Use {_PREFIX}{ROLLOUT}.temperature.",
    f"{ACTOR}.clip_ratio": f"VERL reads {_PREFIX}{ACTOR}.clip_ratio_low and clip_ratio_high. Set both.",
    f"{ACTOR}.grad_clip": f"VERL reads {_PREFIX}{ACTOR}.optim.clip_grad.",
    "trainer.balance_batch": "batches are always balanced.",
    "trainer.checkpoint_callback_class": "tf-train saves the checkpoints. To act on each, use eval.watch.",
    "trainer.v1": _SYNCHRONOUS,
    "ray_kwargs": "tf-train starts Ray. To use your own cluster, set ray_address.",
}
# A key, and the values of another without one of which nothing reads it.
_ON = (True,)
_NEEDS: dict[str, tuple[str, tuple[object, ...]]] = {
    f"{ACTOR}.kl_loss_coef": (f"{ACTOR}.use_kl_loss", _ON),
    f"{ACTOR}.kl_loss_type": (f"{ACTOR}.use_kl_loss", _ON),
    f"{ACTOR}.loss_scale_factor": (f"{ACTOR}.loss_agg_mode", ("seq-mean-token-sum-norm",)),
    "algorithm.kl_ctrl": ("algorithm.use_kl_in_reward", _ON),
    "algorithm.kl_penalty": ("algorithm.use_kl_in_reward", _ON),
    "algorithm.gamma": (_ESTIMATOR, ("gae", "reinforce_plus_plus")),
    "algorithm.lam": (_ESTIMATOR, ("gae",)),
    "critic": (_ESTIMATOR, ("gae",)),
    DYNAMIC_SAMPLING: (f"{DYNAMIC_SAMPLING}.enable", _ON),
    LENGTH_PENALTY: (f"{LENGTH_PENALTY}.enable", _ON),
}
# VERL's synchronous trainer does not fetch what these need.
_UNSERVED_ESTIMATORS = ("remax", "gdpo", "optimal_token_baseline", "tir_optimal_token_baseline")
_BUILT_IN_METRICS = ("acc", "score", "reward")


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


def why_unread(key: str, own: Mapping[str, Any], algorithm: str | None) -> str | None:
    """`own` are all of the user's keys for the phase."""
    keys = algorithm_keys(algorithm, 1, 1, has_own_reward=False) | dict(own)
    if reason := next((reason for section, reason in _UNREAD.items() if _lies_in(key, section)), None):
        return reason
    for section, (switch, values) in _NEEDS.items():
        if _lies_in(key, section) and keys.get(switch) not in values and not (values == _ON and switch in own):
            return f"it needs {_PREFIX}{switch}={' or '.join(map(str, values)).lower()}."
    return None


def check_values(keys: Mapping[str, Any], max_tokens: int, has_own_reward: bool) -> None:
    """`keys` are a phase's algorithm's, with the user's over them."""
    if (estimator := keys[_ESTIMATOR]) in _UNSERVED_ESTIMATORS:
        raise UserError(f"{_PREFIX}{_ESTIMATOR}={estimator} does not run in VERL's synchronous trainer.")
    if estimator == "gae" and "critic.model.path" not in keys:
        raise UserError(f"{_PREFIX}{_ESTIMATOR}=gae needs a critic. Set {_PREFIX}critic.model.path.")
    metric = keys[f"{DYNAMIC_SAMPLING}.metric"]
    if keys[f"{DYNAMIC_SAMPLING}.enable"] and metric not in _BUILT_IN_METRICS and not has_own_reward:
        raise UserError(
            f"{_PREFIX}{DYNAMIC_SAMPLING}.metric={metric}: the built-in reward has no such part."
            f"{did_you_mean(str(metric), _BUILT_IN_METRICS)} Choose from: {', '.join(_BUILT_IN_METRICS)}."
        )
    limits = {
        f"{DYNAMIC_SAMPLING}.max_num_gen_batches": (int, 0, 100),
        f"{LENGTH_PENALTY}.len": (int, 1, max_tokens),
        f"{LENGTH_PENALTY}.penalty_factor": (float, 0, math.inf),
    }
    for key, (kind, least, most) in limits.items():
        if type(keys[key]) not in (int, kind) or not least <= keys[key] <= most:
            number = "a whole number" if kind is int else "a number"
            raise UserError(f"{_PREFIX}{key}={keys[key]} must be {number} from {least} to {most}.")
    if type(keys[f"{LENGTH_PENALTY}.enable"]) is not bool:
        raise UserError(f"{_PREFIX}{LENGTH_PENALTY}.enable must be true or false.")


def _lies_in(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")
