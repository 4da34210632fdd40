"""Whether GRPO's rollouts come from the weights that it trains. If not, it optimises another model's responses."""

import math
from collections.abc import Mapping
from typing import Any

from tf_train.training.algorithms import ROLLOUT
from tf_train.training.plan import TrainingPlan

# For each rollout, how far its mean log-probability is from the trainer's, in nats. VERL logs the mean of those.
GAP = "rollout_corr/log_ppl_abs_diff"
SWITCH = f"{ROLLOUT}.calculate_log_probs"
_IN_FLOAT32 = 1e-3
# In 16 bits, a token's error averages out over a response, and leaves a bias. docs/training.md has measured values.
_BIAS, _A_TOKEN = 0.03, 0.15


def mismatch(metrics: Mapping[str, Any], in_16_bits: bool, temperature: float = 1, top_p: float = 1) -> str | None:
    """Of one step, if it is more than rounding explains."""
    rounding = _BIAS + _A_TOKEN / math.sqrt(metrics["response_length/mean"]) if in_16_bits else _IN_FLOAT32
    # A low temperature magnifies the logits' errors. vLLM gives a token's share of the nucleus, and not of all tokens.
    tolerance = rounding / min(1, max(temperature, 0.01)) - math.log(top_p)
    if metrics[GAP] <= tolerance:
        return None
    return (
        f"rollouts do not come from the current weights: their log-probabilities are {metrics[GAP]:.2g} from the "
        f"trainer's, and rounding explains {tolerance:.2g}"
    )


def key_that_hides_gap(plan: TrainingPlan) -> str | None:
    """With one of these, VERL does not measure the gap, or it has no bound."""
    defaults = {
        SWITCH: (True,),
        "algorithm.rollout_correction.bypass_mode": (False,),
        f"{ROLLOUT}.top_k": (-1, 0),
        f"{ROLLOUT}.quantization": (None,),
        f"{ROLLOUT}.logprobs_mode": ("processed_logprobs",),
    }
    return next((key for key, usual in defaults.items() if plan.verl.get(key, usual[0]) not in usual), None)
