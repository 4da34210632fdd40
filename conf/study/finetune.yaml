# @package _global_
# What did my fine-tune gain, and what did it lose? Supervised fine-tuning, scored on held-out rows, on general
# prompts and on a chat model's abilities. It needs only model= and train.data=.
out: runs/finetune
tasks: [holdout, drift, abilities]

phases:
  sft:
    method: sft

train:
  holdout: auto  # 10% of the rows, up to 500
  epochs: 3
  batch_size: 16
  save_every: null  # 8 evenly spaced checkpoints
