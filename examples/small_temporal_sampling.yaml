# Temporal Sampling at a size for two CPU cores. docs/findings.md has its results and how to make its data_dir.
description: >-
  SFT with a LoRA adapter on short GSM8K problems with two-line solutions, which this model sometimes solves.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [gsm8k]

phases:
  math: {method: sft, data: gsm8k}

train:
  lora_rank: 16
  lr: 5.0e-4
  steps: 64
  save_every: 8
  batch_size: 4

eval:
  limit: 40
  samples: 16
  temperature: 0.6
  top_p: 0.95
  max_tokens: 192

reward:
  model: log_prob
