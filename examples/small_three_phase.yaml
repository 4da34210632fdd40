# The three-phase study at a size for two CPU cores. Its results are in docs/findings.md.
defaults: [three_phase]
description: >-
  Math fine-tuning on GSM8K, then recovery on ARC-Challenge, with a LoRA adapter and 192 rows a phase.
model: HuggingFaceTB/SmolLM2-135M-Instruct
other_models: [HuggingFaceTB/SmolLM2-360M-Instruct]

train:
  lora_rank: 16
  lr: 5.0e-4
  steps: 48
  save_every: 48
  batch_size: 4
  chat_template: null  # these are chat models: on for GSM8K, off for multiple choice

eval:
  chat_template: null
  max_tokens: 256
  per_task:
    arc_challenge: {limit: 500}
    gsm8k: {limit: 60}
    hellaswag: {limit: 200}
    winogrande: {limit: 250}
