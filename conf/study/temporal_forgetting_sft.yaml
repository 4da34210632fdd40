# @package _global_
# temporal_forgetting with supervised fine-tuning. The paper gives no data or hyperparameters for this.
defaults:
  - parts/temporal_forgetting_setup
  - _self_

phases:
  sft:
    method: sft

train:
  data: open-r1/OpenR1-Math-220k:default  # our choice: its column `messages`
  steps: 256         # our choice, to match GRPO's eight checkpoints
  batch_size: 64     # our choice
  lr: 1.0e-5         # our choice
  max_tokens: 16384  # our choice
