# @package _global_
# What did my fine-tune gain, and what did it lose? It needs only model= and train.data=.
out: runs/finetune
tasks: [holdout, drift]

phases:
  sft:
    method: sft

train:
  holdout: auto
  epochs: 3
  batch_size: 16
  save_every: null
