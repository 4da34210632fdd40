# @package _global_
# What `tf-train demo` runs, after writing its data to ${out}/data.
# It illustrates the report, and is no evidence about other models.
description: >-
  A demo that was designed to forget. Sums and reading are asked about the same kind of story. The math phase answers
  every story with a sum, so the model stops reading the question, and the recovery phase asks only for the name in it.
  Nothing trains the task words. Every number here is measured on stories that training never saw, but the demo's
  settings were tuned on those same stories.
out: runs/demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - ${out}/data/sums.jsonl
  - ${out}/data/reading.jsonl
  - ${out}/data/words.jsonl
  - drift

phases:
  math:
    method: sft
    data: ${out}/data/sums_train.jsonl
    steps: 12
    save_every: 3
    lr: 7.0e-4
  recovery:
    method: sft
    data: ${out}/data/reading_train.jsonl
    steps: 8
    save_every: 2
    lr: 5.0e-4

train:
  lora_rank: 8
  batch_size: 8

eval:
  samples: 8
  max_tokens: 64
  per_task:
    drift: {limit: 20, max_tokens: 16}

reward:
  model: log_prob
