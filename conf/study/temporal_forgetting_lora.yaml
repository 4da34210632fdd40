# @package _global_
# temporal_forgetting with LoRA, so that each checkpoint is only an adapter.
defaults:
  - temporal_forgetting
  - _self_

train:
  lora_rank: 32  # our choice; alpha is then 64
  lr: 1.0e-5     # our choice
