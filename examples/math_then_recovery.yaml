# Fine-tunes on sums, then tries to recover by averaging the weights with the base model. It runs on a CPU:
#   tf-train run study=examples/math_then_recovery.yaml out=runs/recovery
# Paths are relative to the folder that you run the command in.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [examples/sums.csv, examples/facts.csv]

train:  # for every phase, unless the phase says otherwise
  lora_rank: 8
  lr: 1.0e-3
  batch_size: 8
  steps: 12
  save_every: 4

phases:
  math:
    method: sft
    data: examples/sums_train.csv
  recovery:
    method: blend
    toward: base
    weights: [0.25, 0.5]

eval:
  max_tokens: 24
