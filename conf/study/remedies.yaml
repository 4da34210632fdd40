# @package _global_
# Which remedy for catastrophic forgetting suits my fine-tune? It needs only model= and train.data=.
defaults: [finetune, _self_]
out: runs/remedies

# The plain fine-tune, and a search among its blends with the base model.
# Early stopping needs no run of its own: every saved step is a candidate.
phases:
  blend: {method: blend, search: true}

variants:
  anchor: {train.anchor: 1}
  replay: {train.replay: 0.25}
  eaft: {train.eaft: true, phases.blend: null}
  low_lr: {train.lr: 0.2x, phases.blend: null}
