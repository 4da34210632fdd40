# @package _global_
# Which remedy for catastrophic forgetting suits my fine-tune? It needs only model= and train.data=.
defaults: [finetune, _self_]
out: runs/remedies

# The plain fine-tune, and then its blends with the base model. Every saved step stands for stopping early.
phases:
  blend: {method: blend}

variants:
  low_lr: {train.lr: 0.2x, phases.blend: null}
  lora: {train.lora_rank: 16, train.lr: auto, phases.blend: null}
  replay: {train.replay: 0.25}  # with its blends: on a narrow task, only the two together ended a takeover
