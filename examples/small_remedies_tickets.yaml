# The remedies on a narrow task, at a size for two CPU cores. It needs tickets.jsonl, from make_tickets.py.
defaults: [remedies]
description: >-
  Routing helpdesk tickets to a queue, as JSON. Which remedy keeps that gain and loses least elsewhere?
model: HuggingFaceTB/SmolLM2-135M-Instruct
seeds: [0, 1, 2]

train:
  data: tickets.jsonl
  holdout: 60
  drop_overlap: true
  lr: 1.0e-4
  epochs: 1
  max_rows: 72
  batch_size: 4
  save_every: 6
  replay_tokens: 96

eval:
  per_task:
    holdout: {max_tokens: 12}
    drift: {limit: 24, max_tokens: 32}
