# @package _global_
# What the variants of Li et al. 2025 (arXiv:2505.20196) share. Values are the study's unless marked.
model: Qwen/Qwen2.5-7B
tasks: [aime24, aime25, amc, olympiad, math500]

train:
  max_rows: 4000  # which 4,000 is our choice, made by the seed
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
  optional: true  # our choice, so that a shrunk study runs on a small machine

reward:
  model: Qwen/Qwen2.5-Math-PRM-7B  # the study also uses the 72B, which takes 4 GPUs of 80 GB
  optional: true                   # our choice
