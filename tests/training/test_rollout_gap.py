import pytest

from tf_train.config.compose import compose_config
from tf_train.training.plan import plan_phases
from tf_train.training.rollout_gap import GAP, key_that_hides_gap, mismatch


def step(gap, tokens):
    return {GAP: gap, "response_length/mean": tokens}


# The worst batches of SmolLM2-135M-Instruct in bfloat16, in docs/training.md.
@pytest.mark.parametrize(("tokens", "gap"), [(1, 0.064), (4, 0.027), (16, 0.012), (64, 0.005)])
def test_twice_the_noise_of_a_real_model_passes_in_16_bits_alone(tokens, gap):
    assert mismatch(step(2 * gap, tokens), in_16_bits=True) is None
    assert mismatch(step(gap, tokens), in_16_bits=False)


@pytest.mark.parametrize("gap", [0.05, float("nan")])
def test_a_gap_that_long_rollouts_would_average_out_does_not_pass(gap):
    assert "do not come from the current weights" in mismatch(step(gap, 256), in_16_bits=True)


def test_a_nucleus_may_leave_out_a_tenth_of_the_probability():
    assert mismatch(step(0.1, 256), in_16_bits=False, top_p=0.9) is None
    assert mismatch(step(0.12, 256), in_16_bits=False, top_p=0.9)


@pytest.mark.parametrize(("value", "hides"), [(-1, False), (20, True)])
def test_top_k_leaves_the_gap_without_a_bound(value, hides):
    key = "actor_rollout_ref.rollout.top_k"
    (plan,) = plan_phases(compose_config(["study=grpo", "train.data=x", f"train.verl.grpo.{key}={value}"])[0])
    assert key_that_hides_gap(plan) == (key if hides else None)
