# @package _global_
# Supervised fine-tuning of model= on train.data=.
phases:
  sft:
    method: sft
