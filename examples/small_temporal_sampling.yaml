# Temporal Sampling at a size for two CPU cores. docs/findings.md has its results, and makes its data_dir.
description: >-
  SFT with a LoRA adapter on the GSM8K problems whose worked solution has two lines, which this model sometimes solves.
model: HuggingFaceTB/SmolLM2-360M-Instruct
tasks: [gsm8k]

phases:
  math: {method: sft, data: gsm8k}

train:
  lora_rank: 16
  lr: 5.0e-4
  steps: 32
  save_every: 4
  batch_size: 8
  verl: {sft: {engine: {mixed_precision: {param_dtype: bf16}}}}  # twice as quick on a CPU with AVX-512 BF16

eval:
  dtype: bfloat16
  limit: 50
  samples: 16
  temperature: 0.6
  top_p: 0.95
  max_tokens: 256

reward:
  model: log_prob
