# @package _global_
# Reinforcement learning (GRPO) of model= on train.data=. The reward is 1 if the built-in grader accepts the answer.
out: runs/grpo

phases:
  grpo:
    method: grpo
