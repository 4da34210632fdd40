# @package _global_
# Reinforcement learning of model= on train.data=, rewarded by the grader that evaluation uses.
phases:
  grpo:
    method: grpo
