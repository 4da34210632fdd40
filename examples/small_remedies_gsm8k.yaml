# The remedies on GSM8K, at a size for two CPU cores. It needs some paragraphs of prose in wikitext.txt.
defaults: [remedies]
description: >-
  Worked solutions of short GSM8K problems. Which remedy keeps that gain and loses least elsewhere?
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [holdout, wikitext.txt, drift]

train:
  data: gsm8k
  holdout: 32
  lr: 3.0e-4
  epochs: 1
  max_rows: 96
  batch_size: 4
  save_every: 8
  replay_tokens: 96

eval:
  per_task:
    holdout: {max_tokens: 80}
    drift: {limit: 24, max_tokens: 32}
