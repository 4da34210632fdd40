# The three-phase study at a size for two CPU cores. Its results are in docs/findings.md.
defaults: [three_phase]
description: >-
  Math fine-tuning on GSM8K, then recovery on ARC-Challenge, with all weights and 128 rows a phase.
model: HuggingFaceTB/SmolLM2-135M-Instruct
other_models: []
tasks: [arc_challenge, gsm8k, hellaswag, winogrande, wikitext.txt, drift]

train:
  lr: 3.0e-4
  steps: 32
  save_every: 32
  batch_size: 4
  chat_template: null  # this is a chat model: on for GSM8K, off for multiple choice

eval:
  chat_template: null
  max_tokens: 192
  per_task:
    arc_challenge: {limit: 300}
    gsm8k: {limit: 32}
    hellaswag: {limit: 100}
    winogrande: {limit: 150}
    drift: {limit: 32}
