# @package _global_
# Settings shared by the temporal_forgetting presets, after Li et al. 2025 (arXiv:2505.20196).
# Values are the paper's, except those marked as our choice.
model: Qwen/Qwen2.5-7B
tasks: [aime24, aime25, amc, olympiad, math500]

train:
  max_rows: 4000  # our choice of rows: a random subset, drawn from the seed
  steps: 256
  save_every: 32

eval:
  samples: 64
  temperature: 0.6
  top_p: 0.95
  max_tokens: 16000
  chat_template: true

judge:
  model: Qwen/Qwen2.5-32B-Instruct
  gpus: 2         # our choice: its weights take 66 GB
  optional: true  # our choice, so that a scaled-down study runs on a small machine

reward:
  model: Qwen/Qwen2.5-Math-PRM-7B  # the paper also uses the 72B, which takes 4 GPUs of 80 GB
  optional: true                   # our choice
