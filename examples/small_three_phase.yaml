# The three-phase study at a size for two CPU cores. Its results are in docs/findings.md.
defaults: [three_phase]
description: >-
  Math fine-tuning on GSM8K, then recovery on ARC-Challenge, with a LoRA adapter and 384 rows a phase.
model: HuggingFaceTB/SmolLM2-135M-Instruct
other_models: [HuggingFaceTB/SmolLM2-360M-Instruct]

train:
  lora_rank: 16
  lr: 5.0e-4
  steps: 48
  save_every: 48
  batch_size: 8
  chat_template: null  # these are chat models: on for GSM8K, off for multiple choice
  verl: {sft: {engine: {mixed_precision: {param_dtype: bf16}}}}  # remove this on a CPU without AVX-512 BF16

eval:
  chat_template: null
  max_tokens: 256
  per_task:
    gsm8k: {limit: 100}
    hellaswag: {limit: 300}
    winogrande: {limit: 500}
