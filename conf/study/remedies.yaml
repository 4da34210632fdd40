# @package _global_
# Which remedy for catastrophic forgetting suits my fine-tune? It needs only model= and train.data=.
defaults: [finetune, _self_]
out: runs/remedies

# The plain fine-tune, followed by weight averages of its last checkpoint and the base model.
# Early stopping needs no run of its own: every saved step is a candidate.
phases:
  blend: {method: blend}

variants:
  low_lr: {train.lr: 0.2x, phases.blend: null}
  lora: {train.lora_rank: 16, train.lr: auto, phases.blend: null}
  # Keeps its blends: on a narrow task, only self-replay and a blend together left ordinary prompts answered.
  replay: {train.replay: 0.25}
