# @package _global_
# GRPO as in "Temporal Sampling for Forgotten Reasoning in LLMs" (Li et al. 2025, arXiv:2505.20196).
# Values are the paper's, except those marked as our choice.
defaults:
  - parts/temporal_forgetting_setup
  - _self_

phases:
  grpo:
    method: grpo

train:
  data: deepscaler
  batch_size: 128
  lr: 1.0e-6
  max_tokens: 8192
  verl:
    grpo:
      data:
        max_prompt_length: 1024
      actor_rollout_ref:
        actor:
          ppo_mini_batch_size: 64
          use_kl_loss: true
          kl_loss_coef: 0.001
          kl_loss_type: low_var_kl
        rollout:
          n: 8
          temperature: 0.6
